"""transformers and PEFT give an experts implementation no way to refuse, so checks wrap their methods."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """The method becomes `wrapper(original, *arguments)`. Its signature and docstring stay."""
    method = inspect.getattr_static(owner, name)
    original = method.__func__ if isinstance(method, classmethod | staticmethod) else method

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, wrapped if original is method else type(method)(wrapped))
