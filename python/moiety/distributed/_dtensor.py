"""Experts that are DTensors, as FSDP2 leaves them during a module's forward pass."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard

from moiety._torch.table import BUFFERS

Group = dist.ProcessGroup | None


class _Buffered(torch.autograd.Function):
    """`to_local` for weights whose gradient goes to a buffer. torch's own would give them one of zeros."""

    @staticmethod
    def forward(ctx: Any, w: DTensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return w.to_local().detach()

    @staticmethod
    def backward(ctx: Any, _: None) -> None:
        return None


def to_local(experts: dict[str, Any], num_experts: int, group: Group) -> tuple[dict[str, Any], Group]:
    """This rank's part of each value, and the group, which by default is that of their mesh."""
    local = {}
    for name, value in experts.items():
        if isinstance(value, DTensor):
            group = _group_of(name, value, num_experts, group)
            is_buffered = name in BUFFERS and experts.get(BUFFERS[name]) is not None
            value = _Buffered.apply(value) if is_buffered else value.to_local()  # type: ignore[no-untyped-call]
        local[name] = value
    return local, group


def _group_of(name: str, value: DTensor, num_experts: int, group: Group) -> dist.ProcessGroup:
    mesh = value.device_mesh
    if value.placements != (Shard(0),):
        raise ValueError(
            f"distributed.fused_moe: {name} is a DTensor placed as {value.placements}; expected Shard(0) on "
            "a mesh of one dimension. Under FSDP2, call it in the forward pass of the module that holds it"
        )
    if value.shape[0] != num_experts or num_experts % mesh.size() != 0:
        raise ValueError(
            f"distributed.fused_moe: {name} is a DTensor of {value.shape[0]} experts on {mesh.size()} ranks; "
            f"expected all {num_experts}, and the same number on each rank"
        )
    own = mesh.get_group()
    if group is None:
        return own
    members, expected = dist.get_process_group_ranks(own), dist.get_process_group_ranks(group)
    if members != expected:
        raise ValueError(f"distributed.fused_moe: {name} lies on the ranks {members}; expected {expected}")
    return group
