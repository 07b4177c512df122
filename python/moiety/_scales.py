"""The swizzled layout of block scales, and quantizing grouped rows into it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from moiety import _dispatch
from moiety._arrays.library import Array, ArrayT

Shapes = Array | Sequence[Sequence[int]]


class Mxfp8(NamedTuple):
    """The result of `quantize_mxfp8`: an x and an x_scale."""

    values: Any
    """[M,K] float8_e4m3fn."""
    scales: Any
    """uint8 that hold e8m0."""


@_dispatch.operation
def swizzle_scales(
    scales: ArrayT,
    shapes: Shapes,
    *,
    columnwise: bool = False,
    compact: bool = False,
    block: int = 32,
    out: ArrayT | None = None,
) -> ArrayT:
    """The scales of a group of tensors, each in tiles of 128 by 4. Padding, and the rest of out, is 0.

    Args:
        scales: Flat bytes: each tensor's plain scales, back to back. Or row-wise [M,C] with no padding,
            as `quantize_mxfp8` returns them: each tensor's rows, back to back.
        shapes: [G,2]: each data tensor's rows and columns, on the host or on scales' device.
        columnwise: Blocks run down the data's columns.
        compact: The plain layout's outer dimension is not padded.
        block: The values under one scale: 32 in the MX formats, 16 in NVFP4.
        out: Flat bytes. By default it has scales' dtype, and is exact,
            or with shapes on a GPU an upper bound.
    """
    arguments = (scales, shapes, columnwise, compact, block, out)
    result: ArrayT = _dispatch.call("swizzle_scales", arguments, out)
    return result


@_dispatch.operation
def unswizzle_scales(
    scales: ArrayT,
    shapes: Shapes,
    *,
    columnwise: bool = False,
    compact: bool = False,
    block: int = 32,
    out: ArrayT | None = None,
) -> ArrayT:
    """The inverse of `swizzle_scales`, with the same arguments. Both sides are flat."""
    arguments = (scales, shapes, columnwise, compact, block, out)
    result: ArrayT = _dispatch.call("unswizzle_scales", arguments, out)
    return result


@_dispatch.operation
def quantize_mxfp8(
    x: Array, offsets: Array | None = None, *, columnwise: bool = False, swizzled: bool = False
) -> Mxfp8:
    """Grouped rows as e4m3, with a power of two for every 32 values. Rows past the last offset give 0.

    Args:
        x: [M,K] bfloat16, float16 or float32.
        offsets: [E], as in `grouped_gemm`. Without them there is one group.
        columnwise: Blocks run down the columns, and start anew in each group.
        swizzled: Write the scales as `swizzle_scales` would. Otherwise row-wise ones are [M,ceil(K/32)], and
            column-wise ones are what it takes as padded.
    """
    return Mxfp8(*_dispatch.call("quantize_mxfp8", (x, offsets, columnwise, swizzled)))
