"""The arguments that an operator's schema cannot take as they are.

Weights are a `Tensor[]`: one [E,N,K] tensor, E matrices, or a ticket. A scale is a tensor or a float. An
activation is a string.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from moiety._activation import Activation
from moiety._arrays.torch_autocast import FLOATS
from moiety._operations import Weights
from moiety._quantized import QuantizedWeights
from moiety._torch import tickets


def pack_weights(w: Any) -> list[Tensor]:
    if isinstance(w, QuantizedWeights):
        return list(w._ticket)
    return [w] if isinstance(w, Tensor) else list(w)


def _is_stacked(w: Sequence[Tensor]) -> bool:
    return len(w) == 1 and w[0].ndim != 2


def unpack_weights(w: Sequence[Tensor]) -> Weights:
    if tickets.is_ticket(w):
        return tickets.redeem(w[0])
    return w[0] if _is_stacked(w) else w


def shape_of(w: Sequence[Tensor]) -> tuple[int, ...]:
    """(E, N, K)."""
    if tickets.is_ticket(w):
        return tuple(w[1].shape[:3])
    return tuple(w[0].shape) if _is_stacked(w) else (len(w), *w[0].shape)


def empty_gradient(w: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    """[E,N,K], dense and in w's major order."""
    experts, n, k = shape_of(w)
    if w[0].stride(-1) != 1 and w[0].stride(-2) == 1:
        return w[0].new_empty(experts, k, n, dtype=dtype).mT
    return w[0].new_empty(experts, n, k, dtype=dtype)


def unstack(gradient: Tensor | None, w: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """A gradient for each tensor of w that needs one, from the stacked gradient."""
    if gradient is None:
        return [None] * len(w)
    parts = [gradient] if _is_stacked(w) else gradient.unbind()
    return [part if needed else None for part, needed in zip(parts, needs, strict=True)]


def split_scale(scale: Any) -> tuple[Tensor | None, float | None]:
    return (scale, None) if isinstance(scale, Tensor) else (None, scale)


def join_scale(tensor: Tensor | None, number: float | None) -> Tensor | float | None:
    return number if tensor is None else tensor


def pack_activation(activation: str | Activation | None) -> str:
    if isinstance(activation, Activation):
        return activation._text
    return "identity" if activation is None else activation


@lru_cache
def unpack_activation(text: str) -> Activation:
    if text.count(",") != 4:
        return Activation(text)
    kind, layout, *numbers = text.split(",")
    alpha, beta, limit = (None if number == "None" else float(number) for number in numbers)
    return Activation(kind, alpha=alpha, beta=beta, limit=limit, layout=layout)


def pack_dtype(dtype: object) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    named: torch.dtype = getattr(torch, str(getattr(dtype, "__name__", dtype)).rpartition(".")[2])
    return named


def result_dtype(x: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    return out_dtype or (x.dtype if x.dtype in FLOATS else torch.bfloat16)


def deliver(name: str, result: Tensor, out: Tensor | None, accumulate: bool = False) -> Tensor:
    """Operators write to none of their inputs, so `out` takes a copy."""
    if out is None:
        return result
    if out.shape != result.shape:
        raise ValueError(f"{name}: out has shape {list(out.shape)}; expected {list(result.shape)}")
    return out.add_(result) if accumulate else out.copy_(result)
