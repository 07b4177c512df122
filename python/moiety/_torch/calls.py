"""Which calls of the public functions the operators take."""

import inspect
from typing import Any

import torch
from torch import Tensor

from moiety import _operations
from moiety._arrays.torch_autocast import FLOATS
from moiety._torch import combine, fused_moe, grouped_gemm, layer, permute, route

CALLS = {
    "grouped_gemm": grouped_gemm.call,
    "route": route.call,
    "fused_moe": fused_moe.call,
    "permute": permute.call,
    "combine": combine.call,
    "MoE": layer.call,
}
_PARAMETERS = {
    name: tuple(inspect.signature(getattr(_operations, name)).parameters) for name in CALLS if name != "MoE"
} | {"MoE": ("x", "logits", "ids", "weights", "x_scale", "out", "workspace", "layer")}
_PLAIN = (Tensor, int, float, str, type, torch.dtype)
_CONSTANTS = ("x_scale", "hidden_scale", "expert_activation")


def by_name(name: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(_PARAMETERS[name], arguments, strict=True))


def items_of(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def obstacle(name: str, given: dict[str, Any], grad: bool) -> str | None:
    """What keeps the operators from taking this call, if anything does. With `grad`, autograd records it."""
    items = [
        (argument, item) for argument, value in given.items() if value is not None for item in items_of(value)
    ]
    for argument, item in items:
        if not isinstance(item, _PLAIN) and hasattr(item, "__dlpack__"):
            return f"{argument} is not a torch tensor"
    out = given.get("out")
    if given.get("accumulate") and (grad or out is None):
        return "accumulate is set"
    if out is not None and (grad or name == "MoE"):
        return "out is given"
    if "x" in given and given["x"].dtype not in FLOATS and (grad or name == "MoE"):
        return "x is quantized"
    if name == "MoE" and given["layer"].batch_invariant and not grad:
        return "the layer is batch-invariant"
    for argument, item in items if grad else ():
        if (
            isinstance(item, Tensor)
            and item.requires_grad
            and (argument in _CONSTANTS or item.dtype not in FLOATS)
        ):
            return f"{argument} requires grad"
    return None
