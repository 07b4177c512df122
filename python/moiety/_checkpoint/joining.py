"""Joining experts' matrices into one stack, which has one format."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from moiety._checkpoint.importers import Matrix
from moiety._quantized import QuantizedWeights


def join(experts: Sequence[Sequence[Matrix]], dtype: torch.dtype) -> Any:
    """Each expert's matrices along the rows, and then the experts.

    Integers that differ in bits or groups take the most bits and the smallest groups, which changes no value.
    Matrices that have no quantized form in common are dequantized to `dtype`.
    """
    matrices = [matrix for expert in experts for matrix in expert]
    first = matrices[0]
    for other in matrices:
        if other.weight.shape != first.weight.shape:
            shapes = [list(matrix.weight.shape[1:]) for matrix in (other, first)]
            raise ValueError(f"{other.name} is {shapes[0]}, but {first.name} is {shapes[1]}")
    if all(isinstance(matrix.weight, QuantizedWeights) for matrix in matrices):
        with suppress(ValueError):  # they differ in more than their shapes
            return _concatenated([[matrix.weight for matrix in expert] for expert in experts])
        if all(matrix.scales is not None for matrix in matrices):
            form = _IntegerForm(matrices)
            return _concatenated([[form.of(matrix) for matrix in expert] for expert in experts])
    return _concatenated([[dense(matrix.weight, dtype) for matrix in expert] for expert in experts])


def dense(weight: Any, dtype: torch.dtype) -> Tensor:
    values: Tensor = weight.dequantize() if isinstance(weight, QuantizedWeights) else weight
    return values.to(dtype)


def _concatenated(experts: list[list[Any]]) -> Any:
    concatenate: Any = torch.cat if isinstance(experts[0][0], Tensor) else QuantizedWeights.concatenate

    def along(axis: int, parts: list[Any]) -> Any:
        return parts[0] if len(parts) == 1 else concatenate(parts, axis)

    return along(0, [along(1, expert) for expert in experts])


class _IntegerForm:
    """The narrowest that holds each of the matrices exactly."""

    def __init__(self, matrices: Sequence[Any]) -> None:
        self._columns = matrices[0].weight.shape[2]
        sizes = [matrix.weight.block[1] for matrix in matrices]
        self._size = math.gcd(*(size for size in sizes if size < self._columns)) or self._columns
        self._bits = 8 if any(matrix.weight.format == "int8" for matrix in matrices) else 4
        self._dtype = reduce(torch.promote_types, (matrix.scales.dtype for matrix in matrices))

    def of(self, matrix: Any) -> QuantizedWeights:
        scales, own_size = matrix.scales.to(self._dtype), matrix.weight.block[1]
        if own_size == 0:  # act-order, where each column names its group
            groups = matrix.groups.long()
        else:
            groups = torch.arange(self._columns) // self._size
            scales = scales[:, torch.arange(0, self._columns, self._size) // own_size]
        # Each value is its scale times a small integer, which is a code less its zero point.
        steps = (matrix.weight.dequantize()[0] / scales.float()[:, groups]).nan_to_num().round()
        least, most = (
            torch.zeros(scales.shape).scatter_reduce(1, groups.expand_as(steps), steps, kind)
            for kind in ("amin", "amax")
        )
        half = 1 << (self._bits - 1)
        zeros = torch.zeros(scales.shape).clamp(-half - least, half - 1 - most)
        return QuantizedWeights.from_compressed_tensors(
            (steps + zeros[:, groups]).to(torch.int8),
            scales,
            weight_zero_point=zeros.to(torch.int8) if zeros.any() else None,
            weight_g_idx=groups.int() if own_size == 0 else None,
            bits=self._bits,
            group_size=None if own_size == 0 else self._size,
        )
