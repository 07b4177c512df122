"""From a public function to the binding, or to a torch operator while torch.compile traces it."""

import sys
from typing import Any

from moiety import _native
from moiety._arrays import LIBRARIES


def compiling() -> bool:
    """Whether torch.compile is tracing this code. It does not import torch."""
    try:
        is_traced: bool = sys.modules["torch"].compiler.is_dynamo_compiling()
    except (KeyError, AttributeError):  # absent, barred, or still being imported
        return False
    return is_traced


def call(name: str, arguments: tuple[Any, ...], out: Any = None) -> Any:
    """`arguments` are all those of the public function of that name, in its order."""
    if compiling():
        from moiety._torch import traced

        return traced.call(name, arguments, out)
    return getattr(_native, name).call(LIBRARIES[type(arguments[0])], arguments, out)
