"""Replacing a loaded model's expert parameters with QuantizedWeights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from moiety._checkpoint.stacks import Recipe
from moiety._quantized import QuantizedWeights
from moiety.transformers import _fp8, _modules, _selection, _weights


def quantize_experts(
    model: torch.nn.Module, format: str, *, group_size: int | None = None, zero_points: bool = False
) -> None:
    """Quantize every routed expert in place, a layer at a time on its own device, and select Moiety.

    The other arguments are those of `moiety.quantize`. The original parameters are dropped.
    """
    recipe = Recipe(format, group_size, zero_points)
    modules = _experts("quantize_experts", model)
    _modules.update_dtype(model, modules)
    _replace(model, modules, partial(_quantize, recipe))


def pack_experts(model: torch.nn.Module) -> None:
    """Convert an FP8 model's experts once to the kernels' own layout, and select Moiety. No value changes."""
    modules = [m for m in _experts("pack_experts", model) if _modules.is_packed(m) or _modules.is_fp8(m)]
    if not modules:
        raise ValueError("pack_experts: this model's experts are not quantized; use quantize_experts")
    _replace(model, modules, partial(convert, function=lambda w: w))


def _experts(operation: str, model: torch.nn.Module) -> list[Any]:
    """All is checked before any weight is dropped."""
    _selection.check(model)
    modules = _modules.experts_in(model)
    if not modules:
        raise ValueError(
            f"{operation}: {type(model).__name__} has no module of transformers' experts interface"
        )
    for name, module in modules.items():
        for projection in _modules.projection_names(module):
            if projection in _modules.packed_names(module):
                continue
            w = module._parameters.get(projection)
            if w is None:
                raise ValueError(
                    f"{operation}: {name}.{projection} has a parametrization, which quantized experts "
                    "cannot take; remove it first"
                )
            if hasattr(w, "to_local"):
                raise ValueError(f"{operation}: the experts are DTensors; expected whole tensors")
            if w.is_meta:
                raise ValueError(
                    f"{operation}: some experts are offloaded or not loaded: they are on the meta device"
                )
    return list(modules.values())


def convert(module: Any, function: Callable[[Any], QuantizedWeights]) -> None:
    """Both projections are made before either is dropped, so that a failure leaves a model that runs."""

    def converted(name: str) -> QuantizedWeights:
        w = _weights.projection(module, name).weights
        return function(_fp8.imported(w, copy=True) if isinstance(w, _fp8.Stored) else w)

    both = {name: converted(name) for name in _modules.projection_names(module)}
    _weights.freeze_fp8(module)
    for name, weights in both.items():
        if not isinstance(weights, torch.Tensor):
            _modules.pack(module, name, weights)


def _quantize(recipe: Recipe, module: Any) -> None:
    """Static input scales go with the checkpoint's own codes."""
    convert(module, partial(recipe, dtype=_modules.model_dtype(module)))
    if vars(module).get("activation_scheme") == "static":
        module.activation_scheme = "dynamic"
        for name in map(_modules.input_scales_name, _modules.projection_names(module)):
            if hasattr(module, name):
                delattr(module, name)


def _replace(model: Any, modules: list[Any], change: Callable[[Any], None]) -> None:
    for module in modules:
        change(module)
        module.config._experts_implementation = _modules.NAME
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation(_modules.NAME)
