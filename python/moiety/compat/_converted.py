"""Quantized weights that a caller passes as tensors in every call, converted once."""

import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moiety._quantized import QuantizedWeights

Stamp = tuple[object, ...]


@dataclass
class _Entry:
    weights: QuantizedWeights
    version: int
    scale_stamps: list[Stamp]
    scale_values: list[Tensor]


# By storage, so that a new view finds its entry, and the entry goes when the memory does.
_ENTRIES: weakref.WeakKeyDictionary[Any, dict[Stamp, _Entry]] = weakref.WeakKeyDictionary()
_LOCK = threading.RLock()


def _place(tensor: Tensor) -> Stamp:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def converted(
    weight: Tensor, scales: Sequence[Tensor], convert: Callable[[], QuantizedWeights]
) -> QuantizedWeights:
    """The result of `convert`, which is called again only if the weight or the scales have changed."""
    stamps: list[Stamp] = [(weakref.ref(s.untyped_storage()), _place(s), _version(s)) for s in scales]
    key = (_place(weight), *(scale.shape for scale in scales))
    with _LOCK:
        entries = _ENTRIES.setdefault(weight.untyped_storage(), {})
        entry = entries.get(key)
        if entry is not None and entry.version == _version(weight) and entry.scale_stamps == stamps:
            return entry.weights
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "cutlass_fused_moe: quantized weights cannot be converted during a graph capture; "
                "call it once before, with the same weight and scale tensors"
            )
        if entry is not None and entry.version == _version(weight):
            if all(map(torch.equal, scales, entry.scale_values)):
                entry.scale_stamps = stamps
                return entry.weights
            warnings.warn(
                "cutlass_fused_moe: quant_scales changed, so the weights are converted again, which is slow. "
                "For a scale that changes from call to call, use x_scale of moiety.fused_moe",
                stacklevel=2,
            )
        entry = entries[key] = _Entry(convert(), _version(weight), stamps, [s.clone() for s in scales])
        return entry.weights


def forget_weights() -> None:
    """Drop every copy of FP8 weights that `cutlass_fused_moe` keeps. Its next calls convert them again.

    Call it after a write that torch does not count: to `.data`, to an inference tensor, or by a raw kernel.
    """
    with _LOCK:
        _ENTRIES.clear()
