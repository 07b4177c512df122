"""The public functions, as torch.compile traces them."""

from typing import Any

import torch
from torch import Tensor

from moiety import _dispatch
from moiety._layer import _ARRAYS, MoE
from moiety._torch import calls

_call_outside_the_graph = torch.compiler.disable(_dispatch.call)
_call_layer_outside_the_graph = torch.compiler.disable(MoE._call)


def _records_grad(arguments: list[Any]) -> bool:
    items = [item for value in arguments for item in calls.items_of(value)]
    return torch.is_grad_enabled() and any(isinstance(item, Tensor) and item.requires_grad for item in items)


def call(name: str, arguments: tuple[Any, ...], out: Any) -> Any:
    given, grad = calls.by_name(name, arguments), _records_grad(list(arguments))
    if isinstance(arguments[0], Tensor) and calls.obstacle(name, given, grad) is None:
        return calls.CALLS[name](given, grad)
    return _call_outside_the_graph(name, arguments, out)


def call_layer(layer: MoE, arguments: tuple[Any, ...], out: Any) -> Any:
    given = calls.by_name("MoE", (*arguments, layer))
    grad = _records_grad([*arguments, *[getattr(layer, name) for name in _ARRAYS]])
    if isinstance(arguments[0], Tensor) and calls.obstacle("MoE", given, grad) is None:
        return calls.CALLS["MoE"](given, grad)
    return _call_layer_outside_the_graph(layer, arguments, out)
