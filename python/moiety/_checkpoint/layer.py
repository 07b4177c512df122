"""A checkpoint's block as a `MoE`."""

from dataclasses import fields
from typing import Any, NoReturn

import torch

from moiety import _native
from moiety._checkpoint import routers
from moiety._checkpoint.block import Block, blocks, runs
from moiety._checkpoint.config import DTYPES, Config
from moiety._checkpoint.files import Files, read_json
from moiety._checkpoint.matrices import Reader
from moiety._checkpoint.quantization import Quantization
from moiety._checkpoint.tensors import Tensors
from moiety._layer import MoE, SharedExpert
from moiety._quantized import QuantizedWeights
from moiety._shard import slice_experts

_ROUTER_WEIGHTS = (
    "gate.weight",
    "router.weight",
    "router.layer.weight",
    "router.gate.weight",
    "gate.wg.weight",
)
_SELECTION_BIASES = (
    *(f"{place}e_score_correction_bias" for place in ("gate.", "", "experts.")),
    *(f"{place}moe_statics.e_score_correction_bias" for place in ("", "gate.")),
    "expert_bias",
    "gate.expert_bias",
    "router_bias",  # Step's
)
_SHARD_SETTINGS = {"first_expert", "num_experts", "expert_map", "tensor_parallel"}
_NONE_IS_UNSET = ("dtype", "top_k", "activation", "expert_parallel", "score", "renormalize")
_SETTINGS = {field.name for field in fields(MoE) if field.init} - _SHARD_SETTINGS


def _device(given: object) -> torch.device:
    name = str(given)
    kind, colon, index = name.partition(":")
    if not (name == "cpu" or (kind == "cuda" and (not colon or index.isdecimal()))):
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", got {given!r}')
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name}, and torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(name)


def _dtype(given: object) -> torch.dtype:
    name = str(given).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"dtype must be {' or '.join(DTYPES)}, got {given!r}")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _chosen(layer: int | None, found: dict[int, str]) -> int:
    if not found:
        raise ValueError("none of its tensors is named as an expert's, such as layers.0.mlp.experts.*")
    if layer is None:
        return min(found)
    if layer not in found:
        raise ValueError(f"layer {layer} has no experts; those that have are {runs(list(found))}")
    return layer


