"""A result with no derivative refuses a backward pass. Detached, it would leave the gradients short."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


@torch.library.custom_op("moiety::no_gradient", mutates_args=())
def _zero(inputs: list[Tensor], refusal: str) -> Tensor:
    return inputs[0].new_zeros((), dtype=torch.float32)


@_zero.register_fake
def _(inputs: list[Tensor], refusal: str) -> Tensor:
    return inputs[0].new_empty((), dtype=torch.float32)


@torch.library.custom_op("moiety::no_gradient_backward", mutates_args=())
def _refuse(gradient: Tensor, refusal: str) -> Tensor:
    """An operator, because torch.compile traces a backward pass that may never be run."""
    raise NotImplementedError(refusal)


@_refuse.register_fake
def _(gradient: Tensor, refusal: str) -> Tensor:
    return torch.empty_like(gradient)


def _setup(ctx: Any, inputs: Any, output: Tensor) -> None:
    tensors, ctx.refusal = inputs
    ctx.kinds = [(tensor.shape, tensor.dtype) for tensor in tensors]


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    never = _refuse(gradient, ctx.refusal)
    return [never.to(dtype).expand(shape) for shape, dtype in ctx.kinds], None


_zero.register_autograd(_backward, setup_context=_setup)


def refusing_gradients(result: Tensor, inputs: Iterable[object], refusal: str) -> Tensor:
    """`result` itself. Asking for an input's gradient through it raises NotImplementedError(refusal)."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise NotImplementedError(f"an input has a forward-mode tangent, but {refusal}")
    trained = [tensor for tensor in tensors if tensor.requires_grad]
    return result.sub_(_zero(trained, refusal)) if trained and torch.is_grad_enabled() else result
