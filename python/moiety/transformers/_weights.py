"""An experts module's projections, as Moiety takes them."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from moiety._quantized import QuantizedWeights
from moiety.transformers import _fp8, _tracing


class Packed(torch.nn.Module):
    """Stands where a projection's parameter stood, and follows the model from device to device."""

    def __init__(self, weights: QuantizedWeights) -> None:
        super().__init__()
        self.weights = weights

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = str(fn(torch.empty(0, device=self.weights.device)).device)
        if device != self.weights.device:
            self.weights = self.weights.to(device)
        return self

    def extra_repr(self) -> str:
        return repr(self.weights)


def up_name(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def local(tensor: Any) -> Any:
    """A DTensor's shard."""
    if type(tensor) is torch.nn.Parameter or not hasattr(tensor, "to_local"):
        return tensor
    return tensor.to_local()


def matrices(module: Any, name: str) -> Tensor | QuantizedWeights:
    """[E,N,K]. Only the FP8 registry's weights are copied."""
    stored = getattr(module, name)
    if isinstance(stored, Packed):
        return stored.weights
    w: Tensor = local(stored)
    if w.dtype.itemsize > 1:
        return w.mT if module.is_transposed else w
    if torch.compiler.is_dynamo_compiling():
        _tracing.constant(_copy_if_changed, module, name)
    else:
        _copy_if_changed(module, name)
    copy: QuantizedWeights = getattr(module, "_moiety_" + name)
    return copy


def drop_copy(module: Any, name: str) -> None:
    for key in (f"_moiety_{name}", f"_moiety_{name}_source"):
        vars(module).pop(key, None)


def _state(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _copy_if_changed(module: Any, name: str) -> None:
    w, scale = local(getattr(module, name)), local(getattr(module, name + "_scale_inv", None))
    if scale is None:
        raise ValueError(f"{type(module).__name__}.{name} is {w.dtype}, but has no {name}_scale_inv")
    source = _state(w), _state(scale)
    if vars(module).get(f"_moiety_{name}_source") != source:
        drop_copy(module, name)  # first, to free its memory
        copy = _fp8.imported(w.detach(), scale.detach(), module.block_size, halves=name == "gate_up_proj")
        vars(module).update({f"_moiety_{name}": copy, f"_moiety_{name}_source": source})
