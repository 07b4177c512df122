"""`moiety::distributed_moe` and its backward pass: the exchanges and the experts, chunk by chunk.

Both passes have one schedule. All chunks start out at once, and each starts back as soon as it is done:

    links    | there 0 | there 1   | there 2   | back 0    | back 1 | back 2 |
    experts            | chunk 0   | chunk 1   | chunk 2   |

Each pass is one operator, because torch.compile would move every wait next to its exchange.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moiety import _operations
from moiety._backward import MoeGradients
from moiety._torch import calls
from moiety._torch.fused_moe import fused_moe_backward, workspace_cap
from moiety._torch.named import empty_gradients, named, parameters_of
from moiety._torch.recorded import refuse_backward
from moiety._torch.table import Given
from moiety.distributed._collectives import wait
from moiety.distributed._exchanges import Gather, Scatter, read_routing, scatter_routing
from moiety.distributed._ordering import mark_as_collective
from moiety.distributed._plan import Plan, split

_OF_TOKENS = ("x", "weights")
_PLANS = ("tokens", "rows", "factor", "sent", "received", "chunks", "process_group")


class _Saved(NamedTuple):
    """What the local layer's backward pass takes of one chunk."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    preactivation: Tensor


_LOCAL_BACKWARD = [name for name in fused_moe_backward.names if name not in (*_Saved._fields, "first_expert")]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _overlap(
    plans: list[Plan], arriving: list[list[Scatter]], work: Callable[..., Sequence[Tensor]]
) -> list[Tensor]:
    """Each result of `work(chunk, *what arrived)`, gathered. It empties `arriving`, to free the buffers."""
    returning: list[list[Gather]] = []
    try:
        for chunk, plan in enumerate(plans):
            results = work(chunk, *[exchange.finish() for exchange in arriving.pop(0)])
            returning.append([Gather(result, plan) for result in results])
    except BaseException:  # torch keeps an exchange's buffers until something waits for it
        under_way: list[Scatter | Gather] = [*chain(*arriving), *chain(*returning)]
        for exchange in under_way:
            wait(exchange.pending)
        raise
    return [_joined([part.finish() for part in parts]) for parts in zip(*returning, strict=True)]


def _forward(given: Given, plans: list[Plan], fp8: bool, save: bool) -> tuple[Tensor, list[Tensor]]:
    """`given` has the arguments of `moiety.fused_moe`, with this rank's own tokens."""
    saved: list[Tensor] = []

    def experts(_: int, x: Tensor, routing: Tensor) -> list[Tensor]:
        ids, weights = read_routing(routing)
        ids -= given["first_expert"]  # here, since the hint `num_experts` may be below it
        local: Given = {"x": x, "ids": ids, "weights": weights, "first_expert": 0}
        local["return_preactivation"] = save
        y = _operations.fused_moe(**given | local)
        if save:
            y, preactivation = y
            saved.extend(_Saved(x, ids, weights, preactivation))
        return [y]

    chunks = zip(*(split(given[name], len(plans)) for name in ("x", "ids", "weights")), plans, strict=True)
    arriving = [
        [Scatter(x, plan, fp8), scatter_routing(ids, weights, plan)] for x, ids, weights, plan in chunks
    ]
    [out] = _overlap(plans, arriving, experts)
    return out, saved


def _as_arguments(plans: list[Plan]) -> Given:
    return {
        "tokens": _joined([plan.tokens for plan in plans]),
        "rows": _joined([plan.rows for plan in plans]),
        "factor": plans[0].factor,
        "sent": [count for plan in plans for count in plan.sent],
        "received": [count for plan in plans for count in plan.received],
        "chunks": len(plans),
        "process_group": plans[0].group,
    }


def _by_chunk(values: list[int], chunks: int) -> list[list[int]]:
    ranks = len(values) // chunks
    return [values[chunk * ranks : (chunk + 1) * ranks] for chunk in range(chunks)]


