"""What the operators' definitions share."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef

from moiety._arrays.torch_autocast import OPERANDS, autocast

_LIBRARY = torch.library.Library("moiety", "FRAGMENT")
_AUTOCAST_KEYS = ("AutocastCPU", "AutocastCUDA")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU).add(torch._C.DispatchKey.AutocastCUDA)


def without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def operator(schema: str) -> Callable[[Callable[..., Any]], CustomOpDef]:
    """Defines the operator of the function's name. One named `*_backward` has no derivative of its own."""

    def define(function: Callable[..., Any]) -> CustomOpDef:
        name = function.__name__
        defined = torch.library.custom_op(f"moiety::{name}", function, mutates_args=(), schema=schema)

        def cast(*arguments: Any, **options: Any) -> Any:
            arguments = autocast(name, arguments)
            with without_autocast():
                return defined(*arguments, **options)

        def refuse(ctx: Any, *gradients: Any) -> NoReturn:
            raise NotImplementedError(f"moiety.{name.removesuffix('_backward')} has no double backward")

        for key in _AUTOCAST_KEYS if name in OPERANDS else ():
            _LIBRARY.impl(name, cast, key)
        if name.endswith("_backward"):
            defined.register_autograd(refuse)
        return defined

    return define


def keep_for_backward(ctx: Any, *inputs: Tensor | list[Tensor] | None) -> None:
    """Like `save_for_backward`, but it also takes lists. No zeros are made for outputs with no gradient."""
    ctx.lengths = [len(value) if isinstance(value, list) else None for value in inputs]
    ctx.save_for_backward(*(t for value in inputs for t in (value if isinstance(value, list) else [value])))
    ctx.set_materialize_grads(False)


def kept(ctx: Any) -> list[Any]:
    saved = iter(ctx.saved_tensors)
    return [next(saved) if length is None else [next(saved) for _ in range(length)] for length in ctx.lengths]


def gradients(
    ctx: Any, backward: CustomOpDef, names: Sequence[str], dout: Tensor | None, saved: Sequence[Any]
) -> dict[str, Any]:
    """By name, those of the first inputs' gradients that autograd wants. `backward` takes `ctx.options`."""
    wanted = (any(flag) if isinstance(flag, list) else flag for flag in ctx.needs_input_grad)
    needs = [name for name, is_wanted in zip(names, wanted, strict=False) if is_wanted]
    if dout is None or not needs:
        return {}
    return dict(zip(needs, backward(dout, *saved, needs=needs, **ctx.options), strict=True))
