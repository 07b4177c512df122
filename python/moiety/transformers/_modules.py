"""Finding a model's experts, and what each module of them holds."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized
from transformers import PreTrainedModel

from moiety._checkpoint.block import Position, place_of
from moiety._quantized import QuantizedWeights
from moiety.transformers._packed import Packed

NAME = "moiety"
IMPORTED = "moiety-imported"
"""The quant_method of a model whose experts came from a quantized checkpoint."""


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it is a module of transformers' experts interface that still holds its stacked weights."""
    if not all(mark in vars(module) for mark in ("has_gate", "is_transposed")):
        return False
    if is_parametrized(module, "down_proj"):  # which a read would compute, and torch.compile cannot guard
        return True
    return isinstance(getattr(module, "down_proj", None), torch.Tensor | Packed)


def experts_in(model: torch.nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if is_experts(module)}


def unwrapped(module: Any) -> tuple[Any, list[Any]]:
    """The module within any of PEFT's wrappers of parameters, and those wrappers."""
    wrappers = []
    while type(module).__name__ == "ParamWrapper" and type(module).__module__.startswith("peft."):
        wrappers.append(module)
        module = module.base_layer
    return module, wrappers


def by_position(model: torch.nn.Module) -> dict[Position, tuple[str, Any]]:
    """Each module with its name, by what a checkpoint's names say of it too."""
    found: dict[Position, tuple[str, Any]] = {}
    for name, module in experts_in(model).items():
        located = place_of(f"{name}.")
        if located is None or found.setdefault(located[0], (name, module))[0] != name:
            raise ValueError(
                f"{name} is not the only set of experts of a numbered layer, as a checkpoint's must be"
            )
    return found


def projection_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def input_scales_name(projection: str) -> str:
    return "down_proj_activation_scale" if projection == "down_proj" else "gate_up_proj_activation_scale"


def is_interleaved(module: Any) -> bool:
    return bool(module.has_gate and not module.is_concatenated)


def as_rows(module: Any, w: Tensor) -> Tensor:
    """[E,N,K] from the order of the module's parameters, or the reverse."""
    return w.mT if module.is_transposed else w


def model_dtype(module: Any) -> torch.dtype:
    """That of its experts, were they not quantized."""
    dtype = getattr(module.config, "dtype", None)  # which `save_pretrained` turns into its name
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype or torch.float32


def update_dtype(model: torch.nn.Module, experts: Iterable[Any]) -> None:
    """`model_dtype` reads the config of those experts, which a cast of the model leaves as it was."""
    configs = {id(module.config) for module in experts}
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and id(part.config) in configs:
            part.config.dtype = part.dtype


def packed_names(module: Any) -> list[str]:
    """A checkpoint may have left one of the two projections unquantized."""
    return [name for name in projection_names(module) if isinstance(module._modules.get(name), Packed)]


def is_packed(module: Any) -> bool:
    return bool(packed_names(module))


def pack(module: Any, projection: str, weights: QuantizedWeights) -> None:
    for parameter in (projection, projection + "_scale_inv"):
        module._parameters.pop(parameter, None)
    setattr(module, projection, Packed(weights))


def is_fp8(module: Any) -> bool:
    """As the modules of transformers' FP8 registry are, also when they hold FP4."""
    return not is_packed(module) and module.down_proj.dtype.itemsize == 1


def is_quantized(module: Any, projection: str) -> bool:
    """Whether Moiety runs that projection from codes."""
    w = getattr(module, projection)
    return isinstance(w, Packed) or (w.dtype.itemsize == 1 and is_selected(module))


def is_selected(module: Any) -> bool:
    return bool(module.config._experts_implementation == NAME)
