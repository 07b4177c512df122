"""The public functions, as torch.compile traces them."""

from typing import Any

import torch
from torch import Tensor

from moiety import _dispatch
from moiety._bound import in_order
from moiety._layer_shards import Cuts, QuantizedCut, RowsCut, followed
from moiety._quantized import QuantizedWeights
from moiety._torch import calls, cut, layer
from moiety._torch.named import has_buffers
from moiety._torch.table import Given


def _call_shard_eagerly(given: Given, cuts: Cuts) -> Any:
    return _dispatch.call("MoE", in_order(followed(given, cuts)), given["out"])


_call_outside_the_graph = torch.compiler.disable(_dispatch.call)
_call_shard_outside_the_graph = torch.compiler.disable(_call_shard_eagerly)


def records_grad(given: Given) -> bool:
    items = [item for value in given.values() for item in calls.items_of(value)]
    return torch.is_grad_enabled() and any(isinstance(item, Tensor) and item.requires_grad for item in items)


def fits_a_graph(name: str, given: Given, grad: bool) -> bool:
    in_torch = all(w._in_torch for w in given.values() if isinstance(w, QuantizedWeights))
    return in_torch and not (grad and has_buffers(given)) and calls.obstacle(name, given, grad) is None


def call(name: str, arguments: tuple[Any, ...], out: Any) -> Any:
    if name in calls.CALLS and isinstance(arguments[0], Tensor):
        given = calls.by_name(name, arguments)
        grad = records_grad(given)
        if fits_a_graph(name, given, grad):
            return calls.CALLS[name](given, grad)
    return _call_outside_the_graph(name, arguments, out)


def call_shard(given: Given, cuts: Cuts) -> Any:
    """`given` has the call's own arguments and the settings."""
    whole = given | {name: each.source for name, each in cuts.items() if isinstance(each, RowsCut)}
    grad = records_grad(whole)
    if not (isinstance(given["x"], Tensor) and fits_a_graph("MoE", whole, grad)):
        return _call_shard_outside_the_graph(given, cuts)
    parts = {
        name: cut.in_graph(each) if isinstance(each, QuantizedCut) else each.now()
        for name, each in cuts.items()
    }
    return layer.call(given | parts | {"save": False}, grad)
