"""`dispatch` and `combine` as autograd nodes. Each is the other's backward pass.

A backward pass is a collective too, so every rank must reach the same nodes in the same order. That is why
x and the routing weights share one node, and why `Combine` depends on it through an empty tensor, even on a
rank whose experts' output does not.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from moiety.distributed._exchanges import Gather, Scatter, read_routing, scatter_routing
from moiety.distributed._plan import Plan


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, ids: Tensor, plan: Plan, fp8: bool
    ) -> tuple[Tensor, ...]:
        ctx.plan = plan
        rows, routing = Scatter(x, plan, fp8), scatter_routing(ids, weights, plan)
        x, (ids, weights) = rows.finish(), read_routing(routing.finish())
        frozen = [out for out, needed in zip((x, weights), ctx.needs_input_grad, strict=False) if not needed]
        ctx.mark_non_differentiable(ids, *frozen)
        return x, weights, ids, x.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dx: Tensor, d_weights: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip((dx, d_weights), ctx.needs_input_grad, strict=False)
        gradients = [Gather(gradient, ctx.plan).finish() if needed else None for gradient, needed in pairs]
        return *gradients, None, None, None


class Recompute(torch.autograd.Function):
    """Comes just before `Combine`, and passes the empty tensor on.

    Activation checkpointing repeats `dispatch` when a backward pass first reads something saved. This makes
    every rank do so at the same point, even one whose own layer saved nothing.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, link: Tensor) -> Tensor:
        ctx.save_for_backward(link)
        return link.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None]:
        (_,) = ctx.saved_tensors
        return None, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, link: Tensor, plan: Plan, fp8: bool) -> Tensor:
        ctx.plan, ctx.fp8 = plan, fp8
        return Gather(y, plan).finish()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        return Scatter(dout, ctx.plan, ctx.fp8).finish(), None, None, None
