"""Which activation an experts module applies. Its config is not asked: gpt-oss's names a plain SiLU."""

from dataclasses import astuple
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from moiety._activation import Activation
from moiety.transformers import _probe, _tracing, _weights


class _Finding(NamedTuple):
    activation: Activation | None
    names: tuple[str, ...]
    """The attributes that the gate may depend on."""
    values: list[Any]


class _Watch(TorchFunctionMode):
    """Notices a use of the module's own tensors, which training may change."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        attributes = [value for part in module.modules() for value in vars(part).values()]
        self.own = {
            id(a) for a in (*module.parameters(), *module.buffers(), *attributes) if torch.is_tensor(a)
        }
        self.used = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used |= any(id(leaf) in self.own for leaf in tree_leaves((args, kwargs)))
        return func(*args, **(kwargs or {}))


def function_of(module: Any) -> _probe.Function:
    function: _probe.Function = module._apply_gate if module.has_gate else module.act_fn
    return function


def activation_of(module: torch.nn.Module) -> Activation | None:
    """What an experts module's gate was recognised as. With None, it runs by itself between two GEMMs."""
    return recognised(module, _weights.matrices(module, _weights.up_name(module)).shape[1])


def recognised(module: Any, width: int) -> Activation | None:
    """`width` is that of the gate's input."""
    if not torch.compiler.is_dynamo_compiling():
        return _finding(module, width).activation
    fields, settings = _tracing.constant(_as_constants, module)
    # Reading these makes the graph's guards, so that a layer with another gate does not run this one's.
    function_of(module)
    callable(getattr(module, "act_fn", None))
    for name, value in settings:
        if getattr(module, name) != value:
            return None
    if fields is None:
        return None
    kind, alpha, beta, limit, layout = fields
    return Activation(kind, alpha=alpha, beta=beta, limit=limit, layout=layout)


def _as_constants(module: Any) -> tuple[Any, ...]:
    activation = activation_of(module)
    return None if activation is None else astuple(activation), tuple(_settings(module).items())


def _settings(module: Any) -> dict[str, Any]:
    plain = (int, float, str, type(None))
    return {name: a for name, a in vars(module).items() if isinstance(a, plain) and not name.startswith("_")}


def _values(module: Any, names: tuple[str, ...]) -> list[Any]:
    return [module._modules.get("act_fn"), *map(vars(module).get, names)]


def _finding(module: Any, width: int) -> _Finding:
    finding: _Finding | None = vars(module).get("_moiety_gate")
    if finding is None or finding.values != _values(module, finding.names):
        names = ("act_fn", "_apply_gate", *_settings(module))
        finding = vars(module)["_moiety_gate"] = _Finding(
            _probed(module, width), names, _values(module, names)
        )
    return finding


def _probed(module: Any, width: int) -> Activation | None:
    """On the host, and unseen by autograd, autocast and tracers, so it may happen in any call."""
    function, watch = function_of(module), _Watch(module)

    def watched(values: torch.Tensor) -> torch.Tensor:
        with watch:
            return function(values)

    with (
        _disable_current_modes(),
        torch.no_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        try:
            activation = _probe.identify(watched, width, module.has_gate)
        except Exception:  # such as a gate that needs a GPU; any real fault shows when it is run
            return None
    return None if watch.used else activation
