"""The weights and scales of transformers' FP8Experts, which may also hold FP4."""

from typing import NamedTuple

import torch
from torch import Tensor

from moiety._quantized import QuantizedWeights

_MX_BLOCK = (1, 32)


class Stored(NamedTuple):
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


def for_one_call(stored: Stored) -> QuantizedWeights:
    """The module's own memory if the kernels can read it, and else a copy that the caller drops."""
    return imported(stored, copy=True)


def imported(stored: Stored, *, copy: bool) -> QuantizedWeights:
    codes, scale, rows, columns = stored.codes.detach(), stored.scale.detach(), stored.rows, stored.columns
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    if not codes.is_floating_point():
        return QuantizedWeights.from_mxfp4(codes.view(torch.uint8), _exponents(scale))
    if not rows:
        return QuantizedWeights.from_fp8(codes, scale.float().reshape(len(codes), -1))
    if scale.ndim < 3:  # save_pretrained of transformers 5.17 drops an axis that has one block
        scale = scale.reshape(len(codes), -1, -(-codes.shape[2] // columns))
    if (rows, columns) == _MX_BLOCK and scale.dtype == torch.float8_e8m0fnu:
        return QuantizedWeights.from_fp8(codes, scale)
    if stored.halves and scale.shape[1] != -(-codes.shape[1] // rows):  # each ends in a partial block
        parts = zip(codes.chunk(2, 1), scale.chunk(2, 1), strict=True)
        halves = [imported(Stored(*part, rows, columns, False), copy=copy) for part in parts]
        return QuantizedWeights.concatenate(halves, axis=1)
    return QuantizedWeights.from_fp8(codes, scale.float(), block=(rows, columns))


def _exponents(scale: Tensor) -> Tensor:
    exponents = scale.to(torch.float8_e8m0fnu)
    if scale.dtype != exponents.dtype and not torch.equal(exponents.to(scale.dtype), scale):
        raise ValueError("the scales of FP4 experts must be powers of two")
    return exponents.view(torch.uint8)
