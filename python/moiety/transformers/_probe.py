"""Names a function as one of Moiety's activations, from its values alone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from moiety._activation import Activation
from moiety._operations import grouped_gemm

Function = Callable[[Tensor], Tensor]

_UNGATED = ("relu2", "relu", "silu", "gelu", "gelu_tanh", "identity")
_PLAIN_GATED = ("swiglu", "geglu", "geglu_tanh", "reglu")
_RUNS = {"gate_up": None, "interleaved": 1, "up_gate": None, "interleaved32": 32}
_FAR = 2.0**20  # beyond any clamp
_NEAR = 2.0**-10  # within any clamp
_MAGNITUDES = (*(2.0**power for power in range(-6, 21, 2)), 0.3, 0.9, 1.5, 2.1, 2.7, 3.3)
_TOLERANCE = 1e-5  # the two GELUs, which are the closest pair, differ by 5e-4


def identify(function: Function, width: int, gated: bool) -> Activation | None:
    """`function` takes host tensors [M,width]. None means that it is no activation of Moiety's."""
    values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES), 0], dtype=torch.float32)
    if not gated:
        points = _in_rows(values, width)
        found = function(points.clone())
        return next((a for a in map(Activation, _UNGATED) if _agrees(a, found, points)), None)

    gates, ups = (_in_rows(side, width // 2) for side in torch.cartesian_prod(values, values).T)
    for layout, run in _RUNS.items():
        if width % (2 * (run or 1)) == 0:
            found = function(_joined(gates, ups, layout))
            for activation in _candidates(function, width, layout):
                if _agrees(activation, found, gates, ups):
                    return replace(activation, layout=layout)
    return None


def _in_rows(values: Tensor, width: int) -> Tensor:
    """All the values, repeated to fill whole rows."""
    rows = -(-len(values) // width)
    return values[torch.arange(rows * width) % len(values)].view(rows, width)


def _joined(gates: Tensor, ups: Tensor, layout: str) -> Tensor:
    run = _RUNS[layout] or gates.shape[1]
    sides = (ups, gates) if layout == "up_gate" else (gates, ups)
    return torch.stack([side.unflatten(1, (-1, run)) for side in sides], 2).flatten(1)


def _agrees(activation: Activation, found: Tensor, *sides: Tensor) -> bool:
    """Against Moiety's own arithmetic: a product with an identity matrix, and the activation."""
    if found.shape != sides[0].shape:
        return False
    points = torch.stack(sides, 2).flatten(0, 1)
    identity, offsets = torch.eye(len(sides), dtype=points.dtype)[None], torch.tensor([len(points)])
    own = grouped_gemm(points, identity, offsets, activation=activation).view(found.shape)
    factor = sides[1].abs().clamp(min=1) if len(sides) == 2 else 1  # of the error in a gate's value
    return bool(((found - own).abs() <= _TOLERANCE * (own.abs() + factor)).all())


def _candidates(function: Function, width: int, layout: str) -> Iterator[Activation]:
    """Every gated kind, with the parameters that it would have if it were this function."""
    yield from map(Activation, _PLAIN_GATED)

    small = 2.0**-3
    pairs = [(_FAR, 0), (_FAR, _NEAR), (_FAR, _FAR), (_FAR, -_FAR), (small, _NEAR)]
    gates, ups = torch.tensor(pairs, dtype=torch.float64).T[..., None].expand(-1, -1, width // 2)
    middle, near, top, bottom, low = function(_joined(gates, ups, layout))[:, 0].double()
    slope = (near - middle) / _NEAR  # in the up value, at the greatest gate
    beta, limit = middle / slope, (top - bottom) / (2 * slope)
    alpha = torch.logit(low / (small * (_NEAR + beta))) / small
    clamp = {"limit": limit} if limit < _FAR / 2 else {}
    kinds = {
        "swiglu": {"alpha": alpha, "beta": beta, **clamp},
        "swiglu_step": {"limit": limit},
        "situ": {"alpha": slope, "beta": limit},
    }
    for digits in (4, 9):  # a short number is the likelier, and a gate that works in float32 blurs it
        for kind, measured in kinds.items():
            numbers = {name: float(f"{value.item():.{digits}g}") for name, value in measured.items()}
            signed = ("beta",) if kind == "swiglu" else ()
            if all(math.isfinite(value) and (value > 0 or name in signed) for name, value in numbers.items()):
                yield Activation(
                    kind, alpha=numbers.get("alpha"), beta=numbers.get("beta"), limit=numbers.get("limit")
                )
