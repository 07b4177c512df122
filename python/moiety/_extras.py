"""Packages that only some features need."""

from importlib import import_module
from types import ModuleType


def require(module: str, purpose: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}: pip install 'moiety[{extra}]' ({error})") from error
