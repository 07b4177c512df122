"""An activation function and its settings."""

from dataclasses import KW_ONLY, asdict, dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar

from moiety import _native
from moiety._dispatch import compiling


@dataclass(frozen=True)
class Activation:
    """An activation, checked on construction. Wherever one is taken, a bare name means its defaults.

    Ungated kinds are identity, relu, relu2, gelu, gelu_tanh and silu. A gated kind makes one output from a
    gate g and an up value u; the defaults follow each formula:

        swiglu       g * sigmoid(alpha * g) * (u + beta), with g <= limit, |u| <= limit; 1, 0, no limit
        swiglu_step  min(silu(g), limit) * clamp(u, -limit, limit); 7
        situ         alpha * tanh(g / alpha) * sigmoid(g) * beta * tanh(u / beta); 4, 25
        geglu, geglu_tanh, reglu

    `layout` is the order of a gated weight's rows: gate_up, up_gate, interleaved or interleaved32.
    """

    kind: str
    _: KW_ONLY
    alpha: float | None = None
    beta: float | None = None
    limit: float | None = None
    layout: str = "gate_up"
    if TYPE_CHECKING:
        _text: ClassVar[str]  # as torch operators take it

    def __post_init__(self) -> None:
        if not compiling():  # there, the operator checks it
            _ = self._parsed
        numbers = [None if value is None else float(value) for value in (self.alpha, self.beta, self.limit)]
        object.__setattr__(self, "_text", f"{self.kind},{self.layout},{numbers[0]},{numbers[1]},{numbers[2]}")

    @cached_property
    def _parsed(self) -> _native.ParsedActivation:
        return _native.parse_activation(self.kind, self.alpha, self.beta, self.limit, self.layout)

    def __reduce__(self) -> tuple[object, ...]:
        # Copies and pickles are built from the fields, since the parsed form is a C struct.
        return partial(type(self), **asdict(self)), ()


def rows_per_column(activation: str | Activation | None) -> int:
    """2 if it is gated, and else 1."""
    return _native.slice_width(1, (0, 1), activation, 1)[1][1]
