"""FSDP2's state dicts take packed experts. Trainer gathers such a dict to save even an adapter."""

from collections.abc import Callable
from typing import Any

import torch

from moiety._quantized import QuantizedWeights
from moiety.transformers._patching import wrap


def _iterate_state_dict(original: Callable[..., Any], value: Any, /, *more: Any, **keywords: Any) -> Any:
    """torch refuses a value of a type that it does not know. Every rank holds these whole already."""
    is_checked = keywords.get("type_check", True) and keywords.get("companion_obj") is None
    if is_checked and isinstance(value, QuantizedWeights):
        return value
    return original(value, *more, **keywords)


def install() -> None:
    if torch.distributed.is_available():
        from torch.distributed import _state_dict_utils

        if hasattr(_state_dict_utils, "_iterate_state_dict"):
            wrap(_state_dict_utils, "_iterate_state_dict", _iterate_state_dict)
