"""Dispatch, combine, and the layer between them."""

from collections.abc import Callable, Sized
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from moiety import _operations
from moiety._arrays.library import type_name
from moiety._arrays.torch_autocast import FLOATS, autocast
from moiety._operations import Weights
from moiety._shard import slice_experts
from moiety.distributed._autograd import Combine, Dispatch
from moiety.distributed._plan import Group, Plan, make_plan

_MAX_TOP_K = 64
_DTYPES = "(0 is bfloat16, 1 float16, 2 float32)"
_LOCAL_ONLY = ("first_expert", "expert_map", "out", "return_preactivation")

_F = TypeVar("_F", bound=Callable[..., Any])


def _outside_the_graph(function: _F) -> _F:
    """Traced by torch.compile, the exchanges give gradients of 0. They need sizes from the device anyway."""
    return cast(_F, torch.compiler.disable(function))


@dataclass(frozen=True, eq=False)
class Dispatched:
    """The R tokens that chose one of this rank's experts, by sending rank and then in their order there.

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
    _link: Tensor = field(repr=False)


def own_experts(num_experts: int, group: Group = None) -> slice:
    """The experts that this rank holds: `moiety.slice_experts` for its place in the group."""
    if not dist.is_initialized():
        raise RuntimeError("moiety.distributed needs torch.distributed.init_process_group to be called first")
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError(f"moiety.distributed: rank {dist.get_rank()} is not a member of the group")
    return slice_experts(num_experts, (rank, dist.get_world_size(group)))


def _check(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    floats = FLOATS, "bfloat16, float16 or float32"
    for name, value, (dtypes, expected) in (
        ("x", x, floats),
        ("ids", ids, ((torch.int32, torch.int64), "int32 or int64")),
        ("weights", weights, floats),
    ):
        if not isinstance(value, Tensor):
            raise TypeError(f"dispatch: {name} must be a torch tensor, got {type_name(value)}")
        if value.dtype not in dtypes:
            raise TypeError(f"dispatch: {name} is {value.dtype}; expected {expected}")
        if value.device != x.device:
            raise ValueError(f"dispatch: {name} is on {value.device}; expected x's device, {x.device}")
    if x.ndim != 2 or ids.ndim != 2 or len(ids) != len(x) or weights.shape != ids.shape:
        shapes = f"{list(x.shape)}, {list(ids.shape)} and {list(weights.shape)}"
        raise ValueError(
            f"dispatch: x, ids and weights have shapes {shapes}; expected [T,H], [T,k] and [T,k]"
        )
    if not 1 <= ids.shape[1] <= _MAX_TOP_K:
        raise ValueError(f"dispatch: ids has {ids.shape[1]} columns; expected 1 to {_MAX_TOP_K}")


def _is_trained(*values: object) -> bool:
    items = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return torch.is_grad_enabled() and any(isinstance(item, Tensor) and item.requires_grad for item in items)


@_outside_the_graph
def _dispatch(
    x: Tensor, ids: Tensor, weights: Tensor, num_experts: int, group: Group, trains_experts: bool
) -> Dispatched:
    own = own_experts(num_experts, group)
    agreed = {
        "num_experts": num_experts,
        "the width of x": x.shape[1],
        "top_k": ids.shape[1],
        f"x's dtype {_DTYPES}": FLOATS.index(x.dtype),
        "whether x requires grad": _is_trained(x),
        "whether weights require grad": _is_trained(weights),
        "whether the result requires grad": trains_experts or _is_trained(x, weights),
    }
    plan = make_plan(ids, num_experts, group, agreed)
    ids = ids.clamp(-1, num_experts).int()  # a larger one could wrap around to an expert
    x, weights, ids, link = Dispatch.apply(x, weights.float(), ids, plan)  # type: ignore[no-untyped-call]
    return Dispatched(x, ids, weights, own.start, plan, link)


def dispatch(x: Tensor, ids: Tensor, weights: Tensor, num_experts: int, *, group: Group = None) -> Dispatched:
    """Send each token once to each rank that holds one of its experts. Every rank of the group must call it.

    It waits for the device once, to learn how many tokens will arrive.

    Args:
        x: [T,H] bfloat16, float16 or float32: this rank's tokens. T may differ between ranks, and may be 0.
        ids: [T,k] int32 or int64. One outside [0, num_experts) sends nothing.
        weights: [T,k].
        num_experts: In the whole group. Each rank holds its `own_experts`.
        group: By default, all processes.
    """
    _check(x, ids, weights)
    return _dispatch(x, ids, weights, num_experts, group, False)


@_outside_the_graph
def _combine(y: Tensor, dispatched: Dispatched) -> Tensor:
    result: Tensor = Combine.apply(y, dispatched._link, dispatched.plan)  # type: ignore[no-untyped-call]
    return result


@_outside_the_graph
def combine(y: Tensor, dispatched: Dispatched) -> Tensor:
    """Return each row of y to its token's rank, and sum each token's rows there. Every rank must call it.

    Args:
        y: [R,N]: for each row of `dispatched.x`, the weighted sum of this rank's experts. N and the dtype are
            the same on all ranks.
        dispatched: What `dispatch` returned.

    Returns:
        [T,N] in y's dtype. A token that went nowhere gets 0.
    """
    if not isinstance(dispatched, Dispatched):
        raise TypeError(f"combine: dispatched must be the result of dispatch, got {type_name(dispatched)}")
    if not isinstance(y, Tensor) or y.dtype not in FLOATS:
        given = y.dtype if isinstance(y, Tensor) else type_name(y)
        raise TypeError(f"combine: y is {given}; expected a tensor of bfloat16, float16 or float32")
    if y.ndim != 2 or len(y) != len(dispatched.x) or y.device != dispatched.x.device:
        expected = f"[{len(dispatched.x)}, N] on {dispatched.x.device}"
        raise ValueError(f"combine: y has shape {list(y.shape)} on {y.device}; expected {expected}")
    agreed = {
        "the width of y": y.shape[1],
        f"y's dtype {_DTYPES}": FLOATS.index(y.dtype),
        "whether the result requires grad": _is_trained(y, dispatched._link),
    }
    dispatched.plan.require_agreement("combine", agreed)
    return _combine(y, dispatched)


def fused_moe(
    x: Tensor,
    w1: Weights,
    w2: Weights,
    ids: Tensor,
    weights: Tensor,
    num_experts: int,
    *,
    group: Group = None,
    **options: Any,
) -> Tensor:
    """`moiety.fused_moe` for this rank's tokens and the whole group's experts: dispatch, the layer, combine.

    Args:
        x, ids, weights, num_experts, group: As in `dispatch`.
        w1, w2: This rank's `own_experts`. Their gradients sum over the tokens of all ranks.
        options: Those of `moiety.fused_moe`, for this rank's experts, but not first_expert, expert_map, out
            or return_preactivation.
    """
    for name in _LOCAL_ONLY:
        if name in options:
            raise TypeError(f"distributed.fused_moe takes no {name}; call moiety.fused_moe after dispatch")
    _check(x, ids, weights)
    own = own_experts(num_experts, group)
    if isinstance(w1, Sized) and len(w1) != own.stop - own.start:
        raise ValueError(
            f"distributed.fused_moe: w1 has {len(w1)} experts; expected this rank's {own.stop - own.start} "
            f"of {num_experts}, which own_experts gives"
        )
    [x] = autocast("fused_moe", (x,))  # before it travels
    trains_experts = _is_trained(w1, w2, options.get("bias1"), options.get("bias2"))
    here = _dispatch(x, ids, weights, num_experts, group, trains_experts)
    y = _operations.fused_moe(here.x, w1, w2, here.ids, here.weights, first_expert=own.start, **options)
    return _combine(y, here)
