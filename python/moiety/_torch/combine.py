"""`moiety::combine` and its backward pass, which is made of torch's own gathers and sums."""

from typing import Any

import torch
from torch import Tensor

import moiety
from moiety._torch import arguments, rules
from moiety._torch.operator import operator

_DIFFERENTIABLE = ("y", "weights")


@operator("(Tensor y, Tensor weights, Tensor rows, *, ScalarType? out_dtype, int? max_sms) -> Tensor")
def combine(
    y: Tensor, weights: Tensor, rows: Tensor, *, out_dtype: torch.dtype | None, max_sms: int | None
) -> Tensor:
    out = None if out_dtype is None else y.new_empty(len(rows), y.shape[1], dtype=out_dtype)
    return moiety.combine(y, rows, weights, out=out, max_sms=max_sms)


@combine.register_fake
def _(y: Tensor, weights: Tensor, rows: Tensor, *, out_dtype: torch.dtype | None, **options: Any) -> Tensor:
    return y.new_empty(rows.shape[0], y.shape[1], dtype=out_dtype)


@operator("(Tensor dout, Tensor y, Tensor weights, Tensor rows, *, str[] needs) -> Tensor[]")
def combine_backward(
    dout: Tensor, y: Tensor, weights: Tensor, rows: Tensor, *, needs: list[str]
) -> list[Tensor]:
    """The gradients in `needs`."""
    found = {"weights": weights.new_zeros(weights.shape)}
    if y.numel() == 0 or rows.numel() == 0:
        found["y"] = y.new_zeros(y.shape)
        return [found[name] for name in needs]
    live = (rows >= 0) & (rows < len(y))
    if "y" in needs:
        by_slot = torch.mul(weights[..., None], dout[:, None], out=y.new_empty(*rows.shape, y.shape[1]))
        # It sums repeated rows in a fixed order, and skips the padding row.
        padded = torch.ops.aten.embedding_dense_backward(
            by_slot, rows.where(live, len(y)), len(y) + 1, len(y), False
        )
        found["y"] = padded[:-1]
    if "weights" in needs:
        dout = dout.float()
        for slot, chosen in enumerate(rows.where(live, 0).unbind(1)):
            found["weights"][:, slot] = (y.index_select(0, chosen) * dout).sum(1)
        found["weights"].masked_fill_(~live, 0)
    return [found[name] for name in needs]


@combine_backward.register_fake
def _(dout: Tensor, *inputs: Tensor, needs: list[str]) -> list[Tensor]:
    operands = [inputs[_DIFFERENTIABLE.index(name)] for name in needs]
    return [operand.new_empty(operand.shape) for operand in operands]


def _setup(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Any) -> None:
    ctx.options = {}
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, dout: Tensor) -> tuple[Any, ...]:
    found = rules.gradients(ctx, combine_backward, _DIFFERENTIABLE, dout, ctx.saved_tensors)
    return *map(found.get, _DIFFERENTIABLE), None


combine.register_autograd(_backward, setup_context=_setup)


def call(given: dict[str, Any], grad: bool) -> Any:
    """The public function, from its arguments by name."""
    out = given["out"]
    out_dtype = None if out is None else out.dtype
    result = combine(
        given["y"], given["weights"], given["rows"], out_dtype=out_dtype, max_sms=given["max_sms"]
    )
    return arguments.deliver("combine", result, out)
