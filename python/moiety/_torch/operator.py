"""An operator and its rules, written once and reached in two ways.

Whatever traces or intercepts a call gets `torch.ops.moiety.*`. That way takes hundreds of microseconds of
torch's Python, so a plain eager call runs the same rules as an `autograd.Function`.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import Tensor

from moiety._arrays.torch import has_dispatch_mode, refuse_tangents
from moiety._arrays.torch_autocast import OPERANDS, autocast

_LIBRARY = torch.library.Library("moiety", "FRAGMENT")
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)
_PLAIN = frozenset((Tensor, torch.nn.Parameter))

Lengths = list[int | None]


def without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or has_dispatch_mode() or torch._C._are_functorch_transforms_active()


def are_plain(values: Iterable[Tensor | None]) -> bool:
    """A subclass may intercept operators, and so does what a vectorized Jacobian passes for a gradient."""
    tensors = [value for value in values if value is not None]
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    return _PLAIN.issuperset(map(type, tensors)) and not any(map(is_batched, tensors))


def is_direct(values: Iterable[Tensor | None]) -> bool:
    """Whether a call with these may leave the operator out, since nothing waits to see it."""
    return not is_traced() and are_plain(values)


def flatten(values: Iterable[Any]) -> tuple[list[Any], Lengths]:
    """Autograd takes no lists. This puts their items in their place, and gives what `nest` needs."""
    flat: list[Any] = []
    lengths: Lengths = []
    for value in values:
        is_list = isinstance(value, list)
        flat += value if is_list else (value,)
        lengths.append(len(value) if is_list else None)
    return flat, lengths


def nest(flat: Sequence[Any], lengths: Iterable[int | None]) -> list[Any]:
    items = iter(flat)
    return [next(items) if length is None else list(islice(items, length)) for length in lengths]


class Operator:
    """`moiety::<the function's name>`. One named `*_backward` has no derivative of its own."""

    def __init__(self, schema: str, function: Callable[..., Any]) -> None:
        self._name, self._function = function.__name__, function
        written = re.findall(r"!\)\?? (\w+)", schema)
        self._defined = torch.library.custom_op(
            f"moiety::{self._name}", function, mutates_args=written, schema=schema
        )
        self._eager: Any = None
        self.register_fake = self._defined.register_fake
        for key in _AUTOCAST_KEYS if self._name in OPERANDS else ():
            _LIBRARY.impl(self._name, self._cast, key)
        if self._name.endswith("_backward") and not written:
            self._defined.register_autograd(self._refuse)

    def register_autograd(self, backward: Callable[..., Any], *, setup_context: Callable[..., None]) -> None:
        self._defined.register_autograd(backward, setup_context=setup_context)
        self._eager = _as_function(self._name, self._function, setup_context, backward)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        """The caller has applied autocast."""
        refuse_tangents(self._name, inputs)
        if not is_traced():
            flat, lengths = flatten(inputs)
            if are_plain(flat):
                if not torch.is_grad_enabled():
                    return self._function(*inputs, **options)
                if self._eager is not None:
                    return self._eager.apply(*flat, (lengths, options))
        return self._defined(*inputs, **options)

    def _cast(self, *inputs: Any, **options: Any) -> Any:
        inputs = autocast(self._name, inputs)
        with without_autocast():
            return self._defined(*inputs, **options)

    def _refuse(self, ctx: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError(f"moiety.{self._name.removesuffix('_backward')} has no double backward")


def operator(schema: str) -> Callable[[Callable[..., Any]], Operator]:
    return lambda function: Operator(schema, function)


def function_class(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Any:
    """The `autograd.Function` of the operator with that name."""
    passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Moiety" + name.title().replace("_", ""), (torch.autograd.Function,), passes)


def _as_function(
    name: str, function: Callable[..., Any], setup: Callable[..., None], derive: Callable[..., Any]
) -> Any:
    def forward(ctx: Any, *arguments: Any) -> Any:
        ctx.input_lengths, options = arguments[-1]
        inputs = nest(arguments, ctx.input_lengths)
        output = function(*inputs, **options)
        setup(ctx, inputs, options, output)
        return output

    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad
        ctx.needs_input_grad = nest(needs, ctx.input_lengths)
        try:
            return *flatten(derive(ctx, *gradients))[0], None
        finally:
            ctx.needs_input_grad = needs

    return function_class(name, forward, backward)
