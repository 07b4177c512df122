"""Running code on a real module while torch.compile traces a call of it."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.comptime import comptime

_handed: list[torch.nn.Module] = []  # the compiler traces one frame at a time


def constant(function: Callable[..., Any], module: torch.nn.Module, *arguments: Any) -> Any:
    """`function(module, *arguments)`, run once and outside the graph. It makes no guard.

    `assume_constant_result` takes no module, and passing an id would tie the graph to one layer.
    """
    comptime(_hand_over)
    return _run(function, *arguments)


def _hand_over(context: Any) -> None:
    _handed.append(context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker().value)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _run(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(_handed.pop(), *arguments)
