"""Dispatch, combine, and the layer between them."""

import operator
from collections.abc import Callable, Sized
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moiety import _operations
from moiety._arrays.library import type_name
from moiety._arrays.torch_autocast import FLOATS, autocast
from moiety._operations import Weights
from moiety._shard import slice_experts
from moiety._torch.traced import fits_a_graph, records_grad
from moiety.distributed import _pipeline
from moiety.distributed._agreement import agree_on_device, agree_on_host
from moiety.distributed._autograd import Combine, Dispatch, Recompute
from moiety.distributed._dtensor import Group, to_local
from moiety.distributed._plan import Plan, Spread
from moiety.distributed._traffic import Traffic

_MAX_TOP_K = 64
_DTYPES = "(0 is bfloat16, 1 float16, 2 float32)"
_LOCAL_ONLY = ("first_expert", "expert_map", "out", "return_preactivation", "lora1", "lora2", "adapters")
_OPTIONS = dict(_operations.fused_moe.__kwdefaults__ or {})

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])
_not_traced: Callable[[_F], _F] = torch.compiler.disable
_traced_as_a_constant: Callable[[_F], _F] = torch.compiler.assume_constant_result


@dataclass(frozen=True, eq=False)
class Dispatched:
    """The R rows that this rank received, by sending rank and then in their order there.

    Each is a token that chose one of this rank's experts, or with `max_tokens` padding, whose x and weights
    are 0 and whose ids are -1.

    Attributes:
        x: [R,H].
        ids: [R,k] int32: all of each token's global ids. Those of other ranks' experts must add nothing here.
        weights: [R,k] float32.
        first_expert: The id of this rank's first expert.
        plan: Where they came from.
    """

    x: Tensor
    ids: Tensor
    weights: Tensor
    first_expert: int
    plan: Plan
    _traffic: Traffic = field(repr=False)
    _link: Tensor = field(repr=False)


@_not_traced
def _outside_the_graph(function: Callable[..., _T], *arguments: Any) -> _T:
    """For what needs sizes from the device, or has arguments that no operator takes."""
    return function(*arguments)


@_traced_as_a_constant
def _share(num_experts: int, rank: int, ranks: int) -> tuple[int, int]:
    own = slice_experts(num_experts, (rank, ranks))
    return own.start, own.stop


def own_experts(num_experts: int, group: Group = None) -> slice:
    """The experts that this rank holds: `moiety.slice_experts` for its place in the group."""
    if not dist.is_initialized():
        raise RuntimeError("moiety.distributed needs torch.distributed.init_process_group to be called first")
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError(f"moiety.distributed: rank {dist.get_rank()} is not a member of the group")
    return slice(*_share(operator.index(num_experts), rank, dist.get_world_size(group)))


