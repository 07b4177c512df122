"""`torch.nn.functional.grouped_mm`."""

from typing import Any

import torch
from torch import Tensor

from moiety._arrays.torch_autocast import FLOATS
from moiety._gradients import grouped_wgrad
from moiety._operations import grouped_gemm
from moiety._torch.operator import operator
from moiety.compat._forms import count_groups, even_offsets, no_autocast, require_tensors, row_major


@operator("(Tensor a, Tensor b, Tensor offsets, *, ScalarType out_dtype) -> Tensor")
def grouped_outer(a: Tensor, b: Tensor, offsets: Tensor, *, out_dtype: torch.dtype) -> Tensor:
    """`grouped_wgrad`, with a backward pass."""
    result: Tensor = grouped_wgrad(a, b, offsets, out_dtype=out_dtype)
    return result


@grouped_outer.register_fake
def _(a: Tensor, b: Tensor, offsets: Tensor, *, out_dtype: torch.dtype) -> Tensor:
    return a.new_empty(offsets.shape[0], a.shape[1], b.shape[1], dtype=out_dtype)


def _setup(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    a, b, offsets = ctx.saved_tensors
    dout = dout.to(a.dtype).contiguous()
    da = _product(b, dout, offsets) if ctx.needs_input_grad[0] else None
    db = _product(a, dout.mT, offsets) if ctx.needs_input_grad[1] else None
    return da, db, None


grouped_outer.register_autograd(_backward, setup_context=_setup)


def _product(x: Tensor, w: Tensor, offsets: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    with no_autocast(x):
        result: Tensor = grouped_gemm(row_major(x), w, offsets, out_dtype=out_dtype)
    return result


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A matrix product for each of G groups. It is differentiable in both operands.

        mat_a    mat_b    offs divides   result
        [M,K]    [G,K,N]  M              [M,N]
        [M,K]    [K,N]    K              [G,M,N]
        [G,M,K]  [K,N]    N              [M,N]
        [G,M,K]  [G,K,N]  is None        [G,M,N]

    Args:
        mat_a, mat_b: In one dtype, bfloat16, float16 or float32, with any strides.
        offs: [G] int32 or int64: where each group ends. The result past the last end is 0.
        bias: Must be None, as in torch.
        out_dtype: Any of those three dtypes. By default the operands'.
    """
    require_tensors("grouped_mm", mat_a=mat_a, mat_b=mat_b)
    count_groups("grouped_mm", mat_a, mat_b, offs)
    if mat_a.dtype != mat_b.dtype or mat_a.dtype not in FLOATS:
        raise TypeError(
            f"grouped_mm: the operands are {mat_a.dtype} and {mat_b.dtype}; "
            "expected both bfloat16, both float16 or both float32"
        )
    if bias is not None:
        raise ValueError("grouped_mm: bias must be None, as in torch; moiety.grouped_gemm takes one")
    if offs is None:
        rows = _product(mat_a.flatten(0, 1), mat_b.mT, even_offsets(mat_a), out_dtype)
        return rows.view(*mat_a.shape[:2], mat_b.shape[2])
    if mat_b.ndim == 3:
        return _product(mat_a, mat_b.mT, offs, out_dtype)
    if mat_a.ndim == 3:
        return _product(mat_b.T, mat_a, offs, out_dtype).T.contiguous()
    result: Tensor = grouped_outer(mat_a.T, mat_b, offs, out_dtype=out_dtype or mat_a.dtype)
    return result
