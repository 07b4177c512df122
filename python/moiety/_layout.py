"""How quantized weights lie in their arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import MappingProxyType

from moiety import _native

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class QuantizedLayout:
    """It follows from the weights' format, shape and device, and never from their values.

    Attributes:
        text: It says all the rest: `QuantizedLayout(layout.text) == layout`.
        format: The format's name.
        shape: (E, N, K).
        arrays: The shape and dtype of each array, by name, in the order of `QuantizedWeights.tensors`.
    """

    text: str
    format: str = field(init=False, repr=False, compare=False)
    shape: Shape = field(init=False, repr=False, compare=False)
    arrays: Mapping[str, tuple[Shape, str]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        text, format, shape, arrays = _native.parse_layout(self.text)
        vars(self).update(text=text, format=format, shape=shape, arrays=MappingProxyType(arrays))

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[object, ...]:
        return QuantizedLayout, (self.text,)


@lru_cache(maxsize=1024)
def layout_named(text: str) -> QuantizedLayout:
    return QuantizedLayout(text)