def _check(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    floats = FLOATS, "bfloat16, float16 or float32"
    for name, value, (dtypes, expected) in (
        ("x", x, floats),
        ("ids", ids, ((torch.int32, torch.int64), "int32 or int64")),
        ("weights", weights, floats),
    ):
        if not isinstance(value, Tensor):
            raise TypeError(f"dispatch: {name} must be a torch tensor, got {type_name(value)}")
        if isinstance(value, DTensor):
            raise TypeError(f"dispatch: {name} is a DTensor; expected this rank's tokens, from to_local()")
        if value.dtype not in dtypes:
            raise TypeError(f"dispatch: {name} is {value.dtype}; expected {expected}")
        if value.device != x.device:
            raise ValueError(f"dispatch: {name} is on {value.device}; expected x's device, {x.device}")
    if x.ndim != 2 or ids.ndim != 2 or ids.shape[0] != x.shape[0] or weights.shape != ids.shape:
        shapes = f"{list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}"
        raise ValueError(
            f"dispatch: x, ids and weights have shapes {shapes}; expected [T,H], [T,k] and [T,k]"
        )
    if not 1 <= ids.shape[1] <= _MAX_TOP_K:
        raise ValueError(f"dispatch: ids has {ids.shape[1]} columns; expected 1 to {_MAX_TOP_K}")


def _is_trained(*values: object) -> int:
    return int(records_grad({str(index): value for index, value in enumerate(values)}))


def _spread(num_experts: int, group: Group) -> Spread:
    name = (dist.group.WORLD if group is None else group).group_name  # type: ignore[union-attr]
    return Spread(num_experts, dist.get_world_size(group), name)


def _plans(
    x: Tensor, ids: Tensor, weights: Tensor, spread: Spread, traffic: Traffic, grad: int
) -> list[Plan]:
    settings = {
        "num_experts": spread.experts,
        "the width of x": x.shape[1],
        "top_k": ids.shape[1],
        f"x's dtype {_DTYPES}": FLOATS.index(x.dtype),
        "whether x requires grad": _is_trained(x),
        "whether weights require grad": _is_trained(weights),
        "whether the result requires grad": grad,
    }
    return traffic.plans(ids, spread, settings)


def _dispatch(
    x: Tensor, ids: Tensor, weights: Tensor, num_experts: int, group: Group, traffic: Traffic
) -> Dispatched:
    own = own_experts(num_experts, group)
    [plan] = _plans(x, ids, weights, _spread(num_experts, group), traffic, _is_trained(x, weights))
    arguments = x, weights.float(), ids.clamp(-1, num_experts), plan, traffic.fp8_rows
    x, weights, ids, link = Dispatch.apply(*arguments)  # type: ignore[no-untyped-call]
    return Dispatched(x, ids, weights, own.start, plan, traffic, link)


def dispatch(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    num_experts: int,
    *,
    group: Group = None,
    max_tokens: int | None = None,
    capacity: int | None = None,
    needed_capacity: Tensor | None = None,
    fp8_rows: bool = False,
) -> Dispatched:
    """Send each token once to each rank that holds one of its experts. Every rank of the group must call it.

    Args:
        x: [T,H] bfloat16, float16 or float32: this rank's tokens. T may differ between ranks, and may be 0.
        ids: [T,k] int32 or int64. One outside [0, num_experts) sends nothing.
        weights: [T,k].
        num_experts: In the whole group. Each rank holds its `own_experts`.
        group: By default, all processes.
        max_tokens: The largest T of any rank. With it, every shape is fixed, and nothing waits for the
            device. Without it, the call waits once, to learn how many tokens will arrive.
        capacity: The rows that each rank sends to each, with `max_tokens`. By default it is `max_tokens`,
            which always suffices. If a smaller one does not, every rank fails an assertion on its device.
        needed_capacity: One int32 or int64 on x's device, which is raised to the least `capacity` that
            suffices. It takes that assertion's place: the results and gradients are NaN on every rank.
        fp8_rows: x travels as MXFP8, and so does the result's gradient.
    """
    _check(x, ids, weights)
    traffic = Traffic(max_tokens, capacity, needed_capacity, bool(fp8_rows), 1)
    traffic.check(x)
    arguments = x, ids, weights, num_experts, group, traffic
    return _outside_the_graph(_dispatch, *arguments) if max_tokens is None else _dispatch(*arguments)


def _combine(y: Tensor, here: Dispatched) -> Tensor:
    plan, link = here.plan, Recompute.apply(y, here._link)  # type: ignore[no-untyped-call]
    settings = {
        "the width of y": y.shape[1],
        f"y's dtype {_DTYPES}": FLOATS.index(y.dtype),
        "whether the result requires grad": _is_trained(y, link),
    }
    if here._traffic.max_tokens is not None or y.is_cuda:
        complaint = "combine: the ranks differ in the width or dtype of y, or in what requires grad"
        rows = agree_on_device(plan.rows, settings, complaint, plan.group, len(plan.sent))
        plan = replace(plan, rows=rows)
    else:
        agree_on_host("combine", settings, plan.rows.new_empty(0, len(plan.sent)), plan.group)
    result: Tensor = Combine.apply(y, link, plan, here._traffic.fp8_rows)  # type: ignore[no-untyped-call]
    return result


def combine(y: Tensor, dispatched: Dispatched) -> Tensor:
    """Return each row of y to its token's rank, and sum each token's rows there. Every rank must call it.

    Args:
        y: [R,N]: for each row of `dispatched.x`, the weighted sum of this rank's experts. N and the dtype are
            the same on all ranks. Rows of padding may hold anything.
        dispatched: What `dispatch` returned.

    Returns:
        [T,N] in y's dtype. A token that went nowhere gets 0.
    """
    if not isinstance(dispatched, Dispatched):
        raise TypeError(f"combine: dispatched must be the result of dispatch, got {type_name(dispatched)}")
    if not isinstance(y, Tensor) or y.dtype not in FLOATS:
        given = y.dtype if isinstance(y, Tensor) else type_name(y)
        raise TypeError(f"combine: y is {given}; expected a tensor of bfloat16, float16 or float32")
    if isinstance(y, DTensor):
        raise TypeError("combine: y is a DTensor; expected this rank's rows, from to_local()")
    if y.ndim != 2 or y.shape[0] != dispatched.x.shape[0] or y.device != dispatched.x.device:
        expected = f"[{len(dispatched.x)}, N] on {dispatched.x.device}"
        raise ValueError(f"combine: y has shape {list(y.shape)} on {y.device}; expected {expected}")
    if dispatched._traffic.max_tokens is None:
        return _outside_the_graph(_combine, y, dispatched)
    return _combine(y, dispatched)


def _fused_moe(given: dict[str, Any], spread: Spread, traffic: Traffic, grad: bool) -> Tensor:
    plans = _plans(given["x"], given["ids"], given["weights"], spread, traffic, int(grad))
    local = {
        "ids": given["ids"].clamp(-1, spread.experts),
        "weights": given["weights"].float(),
        "num_experts": traffic.local_num_experts(spread),
    }
    return _pipeline.call(given | local, plans, traffic.fp8_rows, grad)


def fused_moe(
    x: Tensor,
    w1: Weights,
    w2: Weights,
    ids: Tensor,
    weights: Tensor,
    num_experts: int,
    *,
    group: Group = None,
    max_tokens: int | None = None,
    capacity: int | None = None,
    needed_capacity: Tensor | None = None,
    fp8_rows: bool = False,
    chunks: int = 1,
    **options: Any,
) -> Tensor:
    """`moiety.fused_moe` for this rank's tokens and the whole group's experts: dispatch, the layer, combine.

    Args:
        x, ids, weights, num_experts, group, max_tokens, capacity, needed_capacity, fp8_rows: As in
            `dispatch`.
        w1, w2: This rank's `own_experts`. Their gradients sum over the tokens of all ranks. They and the
            biases may also be DTensors of all the experts, as Shard(0), whose mesh is then the default group.
        chunks: The tokens travel in this many parts, beside the experts' work on the others, in both passes.
            Each has an equal share of `capacity`, rounded up.
        options: Those of `moiety.fused_moe`, for this rank's experts, but not first_expert, expert_map, out,
            return_preactivation or adapters.
    """
    for name in options:
        if name in _LOCAL_ONLY:
            raise TypeError(f"distributed.fused_moe takes no {name}; call moiety.fused_moe after dispatch")
        if name not in _OPTIONS:
            raise TypeError(f"distributed.fused_moe got an unexpected keyword argument {name!r}")
    _check(x, ids, weights)
    traffic = Traffic(max_tokens, capacity, needed_capacity, bool(fp8_rows), chunks)
    traffic.check(x)
    experts, group = to_local({"w1": w1, "w2": w2} | options, num_experts, group)
    own = own_experts(num_experts, group)
    if isinstance(experts["w1"], Sized) and len(experts["w1"]) != own.stop - own.start:
        raise ValueError(
            f"distributed.fused_moe: w1 has {len(experts['w1'])} experts; expected this rank's "
            f"{own.stop - own.start} of {num_experts}, which own_experts gives"
        )
    x, w1, w2 = autocast("fused_moe", (x, experts["w1"], experts["w2"]))  # before x travels
    given = _OPTIONS | experts | {"x": x, "w1": w1, "w2": w2, "ids": ids, "weights": weights}
    grad = records_grad(given)
    arguments = given | {"first_expert": own.start}, _spread(num_experts, group), traffic, grad
    if max_tokens is None or not fits_a_graph("fused_moe", given, grad):
        return _outside_the_graph(_fused_moe, *arguments)
    return _fused_moe(*arguments)