class Loader:
    """What the config and the tensors' names can refuse is refused before any weights are fetched."""

    def __init__(self, files: Files, layer: int | None, device: object, given: dict[str, Any]) -> None:
        if unknown := sorted(given.keys() - _SETTINGS):
            advice = "; use expert_parallel, or MoE.shard" * (unknown[0] in _SHARD_SETTINGS)
            raise TypeError(f"load_layer takes no {unknown[0]}{advice}")
        _native.check_ranks(given.get("expert_parallel"), None)
        self._files, self._layer, self._device = files, layer, _device(device)
        self._given = {name: v for name, v in given.items() if v is not None or name not in _NONE_IS_UNSET}

    def load(self, experts_only: bool) -> MoE:
        given = self._given
        config = Config(read_json(self._files.path("config.json")), "config.json", keywords=True)
        if not config.has_experts():
            raise ValueError(
                f"it is a dense model: its config.json, of {config.family_name}, gives no experts"
            )
        self._config, self._count = config, config.size("experts")
        self._dtype = _dtype(given.get("dtype") or config.dtype())
        settings: dict[str, Any] = {"top_k": given.get("top_k") or config.size("top-k")}
        if not experts_only:
            if reason := routers.unlike_a_layer(config):
                self._refuse(f"a block of {config.family_name} {reason}")
            settings |= routers.routing(config, given)
        quantization = Quantization(config.setting(("quantization_config",), object, None), self._files)

        self._tensors = Tensors(self._files)
        found = blocks(self._tensors.names)
        layer = _chosen(self._layer, found)
        self._block = Block(self._tensors.names, found[layer], config.family.gated)
        self._reader = Reader(self._tensors, quantization)
        settings["activation"] = given.get("activation") or config.activation(layer)
        settings |= self._experts()
        if not experts_only:
            settings |= self._router(settings) | self._shared_expert(settings, layer)
            if self._block.untaken:
                self._refuse(f"the block has {min(self._block.untaken)}")
        settings |= given | {"dtype": self._dtype}
        return MoE(**settings)

    def _refuse(self, reason: str) -> NoReturn:
        raise ValueError(
            f"{reason}, which a moiety.MoE cannot do; pass experts_only=True, and route yourself"
        )

    def _placed(self, array: Any, dtype: torch.dtype | None = None, *, mapped: bool = True) -> Any:
        """What may be `mapped` is copied, so that the layer outlives any change to the files."""
        if isinstance(array, QuantizedWeights):
            return array if self._device.type == "cpu" else array.to(self._device)
        return None if array is None else array.to(self._device, dtype or self._dtype, copy=mapped)

    def _experts(self) -> dict[str, Any]:
        family, rank = self._config.family, self._given.get("expert_parallel", (0, 1))
        if rank[1] > self._count:
            raise ValueError(f"expert_parallel has {rank[1]} ranks for {self._count} experts")
        own = slice_experts(self._count, rank)
        if separate := self._block.separate_experts(self._count):
            up, down = self._reader.separate(separate[own])
        else:
            up, down = self._reader.stacked(self._block.stacked_experts(), self._count, own, family.gated)
        return {
            "w1": self._placed(up.weight, mapped=up.mapped),
            "w2": self._placed(down.weight, mapped=down.mapped),
            "bias1": self._placed(up.bias),
            "bias2": self._placed(down.bias),
            "x_scale": up.input_scale,
            "hidden_scale": down.input_scale,
            "weight_on_input": family.weight_on_input,
            "first_expert": own.start,
            "num_experts": self._count,
        }

    def _vector(self, name: str | None, dtype: torch.dtype = torch.float32) -> Any:
        return None if name is None else self._placed(self._tensors.read(name).flatten(), dtype)

    def _router(self, settings: dict[str, Any]) -> dict[str, Any]:
        block, family = self._block, self._config.family_name
        if (name := block.take(*_ROUTER_WEIGHTS)) is None:
            raise ValueError(f"the router, such as {block.prefix}gate.weight, is missing")
        weight = self._tensors.read(name)
        if not weight.is_floating_point() or weight.itemsize == 1:
            self._refuse(f"{name} is quantized")
        if weight.ndim == 2 and weight.shape[1] != settings["w1"].shape[2]:
            self._refuse(
                f"the router reads {weight.shape[1]} columns and the experts {settings['w1'].shape[2]}"
            )
        biases = ("router.bias", "gate.bias")
        selection = block.take(*_SELECTION_BIASES, *(biases if family == "deepseek_v4" else ()))
        selection_bias = self._vector(selection)
        if family == "mistral4":  # with no bias, its groups still score their best two
            selection_bias = torch.zeros(self._count, device=self._device)
        elif selection is None and routers.needs_selection_bias(self._config):
            if block.take("gate.tid2eid"):
                self._refuse("this layer routes by token id")
            raise ValueError(f"the selection bias, such as {block.prefix}{_SELECTION_BIASES[0]}, is missing")
        return {
            "router_weight": self._placed(weight),
            "router_bias": self._vector(block.take(*biases)),
            "selection_bias": selection_bias,
        }

    def _shared_expert(self, settings: dict[str, Any], layer: int) -> dict[str, Any]:
        names, gate = self._block.shared_expert(), self._block.take("shared_expert_gate.weight")
        if names is None:
            if gate or self._config.has_shared_expert():
                raise ValueError(f"the shared expert, such as {self._block.prefix}shared_experts, is missing")
            return {}
        if self._given.get("expert_parallel", (0, 1))[0] != 0:
            return {}
        up, down = self._reader.separate([names])
        w1, w2, bias1, bias2 = (
            self._placed(array[0] if isinstance(array, torch.Tensor) else array)
            for array in (up.weight, down.weight, up.bias, down.bias)
        )
        factor = self._vector(gate, self._dtype)
        if routers.averages_shared_expert(self._config):  # sigmoid(0) is a half
            factor = torch.zeros(w1.shape[-1], dtype=self._dtype, device=self._device)
        found: dict[str, Any] = {"shared": SharedExpert(w1, w2, bias1, bias2, factor)}
        if "activation" not in self._given:
            routed, shared = settings["activation"], self._config.activation(layer, shared=True)
            if routed != shared:  # in their limits alone; the shared expert takes the layer's
                row = [routed.alpha or 1, routed.beta or 0, routed.limit or float("inf")]
                table = torch.tensor([row] * len(settings["w1"]), dtype=torch.float32, device=self._device)
                found |= {"activation": shared, "expert_activation": table}
        return found
