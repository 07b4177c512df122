"""From a public function to the binding, or to a torch operator while torch.compile traces it."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from moiety import _native
from moiety._arrays import LIBRARIES, hooks

F = TypeVar("F", bound=Callable[..., Any])

PARAMETERS: dict[str, tuple[str, ...]] = {}
"""The names of each operation's arguments, in order."""
OPERATIONS: dict[str, _native.Operation] = {}


def define(name: str, parameters: Iterable[str]) -> None:
    """The binding's operation of that name, which reads its arguments by these names."""
    PARAMETERS[name] = tuple(parameters)
    OPERATIONS[name] = getattr(_native, name).taking(PARAMETERS[name])


def operation(function: F) -> F:
    """For a public function that gives all its arguments to `call`, in order."""
    define(function.__name__, inspect.signature(function).parameters)
    return function


def compiling() -> bool:
    """Whether torch.compile is tracing this code. It does not import torch."""
    try:
        is_traced: bool = sys.modules["torch"].compiler.is_dynamo_compiling()
    except (KeyError, AttributeError):  # absent, barred, or still being imported
        return False
    return is_traced


def call(name: str, arguments: tuple[Any, ...], out: Any = None) -> Any:
    """`out` is the caller's, and is also among the arguments."""
    if compiling():
        return hooks.traced(name, arguments, out)
    return OPERATIONS[name].call(LIBRARIES[type(arguments[0])], arguments, out)
