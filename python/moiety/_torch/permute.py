"""`moiety::permute` and its backward pass."""

from typing import Any

import torch
from torch import Tensor

import moiety
from moiety._torch.operator import operator


@operator("(Tensor x, Tensor ids, *, int num_experts, int? max_sms) -> (Tensor, Tensor, Tensor)")
def permute(x: Tensor, ids: Tensor, **options: Any) -> tuple[Tensor, ...]:
    return tuple(moiety.permute(x, ids, **options))


@permute.register_fake
def _(x: Tensor, ids: Tensor, *, num_experts: int, max_sms: int | None) -> tuple[Tensor, ...]:
    offsets, rows = (x.new_empty(shape, dtype=torch.int32) for shape in ((num_experts,), ids.shape))
    return x.new_empty(ids.numel(), x.shape[1]), offsets, rows


def _setup(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Any) -> None:
    ctx.max_sms = keyword_only_inputs["max_sms"]
    ctx.save_for_backward(output[2])


def _backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor, None]:
    [rows] = ctx.saved_tensors
    return moiety.combine(dy, rows, torch.ones_like(rows, dtype=torch.float32), max_sms=ctx.max_sms), None


permute.register_autograd(_backward, setup_context=_setup)


def call(given: dict[str, Any], grad: bool) -> Any:
    """The public function, from its arguments by name."""
    return permute(given["x"], given["ids"], num_experts=given["num_experts"], max_sms=given["max_sms"])
