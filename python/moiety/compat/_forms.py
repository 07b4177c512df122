"""What the adapters share: checks, and the forms of torch's grouped products."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from moiety._arrays.library import type_name


def require_tensors(operation: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{operation}: {name} must be a torch tensor, got {type_name(value)}")


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Autocast casts the operands of Moiety's functions, but not of those that the adapters replace."""
    device = x.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def count_groups(operation: str, a: Tensor, b: Tensor, offs: Tensor | None) -> int:
    """Checks that the operands fit one of the forms."""
    if a.ndim not in (2, 3) or b.ndim not in (2, 3) or a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"{operation}: the operands have shapes {list(a.shape)} and {list(b.shape)}; "
            "expected [M,K] or [G,M,K], and [K,N] or [G,K,N]"
        )
    if a.ndim == b.ndim == 3:
        if offs is not None:
            raise ValueError(f"{operation}: offs is given; expected None, since both operands are 3-D")
        groups = a.shape[0]
    elif offs is None:
        raise ValueError(f"{operation}: offs is None; expected the groups' ends, since an operand is 2-D")
    else:
        require_tensors(operation, offs=offs)
        if offs.ndim != 1:
            raise ValueError(f"{operation}: offs has shape {list(offs.shape)}; expected [G]")
        groups = offs.shape[0]
    for name, operand in (("first", a), ("second", b)):
        if operand.ndim == 3 and operand.shape[0] != groups:
            raise ValueError(
                f"{operation}: the {name} operand has {operand.shape[0]} groups; expected {groups}"
            )
    return groups


def row_major(x: Tensor) -> Tensor:
    """Only such rows reach the tensor cores."""
    return x if x.stride(-1) == 1 else x.contiguous()


def even_offsets(a: Tensor) -> Tensor:
    """Those of a [G,M,K] whose groups are laid end to end."""
    return torch.arange(1, a.shape[0] + 1, device=a.device) * a.shape[1]
