"""A block's contents as a `MoE`, or as a `ComposedMoE` if it has steps that a `MoE` lacks."""

from dataclasses import replace
from typing import Any, cast

import torch

from moiety._activation import Activation
from moiety._checkpoint import keys, routers
from moiety._checkpoint.activations import read_activation
from moiety._checkpoint.block import Mlp, Module
from moiety._checkpoint.composed import ComposedMoE
from moiety._checkpoint.composing import compose
from moiety._checkpoint.config import Config
from moiety._checkpoint.contents import SELECTION_BIASES, Contents, refuse_the_whole
from moiety._checkpoint.parts import Linear, Norm
from moiety._checkpoint.weights import Weights
from moiety._layer import MoE, SharedExpert


class Builder:
    def __init__(self, config: Config, weights: Weights, layer: int, given: dict[str, Any]) -> None:
        """`given` are the caller's settings, which replace the checkpoint's."""
        self._config, self._family, self._weights = config, config.family, weights
        self._layer, self._given = layer, given
        self._settings: dict[str, Any] = {}  # of MoE
        self._steps: dict[str, Any] = {}  # of ComposedMoE
        self._router: dict[str, Any] = {}  # of its Router, beyond what MoE's can do

    def build(self, contents: Contents, routing: dict[str, Any] | None) -> MoE | ComposedMoE:
        """`routing` is None for the experts alone."""
        given, settings = self._given, self._settings
        settings["top_k"] = given.get("top_k") or self._config.size("top-k", self._layer)
        settings["activation"] = activation = self._activation(contents.experts[0])
        self._read_experts(contents)
        if routing is not None:
            settings |= routing
            self._read_steps(contents)
            self._read_router(contents)
            self._read_shared_expert(contents)
        settings |= given
        if isinstance(given.get("activation"), str) and contents.experts[0].interleaved:
            settings["activation"] = activation
        if self._steps or self._router:
            return compose(settings, self._steps, None if routing is None else self._router)
        return MoE(**settings)

    def _activation(self, mlp: Mlp, *, shared: bool = False) -> Activation:
        """A bare name from the caller replaces the function, and not the order of the checkpoint's rows."""
        given = self._given.get("activation")
        if given is None:
            activation = read_activation(self._config, self._layer, shared=shared)
        elif isinstance(given, str):
            activation = Activation(given)
        else:
            return cast(Activation, given)
        return replace(activation, layout="interleaved") if mlp.interleaved else activation

    def _read_experts(self, contents: Contents) -> None:
        reader, settings = self._weights.reader, self._settings
        if not contents.is_stacked:
            up, down = reader.separate(contents.experts, contents.own)
        else:
            up, down = reader.stacked(contents.experts[0], contents.count, contents.own, contents.identities)
        for projection, setting in ((up, "bias1"), (down, "bias2")):
            if self._family.biases and projection.bias is None and setting not in self._given:
                raise ValueError(f"the bias of {projection.name} is missing")
        settings |= self._weights.experts(up, down, routed=True)
        settings["weight_on_input"] = self._family.weight_on_input
        settings |= {"first_expert": contents.own.start, "num_experts": contents.count + contents.identities}
        self._width = self._hidden = up.weight.shape[2]
        if contents.identities:
            self._steps["identities"] = range(contents.count, contents.count + contents.identities)
        if contents.expert_norm:
            epsilon = self._config.setting(keys.EXPERT_NORM_EPSILON, float)
            each = len(self._weights.shape(contents.expert_norm.parts["weight"])) > 1
            sizes = (contents.count,) * each + (self._width,)
            norm = self._norm(contents.expert_norm, *sizes, epsilon=epsilon)
            self._steps["expert_norm"] = norm._replace(scales_first=self._family.expert_norm_scales_first)

    def _norm(self, module: Module, *sizes: int, epsilon: float | None = None) -> Norm:
        if others := sorted(name for part, name in module.parts.items() if part != "weight"):
            raise ValueError(f"the block has {others[0]}, which an RMS norm has no use for")
        weight = self._weights.vector(module.parts["weight"], *sizes) + self._family.norm_offset
        return Norm(weight, epsilon or self._epsilon())

    def _epsilon(self) -> float:
        epsilon: float | None = self._config.setting(keys.NORM_EPSILON, float)
        if epsilon is None:
            self._config.refuse(keys.NORM_EPSILON[0], "a number")
        return epsilon

    def _linear(self, module: Module, dtype: torch.dtype, rows: int, columns: int | None) -> Linear:
        linear = self._weights.linear(module, dtype)
        expected = [rows, columns or linear.weight.shape[1]]
        if list(linear.weight.shape) != expected:
            raise ValueError(f"{module.name} is {list(linear.weight.shape)}; expected {expected}")
        return linear

    def _read_steps(self, contents: Contents) -> None:
        """Those before and after the routed experts. A norm is always at the experts' own width."""

        def step(module: Module, rows: int, columns: int | None) -> Linear | Norm:
            if "norm" in module.name.rpartition(".")[2]:
                return self._norm(module, self._width)
            return self._linear(module, self._weights.dtype, rows, columns)

        if contents.before:
            self._steps["before"] = tuple(step(module, self._width, None) for module in contents.before)
            self._hidden = self._steps["before"][0].weight.shape[-1]
        if contents.after:
            self._steps["after"] = tuple(step(module, self._hidden, self._width) for module in contents.after)
        if contents.output_norm:
            self._steps["output_norm"] = self._norm(contents.output_norm, self._hidden)

    def _read_router(self, contents: Contents) -> None:
        config, family, weights, router = self._config, self._family, self._weights, self._router
        experts = self._settings["num_experts"]
        if family.rule != "scores":
            router["rule"] = family.rule
        if family.rule == "sparse_mixer":
            router["jitter"] = config.setting(keys.JITTER, float, 0.0)
        if family.rule == "with_shared":
            router["shared"] = config.setting(keys.SHARED_COUNT, int, 0)
        if contents.router_factor:
            self._settings["scale"] *= float(weights.vector(contents.router_factor, 1))
        if family.multiplies_logits:
            router["multiplier"] = config.setting(keys.LOGIT_MULTIPLIER, float, 1.0)
        if cap := config.setting(keys.LOGIT_CAP, float):
            router["cap"] = cap
        if contents.router_norm and contents.expert_factors:
            scale = weights.vector(contents.router_norm, self._hidden)
            router["norm"] = Norm(scale * self._hidden**-0.5, self._epsilon())
            router["factors"] = weights.vector(contents.expert_factors, experts)

        module = contents.router
        if "selection_bias" not in self._given:
            self._settings["selection_bias"] = self._read_selection_bias(contents, experts)
        elif module and routers.has_selection_bias(config) and not contents.selection_bias:
            module.parts.pop("bias", None)
        if module is not None:
            linear = self._linear(module, torch.float32, experts + router.get("shared", 0), self._hidden)
            if family.biases and linear.bias is None and "router_bias" not in self._given:
                raise ValueError(f"{module.name}.bias is missing")
            self._settings |= {"router_weight": weights.narrowed(linear.weight), "router_bias": linear.bias}
            if linear.input_scale is not None:
                router["input_scale"] = linear.input_scale

    def _read_selection_bias(self, contents: Contents, experts: int) -> torch.Tensor | None:
        """DeepSeek and Inkling call it the router's `bias`, which in gpt-oss belongs to the logits."""
        config, router, name = self._config, contents.router, contents.selection_bias
        expected = routers.has_selection_bias(config)
        if name is None and router is not None and "bias" in router.parts:
            if expected:
                name = router.parts.pop("bias")
            elif (
                expected is None and self._settings["score"] != "softmax" and "router_bias" not in self._given
            ):
                refuse_the_whole(
                    f"cannot tell whether {router.parts['bias']} is a selection bias or the logits'"
                )
        if name is None or config.setting(keys.USES_SELECTION_BIAS, bool) is False:
            if expected:
                example = contents.prefix + SELECTION_BIASES[0]
                raise ValueError(f"the selection bias, such as {example}, is missing")
            by_two = self._family.ranks_groups_by_two  # as `route` does where it has a bias
            return torch.zeros(experts, device=self._weights.device) if by_two else None
        # A config that names its score follows DeepSeek's, whose bias is added to the scores.
        if not (expected or (expected is None and config.written(keys.SCORE))):
            refuse_the_whole(f"cannot tell how the model_type {config.family_name} uses {name}")
        if routers.ranks_groups_by_their_best(config) and self._settings["groups"] > 1:
            refuse_the_whole(f"topk_method is group_limited_greedy, which has no use for {name}")
        return self._weights.vector(name, experts)

    def _read_shared_expert(self, contents: Contents) -> None:
        mlp, weights, settings = contents.shared, self._weights, self._settings
        if contents.shared_norm:
            self._steps["shared_norm"] = self._norm(contents.shared_norm, self._hidden)
        if mlp is None or self._given.get("expert_parallel", (0, 1))[0] != 0:
            return
        is_empty = mlp.down.parts.keys() == {"weight"} and 0 in weights.shape(mlp.down.parts["weight"])
        if is_empty and not self._config.has_shared_expert():  # transformers saves one of width 0
            return
        activation = self._activation(mlp, shared=True)
        if count := self._router.get("shared"):
            arrays = weights.experts(*weights.reader.stacked(mlp, count, slice(0, count)), routed=False)
            self._steps["shared"] = arrays | {"top_k": count, "activation": activation}
            return

        arrays = weights.experts(*weights.reader.separate([mlp]), routed=False)
        arrays = {
            name: v[0] if isinstance(v, torch.Tensor) else v for name, v in arrays.items() if v is not None
        }
        if contents.shared_gate:
            gate = self._linear(contents.shared_gate, torch.float32, 1, self._hidden)
            arrays["gate"] = weights.narrowed(gate.weight[0])
            if gate.bias is not None or gate.input_scale is not None:
                self._steps["shared_gate"] = gate
        if routers.averages_shared_expert(self._config):
            if contents.shared_gate:
                refuse_the_whole(
                    f"the shared expert is averaged, and has the gate {contents.shared_gate.name} too"
                )
            arrays["gate"] = torch.zeros(self._hidden, dtype=weights.dtype, device=weights.device)  # a half
        settings["shared"] = SharedExpert(**arrays)

        routed = settings["activation"]
        if routed != activation:  # in their limits alone; the shared expert takes the layer's
            if routed.layout != activation.layout:
                refuse_the_whole(f"{mlp.up[0].name} orders its gates otherwise than the routed experts do")
            row = [routed.alpha or 1, routed.beta or 0, routed.limit or float("inf")]
            table = torch.tensor([row] * len(settings["w1"]), dtype=torch.float32, device=weights.device)
            settings |= {"activation": activation, "expert_activation": table}
