"""The public functions, as torch.compile traces them."""

from typing import Any

import torch
from torch import Tensor

from moiety import _dispatch
from moiety._torch import calls

_call_outside_the_graph = torch.compiler.disable(_dispatch.call)


def _records_grad(arguments: tuple[Any, ...]) -> bool:
    items = [item for value in arguments for item in calls.items_of(value)]
    return torch.is_grad_enabled() and any(isinstance(item, Tensor) and item.requires_grad for item in items)


def call(name: str, arguments: tuple[Any, ...], out: Any) -> Any:
    if name in calls.CALLS and isinstance(arguments[0], Tensor):
        given, grad = calls.by_name(name, arguments), _records_grad(arguments)
        if calls.obstacle(name, given, grad) is None:
            return calls.CALLS[name](given, grad)
    return _call_outside_the_graph(name, arguments, out)
