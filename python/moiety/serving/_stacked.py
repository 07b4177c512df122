"""An adapter that PEFT trained on stacked experts, rewritten for an engine that knows one rank and one scale.

PEFT files a block's last adapted projection under `experts`, and one before it under `experts.base_layer`.
A is [E r,K] and B is [N,r E]. Any module may have a rank and a scale of its own.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moiety.serving._engines import Unsupported

STACKS = "gate_up_proj", "down_proj"
_FACTOR = re.compile(
    r"(?P<module>.*?)(?P<inner>\.base_layer)?(?P<end>\.lora_(embedding_)?(?P<letter>[AB]).*)"
)


class StackedAdapter:
    def __init__(self, config: Mapping[str, Any]) -> None:
        """From PEFT's adapter_config.json."""
        self._config = config
        self.rank: int = max([config["r"], *(config.get("rank_pattern") or {}).values()])
        for target in config["target_parameters"]:
            if target.rpartition(".")[2] not in STACKS:
                raise Unsupported(
                    f"the adapter targets the parameter {target}, but only the experts' gate_up_proj and "
                    "down_proj can be served. Merge it, or train it without that target"
                )

    def rewritten(self, key: str, tensor: Tensor, is_interleaved: bool) -> tuple[str, Tensor]:
        """A factor at `rank`, with the scale in B.

        The experts' are [E,r,K] and [E,N,r], under their projection's name and with the gates' rows first.
        """
        if (found := _FACTOR.fullmatch(key)) is None:
            return key, tensor
        name, is_stack = found["module"], found["module"].endswith(".experts")
        if is_stack:
            adapted = [own for own in (f"{name}.{stack}" for stack in STACKS) if self._is_target(own)]
            name = adapted[0 if found["inner"] else -1]
        rank = self._setting(name, "rank_pattern", "r")
        if found["letter"] == "A":
            a = tensor.unflatten(0, (-1, rank)) if is_stack else tensor
            return name + found["end"], pad(a, (0, 0, 0, self.rank - rank))

        b = tensor.unflatten(1, (rank, -1)).permute(2, 0, 1) if is_stack else tensor
        if is_stack and is_interleaved and name.endswith(STACKS[0]):
            b = torch.cat([b[:, 0::2], b[:, 1::2]], 1)
        alpha = self._setting(name, "alpha_pattern", "lora_alpha")
        scale = alpha / (rank**0.5 if self._config.get("use_rslora") else rank)
        return name + found["end"], pad(b * scale, (0, self.rank - rank))

    def _is_target(self, name: str) -> bool:
        return any(name.endswith(f".{target}") for target in self._config["target_parameters"])

    def _setting(self, name: str, patterns: str, default: str) -> Any:
        """The first pattern that matches the end of the name decides."""
        given, name = self._config.get(patterns) or {}, name.removeprefix("base_model.model.")
        return next(
            (given[end] for end in given if re.fullmatch(rf"(.*\.)?({end})", name)), self._config[default]
        )
