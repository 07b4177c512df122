"""Readers of a projection's parameters, as an engine has loaded them from a checkpoint.

Both engines name them alike. Here they lack the prefix `w13_` or `w2_`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from moiety._quantized import QuantizedWeights
from moiety.serving._engines import Unsupported

MICRO_BLOCK = 32

Parameters = Mapping[str, torch.Tensor]


class Read(NamedTuple):
    weights: torch.Tensor | QuantizedWeights
    is_copy: bool = True
    """Or else they lie in the parameters."""


Reader = Callable[[Parameters], Read]


def check_groups(columns: int, group: int) -> None:
    """An engine cuts codes and scales into equal shares, which otherwise do not go together."""
    if columns % group:
        raise Unsupported(f"a rank's {columns} columns are not whole groups of {group}")


def plain(given: Parameters) -> Read:
    return Read(given["weight"], is_copy=False)


def fp8(block: Sequence[int] | None) -> Reader:
    """With a scale for each matrix, each row or each `block`."""
    rows_and_columns = None if block is None else (block[0], block[1])

    def read(given: Parameters) -> Read:
        weight, scale = given["weight"], given.get("weight_scale_inv", given.get("weight_scale"))
        assert scale is not None
        in_place = QuantizedWeights.from_fp8(weight, scale, block=rows_and_columns, copy=False)
        # A card that cannot multiply them in FP8 needs them packed for its tensor cores.
        sample = QuantizedWeights.from_fp8(weight[:1], scale[:1], block=rows_and_columns)
        if sample.layout.arrays.keys() == in_place.layout.arrays.keys():
            return Read(in_place, is_copy=False)
        return Read(QuantizedWeights.from_fp8(weight, scale, block=rows_and_columns))

    return read


def integers(bits: int, group_size: int | None, *, transposed: bool = False) -> Reader:
    """compressed-tensors' packing. Symmetric GPTQ is the same, transposed."""
    if bits not in (4, 8):
        raise Unsupported(f"its weights have {bits} bits, and Moiety reads 4 or 8")

    def read(given: Parameters) -> Read:
        is_gptq = "qweight" in given
        codes, scales = (given[name] for name in (_GPTQ if is_gptq else _COMPRESSED))
        zeros = given.get("weight_zero_point")
        if transposed:
            codes, scales, zeros = codes.mT, scales.mT, None if zeros is None else zeros.mT
        experts, rows, words = codes.shape
        columns = words * 32 // bits
        group = group_size if group_size and group_size > 0 else columns
        check_groups(columns, group)
        # The engine's `weight_shape` is that of the whole matrix, and its scales may have room for all of it.
        shape = torch.tensor([[rows, columns]] * experts, device="cpu")
        groups = slice(columns // group)
        return Read(
            QuantizedWeights.from_compressed_tensors(
                codes,
                scales[..., groups],
                shape,
                None if zeros is None else zeros[..., groups],
                bits=bits,
                group_size=group,
            )
        )

    return read


_GPTQ = "qweight", "scales"
_COMPRESSED = "weight_packed", "weight_scale"


def awq(group_size: int) -> Reader:
    def read(given: Parameters) -> Read:
        tensors = given["qweight"], given["qzeros"], given["scales"]
        return Read(QuantizedWeights.from_awq(*tensors, group_size=group_size))

    return read


def microscaled(given: Parameters) -> Read:
    """MXFP4 or MXFP8."""
    codes = given["weight"] if "weight" in given else given["weight_packed"]
    scales = given.get("weight_scale_inv", given.get("weight_scale"))
    assert scales is not None
    if scales.dtype != torch.uint8:  # powers of two, as floats
        scales = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    if codes.dtype == torch.float8_e4m3fn:
        check_groups(codes.shape[-1], MICRO_BLOCK)
        return Read(QuantizedWeights.from_compressed_tensors(codes, scales, group_size=MICRO_BLOCK))
    check_groups(2 * codes.shape[-1], MICRO_BLOCK)
    return Read(QuantizedWeights.from_mxfp4(codes.view(torch.uint8), scales))


def nvfp4(given: Parameters) -> Read:
    """As ModelOpt or compressed-tensors stores it."""
    return Read(
        QuantizedWeights.from_nvfp4(
            given["weight"] if "weight" in given else given["weight_packed"],
            given["weight_scale"],
            given.get("weight_scale_2"),
            weight_global_scale=given.get("weight_global_scale"),
        )
    )
