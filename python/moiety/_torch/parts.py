"""Arguments taken apart for autograd, which sees and saves only tensors, and put together again."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from moiety._quantized import QuantizedWeights
from moiety._torch.operator import is_direct
from moiety._torch.table import KINDS, LORA, Given, pack_lora, unpack_lora
from moiety._torch.weights import Packed

Rebuild = Callable[[Sequence[Tensor]], Any]
"""From an argument's tensors to the argument. It holds none of them, since a hook may free what is saved."""
Parts = dict[str, tuple[Sequence[Tensor], Rebuild]]
Forms = list[tuple[str, slice, Rebuild]]
"""Each argument's name and its place among the tensors of all."""

_ONLY: Rebuild = itemgetter(0)


def _of_quantized(w: QuantizedWeights) -> tuple[Sequence[Tensor], Rebuild]:
    """Wrapping arrays takes longer than a call, so `w` serves again if it lives and they have not moved."""
    arrays, layout = Packed.of(w)
    original, addresses = weakref.ref(w), [array.data_ptr() for array in arrays]

    def rebuild(tensors: Sequence[Tensor]) -> Any:
        packed, alive = Packed(list(tensors), layout), original()
        if not is_direct(tensors):
            return packed
        is_same = alive is not None and [tensor.data_ptr() for tensor in tensors] == addresses
        return alive if is_same else packed.unpack()

    return arrays, rebuild


def _of_compound(name: str, value: Any) -> tuple[Sequence[Tensor], Rebuild]:
    if KINDS[name] is LORA:
        factors, scales = pack_lora(value)
        return factors, lambda tensors: unpack_lora(tensors, scales)
    if isinstance(value, QuantizedWeights):
        return _of_quantized(value)
    if isinstance(value, Packed):
        layout = value.layout
        return value.tensors, lambda tensors: Packed(list(tensors), layout)
    if isinstance(value, list | tuple):
        return value, list
    return (), lambda _: value


def take_apart(given: Given, names: Iterable[str]) -> Parts:
    """Most arguments of a call are None. Those are left out, and so cost nothing later."""
    return {
        name: ((value,), _ONLY) if isinstance(value, Tensor) else _of_compound(name, value)
        for name in names
        if (value := given[name]) is not None
    }


def in_a_row(parts: Parts) -> tuple[list[Tensor], Forms]:
    row: list[Tensor] = []
    forms: Forms = []
    for name, (tensors, rebuild) in parts.items():
        start = len(row)
        row += tensors
        forms.append((name, slice(start, len(row)), rebuild))
    return row, forms


def put_together(row: Sequence[Tensor], forms: Forms) -> Given:
    return {name: rebuild(row[place]) for name, place, rebuild in forms}
