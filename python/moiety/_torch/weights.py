"""Weights of any kind, as operators take them: tensors, and a text that says what they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from moiety._arrays import LIBRARIES
from moiety._layout import layout_named
from moiety._quantized import QuantizedWeights, over
from moiety._storage import storage_of

_SEPARATE = "separate"


def _as_tensor(array: Any) -> Tensor:
    """Quantized weights are frozen, even over parameters."""
    if isinstance(array, Tensor):
        return array.detach() if array.requires_grad else array
    return from_dlpack(storage_of("the weights", array).to_bytes(array))


class Packed(NamedTuple):
    tensors: list[Tensor]
    layout: str | None
    """None for one tensor, or for no weights; "separate" for a list of matrices; or of quantized weights."""

    @staticmethod
    def of(w: Any) -> "Packed":
        if isinstance(w, Packed):
            return w
        if w is None or isinstance(w, Tensor):
            return Packed([] if w is None else [w], None)
        if isinstance(w, QuantizedWeights):
            return Packed([_as_tensor(array) for array in w._arrays], w.layout.text)
        return Packed(list(w), _SEPARATE)

    def unpack(self) -> Any:
        if self.layout is None:
            return self.tensors[0] if self.tensors else None
        if self.layout == _SEPARATE:
            return self.tensors
        return over(layout_named(self.layout), LIBRARIES[Tensor], self.tensors)

    @property
    def shape(self) -> tuple[int, ...]:
        """(E, N, K), or of a shared expert's matrix (N, K)."""
        if self.layout is None:
            return tuple(self.tensors[0].shape)
        if self.layout == _SEPARATE:
            return (len(self.tensors), *self.tensors[0].shape)
        return layout_named(self.layout).shape

    def is_plain(self, dtype: torch.dtype) -> bool:
        """Whether the tensors are the weights themselves, and of that dtype."""
        return self.layout in (None, _SEPARATE) and self.tensors[0].dtype == dtype

    def empty_gradient(self, dtype: torch.dtype | None = None) -> Tensor:
        """Stacked, dense and in the weights' major order."""
        *experts, n, k = self.shape
        first = self.tensors[0]
        if min(n, k) > 1 and first.stride(-1) != 1 and first.stride(-2) == 1:
            return first.new_empty(*experts, k, n, dtype=dtype).mT
        return first.new_empty(*experts, n, k, dtype=dtype)


def unstack(gradient: Tensor | None, layout: str | None, needs: Sequence[bool]) -> list[Tensor | None]:
    """A gradient for each tensor of the weights that needs one, from the stacked gradient."""
    if gradient is None:
        return [None] * len(needs)
    parts = gradient.unbind() if layout == _SEPARATE else [gradient]
    return [part if needed else None for part, needed in zip(parts, needs, strict=True)]
