"""What the operators' autograd rules share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moiety._torch.operator import Operator, flatten, nest
from moiety._torch.tickets import is_ticket


def keep_for_backward(ctx: Any, *inputs: Tensor | list[Tensor] | None) -> None:
    """Like `save_for_backward`, but it also takes lists. No zeros are made for outputs with no gradient."""
    flat, ctx.kept_lengths = flatten(inputs)
    ctx.save_for_backward(*flat)
    # A hook may save a copy of a key, which would not keep its weights alive.
    ctx.tickets = {i: w for i, w in enumerate(inputs) if isinstance(w, list) and is_ticket(w)}
    ctx.set_materialize_grads(False)


def kept(ctx: Any) -> list[Any]:
    """Like saved tensors, tickets are let go unless the graph is retained."""
    values = [ctx.tickets.get(i, value) for i, value in enumerate(nest(ctx.saved_tensors, ctx.kept_lengths))]
    if ctx.tickets and not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.tickets = {}
    return values


def gradients(
    ctx: Any, backward: Operator, names: Sequence[str], dout: Tensor | None, saved: Sequence[Any]
) -> dict[str, Any]:
    """By name, those of the first inputs' gradients that autograd wants. `backward` takes `ctx.options`."""
    wanted = (any(flag) if isinstance(flag, list) else flag for flag in ctx.needs_input_grad)
    needs = [name for name, is_wanted in zip(names, wanted, strict=False) if is_wanted]
    if dout is None or not needs:
        return {}
    return dict(zip(needs, backward(dout, *saved, needs=needs, **ctx.options), strict=True))
