"""FP8 experts under torch.compile. Their own tensors are inputs of the graph, so each run reads them anew."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moiety._activation import Activation
from moiety._gradients import grouped_dglu
from moiety._operations import fused_moe, grouped_gemm
from moiety.compat._static_scales import product_of_codes
from moiety.transformers._fp8 import Stored, for_one_call


def _layer(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    codes: list[Tensor],
    scales: list[Tensor],
    rows: int,
    columns: int,
    halves: bool,
    kind: str,
    alpha: float | None,
    beta: float | None,
    limit: float | None,
    layout: str,
) -> Tensor:
    w1 = for_one_call(Stored(codes[0], scales[0], rows, columns, halves))
    w2 = for_one_call(Stored(codes[1], scales[1], rows, columns, False))
    activation = Activation(kind, alpha=alpha, beta=beta, limit=limit, layout=layout)
    out: Tensor = fused_moe(x, w1, w2, ids, weights, activation=activation)
    return out


def _layer_result(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _product(
    x: Tensor,
    offsets: Tensor,
    alpha: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    rows: int,
    columns: int,
    halves: bool,
) -> Tensor:
    w = for_one_call(Stored(codes, scale, rows, columns, halves))
    y: Tensor = grouped_gemm(x, w, offsets) if alpha is None else product_of_codes(x, w, offsets, alpha=alpha)
    return y


def _product_result(x: Tensor, offsets: Tensor, alpha: Tensor | None, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], codes.shape[1])


def _product_backward(
    dy: Tensor,
    x: Tensor,
    offsets: Tensor,
    alpha: Tensor | None,
    codes: Tensor,
    scale: Tensor,
    rows: int,
    columns: int,
    halves: bool,
) -> Tensor:
    w = for_one_call(Stored(codes, scale, rows, columns, halves))
    dx: Tensor = grouped_dglu(
        dy.contiguous(), w, offsets, x, activation="identity", alpha=alpha
    ).d_preactivation
    return dx


def _product_backward_result(dy: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _setup(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    inputs = *ctx.saved_tensors, *ctx.settings
    return _PRODUCT_BACKWARD[Stored(*inputs[3:]).is_fp4](dy, *inputs), *[None] * 7


def _define(function: Callable[..., Tensor], result: Callable[..., Tensor]) -> dict[bool, Any]:
    """By whether the weights are FP4. Converting those waits for the stream, which a CUDA graph cannot."""
    operators = {}
    for is_fp4, name, tags in ((False, "fp8", ()), (True, "fp4", (torch.Tag.cudagraph_unsafe,))):
        name = f"moiety::{name}{function.__name__}"
        operators[is_fp4] = torch.library.custom_op(name, function, mutates_args=(), tags=tags)
        operators[is_fp4].register_fake(result)
    return operators


_LAYER = _define(_layer, _layer_result)
_PRODUCT = _define(_product, _product_result)
_PRODUCT_BACKWARD = _define(_product_backward, _product_backward_result)
for _operator in _PRODUCT.values():
    _operator.register_autograd(_backward, setup_context=_setup)


def layer(x: Tensor, w1: Stored, w2: Stored, ids: Tensor, weights: Tensor, activation: Activation) -> Tensor:
    """`fused_moe`, with no backward pass."""
    codes, scales = [w1.codes.detach(), w2.codes.detach()], [w1.scale.detach(), w2.scale.detach()]
    settings = activation.kind, activation.alpha, activation.beta, activation.limit, activation.layout
    out: Tensor = _LAYER[w1.is_fp4](x, ids, weights, codes, scales, w1.rows, w1.columns, w1.halves, *settings)
    return out


def product(x: Tensor, w: Stored, offsets: Tensor, alpha: Tensor | None) -> Tensor:
    """`grouped_gemm`, or with `alpha`, `product_of_codes`. It is differentiable in x."""
    y: Tensor = _PRODUCT[w.is_fp4](
        x, offsets, alpha, w.codes.detach(), w.scale.detach(), w.rows, w.columns, w.halves
    )
    return y
