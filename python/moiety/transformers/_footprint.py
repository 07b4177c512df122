"""transformers' measures of a model count packed experts, which are neither parameters nor buffers."""

from collections.abc import Callable
from math import prod
from typing import Any

from transformers import PreTrainedModel

from moiety.transformers._packed import packed_in
from moiety.transformers._patching import wrap


def _get_memory_footprint(
    original: Callable[..., Any], model: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    return original(model, *arguments, **keywords) + sum(each.weights.nbytes for each in packed_in(model))


def _num_parameters(
    original: Callable[..., Any], model: Any, /, only_trainable: bool = False, *more: Any, **keywords: Any
) -> Any:
    frozen = 0 if only_trainable else sum(prod(each.weights.shape) for each in packed_in(model))
    return original(model, only_trainable, *more, **keywords) + frozen


def install() -> None:
    wrap(PreTrainedModel, "get_memory_footprint", _get_memory_footprint)
    wrap(PreTrainedModel, "num_parameters", _num_parameters)
