"""Operators take only tensors, so QuantizedWeights pass through them as a ticket.

A ticket is two host tensors: a key, and an empty [E,N,K,0] one that tells fake rules the shape. Being inputs
of a graph, they let one compiled function serve the weights of every layer.
"""

import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from moiety._quantized import QuantizedWeights

_ISSUED: "weakref.WeakValueDictionary[int, QuantizedWeights]" = weakref.WeakValueDictionary()


class _Key(bytearray):
    """The memory of a key. It keeps the weights alive for as long as autograd or a graph holds the key."""

    weights: "QuantizedWeights"


def issue(weights: "QuantizedWeights") -> tuple[Tensor, Tensor]:
    """`weights` must not hold the ticket: Python cannot collect a cycle through a tensor's memory."""
    memory = _Key(os.urandom(8))  # so that a key from another process names nothing here
    memory.weights = _ISSUED[memoryview(memory).cast("q")[0]] = weights
    with torch.inference_mode(False):
        return torch.frombuffer(memory, dtype=torch.int64), torch.empty(*weights.shape, 0, device="cpu")


def is_ticket(w: Sequence[Tensor]) -> bool:
    return len(w) == 2 and w[0].dtype == torch.int64 and w[1].ndim == 4


def redeem(key: Tensor) -> "QuantizedWeights":
    weights = _ISSUED.get(int(key))
    if weights is None:
        raise ValueError("this graph reads QuantizedWeights that were freed, or are another process's")
    return weights
