"""transformers cannot write packed experts. It is stopped before it touches a folder, or trains in vain."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedModel
from transformers.trainer_callback import CallbackHandler

from moiety.transformers._packed import NO_TENSOR, Packed
from moiety.transformers._patching import wrap


def _has_packed(model: Any) -> bool:
    return any(isinstance(module, Packed) for module in model.modules())


def _save_pretrained(original: Callable[..., Any], model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """After `add_adapter`, transformers writes only the adapter."""
    if _has_packed(model) and not getattr(model, "_hf_peft_config_loaded", False):
        raise TypeError(NO_TENSOR)
    return original(model, *arguments, **keywords)


def _on_train_begin(
    original: Callable[..., Any], handler: Any, /, args: Any, *more: Any, **keywords: Any
) -> Any:
    saves = args.save_strategy != "no" or args.push_to_hub
    if saves and _has_packed(handler.model) and not getattr(handler.model, "peft_config", None):
        raise ValueError(
            "Trainer could not save this model, because its experts are quantized by Moiety: train a PEFT "
            'adapter, or set save_strategy="no" and write the model with torch.save'
        )
    return original(handler, args, *more, **keywords)


def install() -> None:
    wrap(PreTrainedModel, "save_pretrained", _save_pretrained)
    wrap(CallbackHandler, "on_train_begin", _on_train_begin)
