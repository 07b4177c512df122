"""The weights and scales of transformers' FP8Experts, which may also hold FP4."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moiety._quantized import QuantizedWeights

_MX_BLOCK = (1, 32)


def imported(w: Tensor, scale: Tensor, block: Sequence[int] | None, halves: bool) -> QuantizedWeights:
    """w is [E,N,K] of FP8, or [E,N,K/2] pairs of FP4. With `halves`, its rows are gates and then ups."""
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    if not w.is_floating_point():
        return QuantizedWeights.from_mxfp4(w.view(torch.uint8), _exponents(scale))
    if block is None:  # one scale for each expert, or for each half of one
        return QuantizedWeights.from_fp8(w, scale.float().reshape(len(w), -1))
    rows, columns = block
    if scale.ndim < 3:  # save_pretrained of transformers 5.17 drops an axis that has one block
        scale = scale.reshape(len(w), -1, -(-w.shape[2] // columns))
    if (rows, columns) == _MX_BLOCK and scale.dtype == torch.float8_e8m0fnu:
        return QuantizedWeights.from_fp8(w, scale)
    if halves and scale.shape[1] != -(-w.shape[1] // rows):  # each half ends in a partial block of its own
        parts = zip(w.chunk(2, 1), scale.chunk(2, 1), strict=True)
        return QuantizedWeights.concatenate([imported(*part, block, False) for part in parts], axis=1)
    return QuantizedWeights.from_fp8(w, scale.float(), block=(rows, columns))


def _exponents(scale: Tensor) -> Tensor:
    exponents = scale.to(torch.float8_e8m0fnu)
    if scale.dtype != exponents.dtype and not torch.equal(exponents.to(scale.dtype), scale):
        raise ValueError("the scales of FP4 experts must be powers of two")
    return exponents.view(torch.uint8)
