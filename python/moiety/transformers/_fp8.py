"""The weights and scales of transformers' FP8Experts, which may also hold FP4."""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from moiety._quantized import QuantizedWeights


# Dynamo in torch 2.10 cannot trace the properties of a NamedTuple.
@dataclass(frozen=True)
class Stored:
    """One projection, as the module holds it."""

    codes: Tensor
    """[E,N,K] of FP8, or [E,N,K/2] pairs of FP4."""
    scale: Tensor
    rows: int
    columns: int
    """Those under one scale. 0 means a whole expert, or each half of one."""
    halves: bool
    """The rows are gates and then ups."""

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def is_fp4(self) -> bool:
        return not self.codes.is_floating_point()


def for_one_call(stored: Stored) -> QuantizedWeights:
    """FP8 is read in the module's own memory. FP4 is converted to a copy, which the caller drops."""
    if stored.is_fp4:
        warnings.warn(
            "FP4 experts are converted in every call, which is slow and cannot be captured in a CUDA graph; "
            "moiety.transformers.pack_experts(model) converts them once",
            stacklevel=1,
        )
    return imported(stored, copy=False)


def imported(stored: Stored, *, copy: bool) -> QuantizedWeights:
    codes, scale, rows, columns = stored.codes.detach(), stored.scale.detach(), stored.rows, stored.columns
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    if stored.is_fp4:
        return QuantizedWeights.from_mxfp4(codes.view(torch.uint8), _exponents(scale))
    experts, n, k = codes.shape
    if not rows:
        scale = scale.float().reshape(experts, -1)
    elif scale.ndim < 3:  # save_pretrained of transformers 5.17 drops an axis that has one block
        scale = scale.reshape(experts, -1, -(-k // columns))
    if rows and stored.halves and scale.shape[1] != -(-n // rows):
        # Each half ends in a partial block. Its scales are repeated over blocks that divide it.
        smaller = math.gcd(rows, n // 2)
        repeated = scale.float().unflatten(1, (2, -1)).repeat_interleave(rows // smaller, 2)
        scale, rows = repeated[:, :, : n // 2 // smaller].flatten(1, 2), smaller
    block = (rows, columns) if rows else None
    return QuantizedWeights.from_fp8(codes.contiguous(), scale.contiguous(), block=block, copy=copy)


def _exponents(scale: Tensor) -> Tensor:
    exponents = scale.to(torch.float8_e8m0fnu)
    if scale.dtype != exponents.dtype and not torch.equal(exponents.to(scale.dtype), scale):
        raise ValueError("the scales of FP4 experts must be powers of two")
    return exponents.view(torch.uint8)
