"""The part that each tensor of a block plays, found from the names alone."""

import re
from typing import Any, NoReturn

from moiety._checkpoint import keys
from moiety._checkpoint.block import Block, Mlp, Module
from moiety._checkpoint.config import Config
from moiety._shard import slice_experts

_ROUTERS = (
    *("gate", "gate.wg", "gate.linear"),
    *("router", "router.layer", "router.gate", "router.linear", "router.proj", "router.classifier"),
)
SELECTION_BIASES = (
    *(f"{place}e_score_correction_bias" for place in ("gate.", "", "experts.", "router.")),
    *(f"{place}moe_statics.e_score_correction_bias" for place in ("", "gate.")),
    *(f"{place}expert_bias" for place in ("", "gate.", "router.")),
    "router_bias",  # Step's and Ergo's
)
# Tensors that the routed experts' result may depend on, wherever their ids and weights come from.
_OF_THE_EXPERTS = re.compile(
    r"experts\.|act(_fn|ivation)?\.|(?!share)\w*(post_experts?|experts?_(out|post))\w*norm"
)


def refuse_the_whole(reason: str) -> NoReturn:
    raise ValueError(f"{reason}; pass experts_only=True, and route yourself")


class Contents:
    """A tensor that has no part, or a part that has no tensor, is refused before any tensor is read."""

    def __init__(
        self, block: Block, config: Config, layer: int, given: dict[str, Any], *, whole: bool
    ) -> None:
        """`given` are the caller's settings. Unless `whole`, only the routed experts are looked for."""
        self._block, self.prefix = block, block.prefix
        self.count = config.size("experts", layer)
        self.identities: int = config.setting(keys.IDENTITY_EXPERTS, int, 0)
        self.selection_bias = block.take(*SELECTION_BIASES)
        self.expert_norm = self._optional(config.family.expert_norm)
        separate = block.separate_experts(self.count, self.identities)

        rank = given.get("expert_parallel", (0, 1))
        if rank[1] > self.count:
            raise ValueError(f"expert_parallel has {rank[1]} ranks for {self.count} experts")
        self.own = slice_experts(self.count, rank)
        self.is_stacked = separate is None
        self.experts = [block.stacked_experts()] if separate is None else separate

        self.shared: Mlp | None = None
        if whole:
            self._take_router(config, given)
            self._take_steps(config)
            self._take_shared_expert(config, given)
        for inner, name in sorted(block.untaken.items()):
            reason = f"the block has {name}, which Moiety does not know"
            if _OF_THE_EXPERTS.match(inner):
                raise ValueError(reason)
            if whole:
                refuse_the_whole(reason)

    def _module(self, stem: str) -> Module:
        if (module := self._block.module(stem)) is None:
            raise ValueError(f"{self.prefix}{stem}.weight is missing")
        return module

    def _optional(self, stem: str | None) -> Module | None:
        return None if stem is None else self._module(stem)

    def _tensor(self, inner: str, needed: bool) -> str | None:
        name = self._block.take(inner) if needed else None
        if needed and name is None:
            raise ValueError(f"{self.prefix}{inner} is missing")
        return name

    def _take_router(self, config: Config, given: dict[str, Any]) -> None:
        family = config.family
        if self._block.take("gate.tid2eid"):
            refuse_the_whole("this layer routes by token id")
        self.router_norm = self._tensor("router.scale", family.normalizes_router_input)
        self.expert_factors = self._tensor("router.per_expert_scale", family.normalizes_router_input)
        self.router_factor = self._tensor("gate.global_scale", family.rule == "with_shared")
        self.router = self._block.module(*_ROUTERS)
        if self.router is None and "router_weight" not in given:
            raise ValueError(f"the router, such as {self.prefix}gate.weight, is missing")

    def _take_steps(self, config: Config) -> None:
        family = config.family
        before, after = family.latent if config.found(keys.LATENT) else ((), ())
        if not config.setting(keys.LATENT_NORM, bool):
            after = tuple(stem for stem in after if "norm" not in stem)
        self.before = [self._module(stem) for stem in (*before, family.input_norm) if stem]
        self.after = [self._module(stem) for stem in after]
        self.output_norm = self._optional(family.output_norm)

    def _take_shared_expert(self, config: Config, given: dict[str, Any]) -> None:
        family = config.family
        self.shared_norm = self._optional(family.shared_norm)
        self.shared, self.shared_gate = self._block.shared_expert(), self._block.module("shared_expert_gate")
        if "shared" in given:
            self.shared = None
        elif self.shared is None:
            if self.shared_gate or config.has_shared_expert() or family.rule == "with_shared":
                raise ValueError(f"the shared expert, such as {self.prefix}shared_experts, is missing")
        elif family.gates_shared and self.shared_gate is None:
            raise ValueError(f"{self.prefix}shared_expert_gate.weight is missing")
