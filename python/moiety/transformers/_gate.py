"""Which activation an experts module applies. Its config is not asked: gpt-oss's names a plain SiLU."""

import operator
from contextlib import closing
from dataclasses import astuple
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from moiety._activation import Activation
from moiety.transformers import _probe, _tracing, _weights
from moiety.transformers._replica import Reads, Replica

_FINDING = "_moiety_activation"


class _Finding(NamedTuple):
    """Modules that version 1 pickled name this class, with three fields, under a key that is not read."""

    activation: Activation | None
    width: int
    reads: Reads

    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or unpickled module finds its own."""
        return type(None), ()


def _name(module: Any) -> str:
    return "_apply_gate" if module.has_gate else "act_fn"


def function_of(module: Any) -> _probe.Function:
    function: _probe.Function = getattr(module, _name(module))
    return function


def activation_of(module: torch.nn.Module) -> Activation | None:
    """What an experts module's gate was recognised as. With None, it runs by itself between two GEMMs."""
    return _finding(module, _weights.gate_width(module)).activation


def recognised(module: Any, x: Tensor, width: int) -> Activation | None:
    """`width` is that of the gate's input."""
    if not torch.compiler.is_dynamo_compiling():
        return _finding(module, width).activation
    fields, numbers = _tracing.constant(_as_constants, module, operator.index(width))
    if fields is None:
        return None
    # What follows computes nothing. It makes the guards that keep another gate from running this graph.
    for path, number in numbers:
        found = module
        for name in path:
            found = getattr(found, name)
        if found != number:
            return None
    function_of(module)(x.new_empty(1, width))
    kind, alpha, beta, limit, layout = fields
    return Activation(kind, alpha=alpha, beta=beta, limit=limit, layout=layout)


def _as_constants(module: Any, width: int) -> tuple[Any, ...]:
    """A float may be an input of the graph, so a gate is fused only if each of its own can be guarded."""
    activation, _, reads = _finding(module, width)
    if activation is None or any(path is None for path, _ in reads.numbers):
        return None, ()
    return astuple(activation), tuple(reads.numbers)


def _finding(module: Any, width: int) -> _Finding:
    finding: _Finding | None = vars(module).get(_FINDING)
    if finding is None or finding.width != width or not finding.reads.hold_for(module):
        finding = vars(module)[_FINDING] = _probed(module, width)
    return finding


def _probed(module: Any, width: int) -> _Finding:
    """On the host, and unseen by autocast and tracers, so it may happen in any call."""
    with (
        _disable_current_modes(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        closing(Replica(module, _name(module))) as replica,
    ):
        try:
            activation = _probe.identify(replica, width, module.has_gate)
        except Exception:  # a real fault shows when the gate itself is run
            activation = None
        return _Finding(activation, width, replica.reads)
