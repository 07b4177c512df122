"""An experts module's projections, as Moiety takes them."""

import weakref
from typing import Any

import torch
from torch import Tensor

from moiety._quantized import QuantizedWeights
from moiety.transformers import _fp8, _tracing
from moiety.transformers._packed import Packed

# What each copy of a module's weights was made from. The copy is an attribute, which torch.compile can read.
_SOURCES: weakref.WeakKeyDictionary[Any, dict[str, list[tuple[Any, ...]]]] = weakref.WeakKeyDictionary()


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
    vars(module).pop("_moiety_" + name, None)
    _SOURCES.get(module, {}).pop(name, None)


def _state(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _copy_if_changed(module: Any, name: str) -> None:
    """The copy goes when its source's memory does, as when the module is moved or offloaded."""
    w, scale = local(getattr(module, name)), local(getattr(module, name + "_scale_inv", None))
    if scale is None:
        raise ValueError(f"{type(module).__name__}.{name} is {w.dtype}, but has no {name}_scale_inv")
    sources = _SOURCES.setdefault(module, {})
    if [state for state, _ in sources.get(name, ())] == [_state(w), _state(scale)]:
        return
    drop_copy(module, name)  # first, to free its memory
    copy = _fp8.imported(w.detach(), scale.detach(), module.block_size, halves=name == "gate_up_proj")
    vars(module)["_moiety_" + name], owner = copy, weakref.ref(module)

    def freed(_: object) -> None:
        if (alive := owner()) is not None:
            drop_copy(alive, name)

    sources[name] = [(_state(t), weakref.ref(t.untyped_storage(), freed)) for t in (w, scale)]
