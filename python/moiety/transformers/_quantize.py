"""Replacing a loaded model's expert parameters with QuantizedWeights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moiety._quantized import QuantizedWeights, quantize
from moiety.transformers import _weights
from moiety.transformers._forward import NAME
from moiety.transformers._packed import Packed, guard_saving


def quantize_experts(
    model: torch.nn.Module, format: str, *, group_size: int | None = None, zero_points: bool = False
) -> None:
    """Quantize every routed expert in place, a layer at a time on its own device, and select Moiety.

    The other arguments are those of `moiety.quantize`. The original parameters are dropped.
    """

    def convert(w: Tensor | QuantizedWeights) -> QuantizedWeights:
        values = w.detach() if isinstance(w, Tensor) else w.dequantize()
        return quantize(values, format, group_size=group_size, zero_points=zero_points)

    _replace("quantize_experts", model, _experts("quantize_experts", model), convert)


def pack_experts(model: torch.nn.Module) -> None:
    """Keep only Moiety's copy of an FP8 model's experts, and select Moiety. No value changes."""
    modules = [module for module in _experts("pack_experts", model) if _is_quantized(module.down_proj)]
    if not modules:
        raise ValueError("pack_experts: this model's experts are not quantized; use quantize_experts")
    _replace("pack_experts", model, modules, lambda w: w)


def _is_quantized(stored: Any) -> bool:
    return isinstance(stored, Packed) or stored.dtype.itemsize == 1


def _experts(operation: str, model: torch.nn.Module) -> list[Any]:
    marks = ("has_gate", "is_transposed", "down_proj")
    modules = [module for module in model.modules() if all(hasattr(module, mark) for mark in marks)]
    if not modules:
        raise ValueError(
            f"{operation}: {type(model).__name__} has no module of transformers' experts interface"
        )
    return modules


def _replace(
    operation: str, model: Any, modules: list[Any], convert: Callable[[Any], QuantizedWeights]
) -> None:
    for module in modules:
        if hasattr(module.down_proj, "to_local"):
            raise ValueError(f"{operation}: the experts are DTensors; expected whole tensors")
        if getattr(module.down_proj, "is_meta", False):
            raise ValueError(
                f"{operation}: some experts are offloaded or not loaded: they are on the meta device"
            )
    for module in modules:
        # Both are made before either is dropped, so that a failure leaves a model that runs.
        names = _weights.up_name(module), "down_proj"
        converted = [convert(_weights.matrices(module, name)) for name in names]
        for name, weights in zip(names, converted, strict=True):
            _weights.drop_copy(module, name)
            for parameter in (name, name + "_scale_inv"):
                module._parameters.pop(parameter, None)
            setattr(module, name, Packed(weights))
        module.config._experts_implementation = NAME
    guard_saving(model)
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation(NAME)
