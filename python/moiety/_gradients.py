"""The backward GEMMs. Their checks and their work are the C library's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from moiety import _dispatch
from moiety._activation import Activation
from moiety._arrays.library import Array
from moiety._operations import Weights


class DgluGradients(NamedTuple):
    """The result of `grouped_dglu`."""

    d_preactivation: Any
    """Shaped like the preactivation. In dy's dtype, or bfloat16 if dy is quantized."""
    d_row_scale: Any
    """[M] float32: each row's sum of `r * activation(z)`."""
    d_bias: Any
    """[E,2I] or [E,I] float32: each group's column sums of `d_preactivation`."""


@_dispatch.operation
def grouped_dglu(
    dy: Array,
    w: Weights,
    offsets: Array,
    preactivation: Array,
    *,
    activation: str | Activation = "swiglu",
    row_scale: Array | None = None,
    alpha: float | Array | None = None,
    beta: float | Array | None = None,
    dy_scale: float | Array | None = None,
    workspace: Array | None = None,
    tactic: str | None = None,
    max_sms: int | None = None,
) -> DgluGradients:
    """The backward pass through a grouped GEMM and the activation before it.

    For the rows of group e, `r = alpha[e] * dy @ w[e]` and `z = beta[e] * preactivation`. Then
    `d_preactivation` is the gradient in z of `sum(row_scale * r * activation(z))`.

    Args:
        dy: [M,H] bfloat16, float16 or float32. Also FP8, or FP4 as [M,H/2] bytes: decoded to bfloat16.
        w: [E,H,I] as in the forward pass, in any form that `grouped_gemm` takes.
        offsets: [E] int32 or int64 on dy's device: where each group's rows end. Later rows give 0.
        preactivation: [M,2I], or [M,I] with an ungated activation.
        activation: The one that the forward pass applied to the preactivation.
        row_scale: [M].
        alpha: A number, or an array of 1 or E values on the host or on dy's device.
        beta: Likewise.
        dy_scale: Multiplies a quantized dy, as `x_scale` does in `grouped_gemm`.
        workspace: 1-D uint8 scratch memory on dy's device. By default it is allocated.
        tactic: A name from `explain`. By default the planner chooses.
        max_sms: The most blocks in any launch, which leaves the other SMs free. The CPU ignores it.
    """
    arguments = (
        dy,
        w,
        offsets,
        preactivation,
        activation,
        row_scale,
        alpha,
        beta,
        dy_scale,
        workspace,
        tactic,
        max_sms,
    )
    return DgluGradients(*_dispatch.call("grouped_dglu", arguments))


@_dispatch.operation
def grouped_wgrad(
    dy: Array,
    x: Array,
    offsets: Array,
    *,
    out: Array | Sequence[Array] | None = None,
    accumulate: bool = False,
    out_dtype: object = None,
    dy_scale: float | Array | None = None,
    x_scale: float | Array | None = None,
    columnwise: bool = False,
    swizzled: bool = False,
    precision: str | None = None,
    workspace: Array | None = None,
    tactic: str | None = None,
    max_sms: int | None = None,
) -> Any:
    """The gradient of a grouped GEMM's weights: `out[e] = dy[rows of e].T @ x[rows of e]`.

    Args:
        dy: [M,N] bfloat16, float16 or float32. Also FP8, or FP4 as [M,N/2] bytes: decoded to bfloat16.
        x: [M,K] in the same dtype, or quantized likewise.
        offsets: [E] int32 or int64 on dy's device: where each group's rows end. Later rows are not read.
        out: Where to write the result: [E,N,K] with any strides, or a list of E matrices.
        accumulate: Add to `out`. Otherwise an empty group's gradient is 0.
        out_dtype: A dtype or its name. By default out's, or else dy's, or bfloat16 if dy is quantized.
        dy_scale: Multiplies a quantized dy, as `x_scale` does in `grouped_gemm`.
        x_scale: Likewise, for x.
        columnwise: The scales are flat, and their blocks run down the columns, as in `quantize_mxfp8`.
        swizzled: The scales are flat, and swizzled group by group.
        precision: "fp8" allows two 16-bit operands to be quantized, in blocks along each group's rows.
        workspace: 1-D uint8 scratch memory on dy's device. By default it is allocated.
        tactic: A name from `explain`. By default the planner chooses.
        max_sms: The most blocks in any launch, which leaves the other SMs free. The CPU ignores it.

    Returns:
        [E,N,K], or `out` if it is given.
    """
    arguments = (
        dy,
        x,
        offsets,
        out,
        accumulate,
        out_dtype,
        dy_scale,
        x_scale,
        columnwise,
        swizzled,
        precision,
        workspace,
        tactic,
        max_sms,
    )
    return _dispatch.call("grouped_wgrad", arguments, out)
