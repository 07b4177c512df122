"""Experts spread over the ranks of a torch.distributed group. Importing this imports torch."""

from moiety.distributed._layer import Dispatched, combine, dispatch, fused_moe, own_experts
from moiety.distributed._plan import Plan

__all__ = ["Dispatched", "Plan", "combine", "dispatch", "fused_moe", "own_experts"]
