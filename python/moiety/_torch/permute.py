"""`moiety::permute` and its backward pass."""

from typing import Any

import torch
from torch import Tensor

from moiety import _operations
from moiety._torch.named import named, parameters_of
from moiety._torch.table import Given


@named(parameters_of("permute"), "(Tensor, Tensor, Tensor)")
def permute(given: Given) -> tuple[Tensor, ...]:
    return tuple(_operations.permute(**given))


@permute.fake
def _(given: Given) -> tuple[Tensor, ...]:
    x, ids = given["x"], given["ids"]
    offsets, rows = (x.new_empty(shape, dtype=torch.int32) for shape in ((given["num_experts"],), ids.shape))
    return x.new_empty(ids.numel(), x.shape[1]), offsets, rows


def _setup(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Any) -> None:
    ctx.max_sms = keyword_only_inputs["max_sms"]
    ctx.save_for_backward(output[2])


def _backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor, None]:
    """It is a combine, and so has a derivative of its own."""
    [rows] = ctx.saved_tensors
    ones = torch.ones_like(rows, dtype=torch.float32)
    return _operations.combine(dy, rows, ones, max_sms=ctx.max_sms), None


permute.operator.register_autograd(_backward, setup_context=_setup)


def call(given: Given, grad: bool) -> Any:
    """The public function, from its arguments by name."""
    return permute(given)
