"""torch's functional collectives, with the wait left to the caller. A group goes by its name."""

import torch
import torch.distributed._functional_collectives
from torch import Tensor

_OPERATORS = torch.ops._c10d_functional


def start_all_to_all(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    """Nothing may read the result before `wait` has returned it."""
    pending: Tensor = _OPERATORS.all_to_all_single(rows.contiguous(), received, sent, group)
    return pending


def wait(pending: Tensor) -> Tensor:
    """On a GPU the current stream waits, and the host does not."""
    arrived: Tensor = _OPERATORS.wait_tensor(pending)
    return arrived


def largest(own: Tensor, group: str) -> Tensor:
    return wait(_OPERATORS.all_reduce(own, "max", group))
