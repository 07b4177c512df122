"""`torch._scaled_grouped_mm`, with row-wise scales."""

import torch
from torch import Tensor

from moiety._arrays.torch_autocast import FLOATS
from moiety._gradients import grouped_wgrad
from moiety._operations import grouped_gemm
from moiety.compat._forms import count_groups, even_offsets, require_tensors, row_major
from moiety.compat._no_gradient import refusing_gradients

_NAME = "scaled_grouped_mm"
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _check(side: str, operand: Tensor, scale: Tensor, shape: list[int]) -> None:
    if operand.dtype not in _FP8:
        raise TypeError(f"{_NAME}: an operand is {operand.dtype}; expected float8_e4m3fn or float8_e5m2")
    if scale.dtype != torch.float32:
        raise TypeError(
            f"{_NAME}: scale_{side} is {scale.dtype}; expected row-wise float32. "
            "For block scales use moiety.grouped_gemm with QuantizedWeights and x_scale"
        )
    if list(scale.shape) != shape:
        raise ValueError(f"{_NAME}: scale_{side} has shape {list(scale.shape)}; expected {shape}")
    if scale.device != operand.device:
        raise ValueError(f"{_NAME}: scale_{side} is on {scale.device}; expected {operand.device}")


def _sums(x: Tensor, w: Tensor, x_scale: Tensor, offsets: Tensor, fast: bool) -> Tensor:
    """In float32, without w's scales: w is read in place, since in training it is new in every call."""
    result: Tensor = grouped_gemm(
        row_major(x), w, offsets, x_scale=x_scale, fast_accumulation=fast, out_dtype=torch.float32
    )
    return result


def _for_each_row(scales: Tensor, offsets: Tensor, rows: int) -> Tensor:
    """From [G,N] to [rows,N]. Rows past the last offset get 0."""
    places = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    groups = torch.searchsorted(offsets.contiguous(), places, right=True)
    return torch.nn.functional.pad(scales, (0, 0, 0, 1)).index_select(0, groups)


def scaled_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`grouped_mm` of FP8 operands, with a scale for each row of one and each column of the other.

    Args:
        input, mat2, offs: In any form of `grouped_mm`. Each operand is e4m3 or e5m2.
        scale_a: float32 [M] for a 2-D input and [G,M] for a 3-D one, or [G*M] if both operands are 2-D.
        scale_b: Likewise, with N.
        bias, scale_result: Must be None, as in torch.
        out_dtype: bfloat16 by default, or float16 or float32.
        use_fast_accum: The `fast_accumulation` of `grouped_gemm`. It has no effect if both operands are 2-D.
    """
    a, b = input, mat2
    require_tensors(_NAME, input=a, mat2=b, scale_a=scale_a, scale_b=scale_b)
    groups, m, n = count_groups(_NAME, a, b, offs), a.shape[-2], b.shape[-1]
    repeats = groups if a.ndim == b.ndim == 2 else 1
    _check("a", a, scale_a, [groups, m] if a.ndim == 3 else [repeats * m])
    _check("b", b, scale_b, [groups, n] if b.ndim == 3 else [repeats * n])
    if bias is not None or scale_result is not None:
        raise ValueError(f"{_NAME}: bias and scale_result must be None, as in torch; see moiety.grouped_gemm")
    if out_dtype not in (None, *FLOATS):
        raise TypeError(f"{_NAME}: out_dtype is {out_dtype}; expected bfloat16, float16 or float32")
    with torch.no_grad():
        result = _product(a, b, scale_a, scale_b, offs, out_dtype or torch.bfloat16, use_fast_accum)
    return refusing_gradients(result, (a, b, scale_a, scale_b), f"{_NAME} has no backward pass, as in torch")


def _product(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None,
    dtype: torch.dtype,
    fast: bool,
) -> Tensor:
    groups, m, n = len(a if offs is None else offs), a.shape[-2], b.shape[-1]
    if offs is None:
        sums = _sums(a.flatten(0, 1), b.mT, scale_a.flatten(), even_offsets(a), fast)
        sums, scales = sums.view(groups, m, n), scale_b[:, None]
    elif b.ndim == 3:
        sums, scales = _sums(a, b.mT, scale_a, offs, fast), _for_each_row(scale_b, offs, m)
    elif a.ndim == 3:
        sums, scales = _sums(b.T, a, scale_b, offs, fast).T, _for_each_row(scale_a, offs, n).T
    else:
        sums = grouped_wgrad(a.T, b, offs, out_dtype=torch.float32)
        sums, scales = sums.mul_(scale_a.reshape(groups, m, 1)), scale_b.reshape(groups, 1, n)
    return torch.mul(sums, scales, out=sums.new_empty(sums.shape, dtype=dtype))
