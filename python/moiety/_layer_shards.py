"""One rank's part of a layer's settings."""

import weakref
from collections.abc import Callable
from typing import Any

from moiety._arrays.library import LIBRARIES
from moiety._bound import Settings
from moiety._quantized import CUT, QuantizedWeights
from moiety._shard import Rank, WidthSlice, slice_experts, slice_width

_PER_EXPERT = ("w1", "w2", "bias1", "bias2", "expert_activation")


def each(change: Callable[[Any], Any], value: Any) -> Any:
    """A setting, with each of its arrays changed. It may be a list of them, or hold none."""
    if isinstance(value, list | tuple):
        return tuple(each(change, item) for item in value)
    is_array = isinstance(value, QuantizedWeights) or (
        hasattr(value, "__dlpack__") and not isinstance(value, type)
    )
    return change(value) if is_array else value


def of_experts(whole: Settings, rank: Rank) -> Settings:
    """What expert parallelism changes."""
    own = slice_experts(len(whole["w1"]), rank)
    changes = {
        name: value.shard(0, rank) if isinstance(value, QuantizedWeights) else value[own]
        for name in _PER_EXPERT
        if (value := whole[name]) is not None
    }
    if rank[0] != 0:  # which then needs no copy of the shared expert
        changes |= {name: None for name in whole if name.startswith("shared_")}
    return changes | {"first_expert": own.start, "expert_parallel": rank}


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, tuple) else value


def _rows_of(array: Any, cut: WidthSlice, axis: int) -> Any:
    after = (slice(None),) * (-1 - axis)
    if isinstance(cut.rows, slice) or isinstance(array, QuantizedWeights):
        return array[(..., cut.rows, *after)]
    # A list of rows would have to be sent to the array's GPU, which a graph's capture forbids.
    outer, inner = array.shape[:axis], array.shape[array.ndim + axis + 1 :]
    halves = array.reshape(*outer, 2, array.shape[axis] // 2, *inner)
    return halves[(..., cut.columns, *after)].reshape(*outer, len(cut.rows), *inner)


class WidthShard:
    """What tensor parallelism changes.

    No view holds a slice of the gates and a slice of the ups. That is a copy, so a part whose other arrays
    are views makes it anew for each call, and follows the whole layer as they do.
    """

    def __init__(self, whole: Settings, rank: Rank) -> None:
        self._whole, self._rank = whole, rank
        self._cuts: dict[str, WidthSlice] = {}
        for prefix in ("", "shared_"):
            if (w2 := _first(whole[prefix + "w2"])) is not None:
                quantized = isinstance(whole[prefix + "w1"], QuantizedWeights) or isinstance(
                    w2, QuantizedWeights
                )
                self._cuts[prefix] = slice_width(
                    w2.shape[-1], rank, whole["activation"], multiple=CUT if quantized else 1
                )

    def changes(self) -> Settings:
        names = [prefix + name for prefix in self._cuts for name in ("w1", "w2", "bias1")]
        return {name: self.cut(name) for name in names} | {"tensor_parallel": self._rank}

    def _cut_of(self, name: str) -> WidthSlice:
        return self._cuts["shared_" if name.startswith("shared_") else ""]

    def index(self, name: str) -> tuple[Any, Any]:
        """The rows and columns of a w1 or a w2."""
        rows, columns = self._cut_of(name)
        return (slice(None), columns) if name.endswith("w2") else (rows, slice(None))

    def cut(self, name: str) -> Any:
        cut = self._cut_of(name)
        if name.endswith("w2"):
            return each(lambda w: w[..., cut.columns], self._whole[name])
        return each(lambda array: _rows_of(array, cut, -2 if name.endswith("w1") else -1), self._whole[name])

    def copies(self) -> list[str]:
        """The names of the arrays that are copied, and whose source can change."""
        names = [
            prefix + name
            for prefix, cut in self._cuts.items()
            if isinstance(cut.rows, list)
            for name in ("w1", "bias1")
        ]
        return [name for name in names if _is_mutable_array(_first(self._whole[name]))]


class QuantizedCut:
    """Keeps a cut of quantized weights, which is a copy, equal to its source for as long as that exists."""

    def __init__(self, source: QuantizedWeights, index: tuple[Any, ...], cut: QuantizedWeights) -> None:
        self._source, self._index, self._cut = weakref.ref(source), index, cut
        self._seen = _writes_to(source)

    def refresh(self) -> None:
        if (source := self._source()) is None:
            return
        writes = _writes_to(source)
        if writes is None or writes != self._seen:
            self._cut.copy_(source[self._index])
            self._seen = writes


def _writes_to(weights: QuantizedWeights) -> list[int] | None:
    """None if their library does not count them."""
    try:
        return [array._version for array in weights._arrays]
    except (AttributeError, RuntimeError):
        return None


def _is_mutable_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__") and not LIBRARIES[type(value)].immutable


def stayed(before: Any, after: Any) -> bool:
    """Whether `place` has left a setting in the memory that it had."""
    before, after = _first(before), _first(after)
    if before is after or not (hasattr(before, "__dlpack__") and hasattr(after, "__dlpack__")):
        return before is after
    return len({LIBRARIES[type(array)].keep("MoE: place", array).address for array in (before, after)}) == 1
