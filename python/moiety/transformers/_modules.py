"""Finding a model's experts."""

from typing import Any

import torch

from moiety.transformers._packed import Packed

NAME = "moiety"


def is_experts(module: torch.nn.Module) -> bool:
    """Whether it is a module of transformers' experts interface that still holds its stacked weights."""
    is_marked = all(mark in vars(module) for mark in ("has_gate", "is_transposed"))
    return is_marked and isinstance(getattr(module, "down_proj", None), torch.Tensor | Packed)


def experts_in(model: torch.nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if is_experts(module)}


def projection_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def is_packed(module: Any) -> bool:
    return isinstance(module._modules.get("down_proj"), Packed)


def is_fp8(module: Any) -> bool:
    """As the modules of transformers' FP8 registry are, also when they hold FP4."""
    return not is_packed(module) and module.down_proj.dtype.itemsize == 1


def is_selected(module: Any) -> bool:
    return bool(module.config._experts_implementation == NAME)