def _take_plans(given: Given) -> list[Plan]:
    """The inverse of `_as_arguments`. It removes them from `given`."""
    tokens, rows, factor, sent, received, chunks, group = (given.pop(name) for name in _PLANS)
    sent, received = _by_chunk(sent, chunks), _by_chunk(received, chunks)
    tokens, rows = tokens.split([sum(counts) for counts in sent]), split(rows, chunks)
    return [Plan(group, *part, factor) for part in zip(sent, received, tokens, rows, strict=True)]


@named([*parameters_of("fused_moe"), *_PLANS, "fp8_rows", "save"], "(Tensor, Tensor[])")
def distributed_moe(given: Given) -> tuple[Tensor, list[Tensor]]:
    """The result, and with `save` the fields of each chunk's `_Saved`."""
    plans, fp8, save = _take_plans(given), given.pop("fp8_rows"), given.pop("save")
    return _forward(given, plans, fp8, save)


@distributed_moe.fake
def _(given: Given) -> tuple[Tensor, list[Tensor]]:
    x, top_k = given["x"], given["ids"].shape[1]
    saved: list[Tensor] = []
    for counts in _by_chunk(given["received"], given["chunks"]) if given["save"] else ():
        rows = sum(counts)
        saved += _Saved(
            x.new_empty(rows, x.shape[1]),
            x.new_empty(rows, top_k, dtype=torch.int32),
            x.new_empty(rows, top_k, dtype=torch.float32),
            x.new_empty(rows * top_k, given["w1"].shape[1]),
        )
    return x.new_empty(x.shape), saved


@named([*_LOCAL_BACKWARD, *_PLANS, "fp8_rows", "saved_chunks"])
def distributed_moe_backward(given: Given) -> list[Tensor]:
    plans, needs, saved = _take_plans(given), given["needs"], given["saved_chunks"]
    of_tokens = [name for name in needs if name in _OF_TOKENS]
    found: dict[str, Tensor] = {}

    def experts(chunk: int, dout: Tensor) -> list[Tensor]:
        kept = dict(zip(_Saved._fields, saved[chunk * len(_Saved._fields) :], strict=False))
        computed = fused_moe_backward(given | kept | {"dout": dout, "first_expert": 0})
        gradients = dict(zip(needs, computed, strict=True))
        results = [gradients.pop(name) for name in of_tokens]
        for name, gradient in gradients.items():
            found[name] = found[name].add_(gradient) if name in found else gradient
        return results

    chunks = zip(split(given["dout"], len(plans)), plans, strict=True)
    arriving = [[Scatter(dout, plan, given["fp8_rows"])] for dout, plan in chunks]
    found |= zip(of_tokens, _overlap(plans, arriving, experts), strict=True)
    return [found[name] for name in needs]


@distributed_moe_backward.fake
def _(given: Given) -> list[Tensor]:
    weights = given["factor"].new_empty(given["rows"].shape)
    return empty_gradients(given | {"x": given["dout"], "weights": weights})


distributed_moe.differentiate(distributed_moe_backward, MoeGradients._fields, ("out", "saved_chunks"))
mark_as_collective("distributed_moe")
mark_as_collective("distributed_moe_backward")


def _never_skip(node: Any) -> None:
    """The other ranks wait for this one's backward pass, so a result that gets no gradient takes zeros."""
    node.set_materialize_grads(True)
    node._materialize_non_diff_grads = False


def call(given: Given, plans: list[Plan], fp8: bool, grad: bool) -> Tensor:
    """From the arguments of `moiety.fused_moe`, by name. With `grad`, autograd records it."""
    obstacle = calls.obstacle("fused_moe", given, grad)
    if obstacle is None and (grad or torch.compiler.is_compiling()):
        changes = {"fp8_rows": fp8, "save": grad, "max_workspace_bytes": workspace_cap(given)}
        out: Tensor = distributed_moe(given | _as_arguments(plans) | changes)[0]
        if grad and not torch.compiler.is_compiling():
            _never_skip(out.grad_fn)
        return out
    with torch.no_grad():
        out, _ = _forward(given, plans, fp8, False)
    if grad:
        refuse_backward(out, "distributed.fused_moe", tuple(given.values()), obstacle)
    return out
