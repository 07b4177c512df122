"""A static FP8 scale for each expert's input, where `fused_moe` takes one for all of them."""

from typing import Any

import torch
from torch import Tensor

from moiety._operations import grouped_gemm
from moiety._quantized import QuantizedWeights

_LARGEST = torch.finfo(torch.float8_e4m3fn).max


def experts_of_rows(offsets: Tensor, count: int) -> Tensor:
    """Rows past the last offset count as the last expert's."""
    rows = torch.arange(count, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, rows, right=True).clamp(max=len(offsets) - 1)


def as_codes(rows: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """Each row over its expert's scale, rounded to e4m3. They keep their dtype, which holds every code.

    The backward pass treats the rounding as the identity.
    """
    scaled = rows.float() / scales[experts_of_rows(offsets, len(rows)), None]
    codes = scaled.detach().clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn).float()
    return (codes + (scaled - scaled.detach()) if scaled.requires_grad else codes).to(rows.dtype)


def product_of_codes(codes: Tensor, w: Tensor | QuantizedWeights, offsets: Tensor, **options: Any) -> Tensor:
    """`grouped_gemm` of rows that are e4m3 values already. A scale of 1 keeps it from rounding them anew."""
    rounds_rows = isinstance(w, QuantizedWeights) and w.format.startswith("fp8")
    y: Tensor = grouped_gemm(codes, w, offsets, x_scale=1.0 if rounds_rows else None, **options)
    return y
