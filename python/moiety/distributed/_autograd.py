"""The two exchanges as autograd nodes. Each is the other's backward pass.

A backward pass is a collective too, so every rank must reach the same nodes in the same order. That is why
x and the routing weights share one node, and why `Combine` depends on it through an empty tensor, even on a
rank whose experts' output does not.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moiety.distributed._plan import Plan


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ids: Tensor, plan: Plan) -> tuple[Tensor, ...]:
        """`weights` are float32 and `ids` int32, so that they make one message."""
        ctx.plan = plan
        x = plan.scatter(x)
        ids, bits = plan.scatter(torch.cat([ids, weights.view(torch.int32)], 1)).tensor_split(2, 1)
        ids, weights = ids.contiguous(), bits.clone(memory_format=torch.contiguous_format).view(torch.float32)
        frozen = [out for out, needed in zip((x, weights), ctx.needs_input_grad, strict=False) if not needed]
        ctx.mark_non_differentiable(ids, *frozen)
        return x, weights, ids, x.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dx: Tensor, d_weights: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip((dx, d_weights), ctx.needs_input_grad, strict=False)
        return *[ctx.plan.gather(gradient) if needed else None for gradient, needed in pairs], None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, link: Tensor, plan: Plan) -> Tensor:
        ctx.plan = plan
        return plan.gather(y)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.plan.scatter(dout), None, None
