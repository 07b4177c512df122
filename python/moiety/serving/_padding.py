"""An engine pads a batch to the size of a CUDA graph. Left alone, those rows choose experts of their own."""

from collections.abc import Iterable
from itertools import pairwise

import torch

_NEGLIGIBLE = 0.01
"""A share of the experts that costs about as much to read as the launch that would spare it."""


def costly_sizes(sizes: Iterable[int], experts: int, top_k: int) -> set[int]:
    """Those whose padding may make a layer read more experts. A large batch reads them all in any case."""
    missed = 1 - top_k / experts  # the chance that one token does not take a given expert
    return {
        size
        for smaller, size in pairwise([0, *sorted(sizes)])
        if missed ** (smaller + 1) - missed**size > _NEGLIGIBLE
    }


def like_the_first(rows: torch.Tensor, is_padding: torch.Tensor | None) -> torch.Tensor:
    """The padding then takes the first token's experts. A mask of other rows than these is not applied."""
    if is_padding is None or len(is_padding) != len(rows):
        return rows
    return torch.where(is_padding[:, None], rows[:1], rows)
