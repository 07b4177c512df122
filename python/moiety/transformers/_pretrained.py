"""`moiety.transformers.from_pretrained`."""

import copy
import os
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.utils.hub import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from moiety._checkpoint import keys
from moiety._checkpoint.config import QUANTIZATION_KEYS
from moiety._checkpoint.files import Files, read_json
from moiety._checkpoint.quantization import Quantization
from moiety.transformers._config import MoietyConfig, recipe_of
from moiety.transformers._importing import Import
from moiety.transformers._modules import NAME

_ADAPTER = "adapter_config.json"
_OF_THE_HUB = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_OF_THE_MODEL = ("dtype", "torch_dtype", "experts_implementation", "quantization_config")


def from_pretrained(
    name: str | os.PathLike[str], *, model_class: Any = None, static_scales: bool = True, **kwargs: Any
) -> Any:
    """A model of transformers whose experts Moiety runs. Those that the checkpoint has quantized stay so.

    The checkpoint's other quantized matrices are dequantized to the model's dtype.

    Args:
        name: A folder or a Hub id, of a model or of a PEFT adapter that names one.
        model_class: Such as AutoModelForCausalLM. By default the class that the config names.
        static_scales: Round FP8 experts' inputs by the checkpoint's static scales, if it has any.
        kwargs: Those of transformers' `from_pretrained`, such as `device_map`. A `MoietyConfig` as
            `quantization_config` quantizes the experts, also if they are in another format already.
    """
    if (implementation := kwargs.setdefault("experts_implementation", NAME)) != NAME:
        raise ValueError(f'from_pretrained: experts_implementation is {implementation!r}; expected "{NAME}"')
    request = kwargs.get("quantization_config")
    if not isinstance(request, MoietyConfig | None):
        raise TypeError(
            f"from_pretrained: quantization_config must be a MoietyConfig, got {type(request).__name__}"
        )

    hub = {key: kwargs[key] for key in _OF_THE_HUB if key in kwargs}
    name = _located(os.fspath(name))
    base = _base_of(name, hub)
    config, kwargs = _config_and_arguments(base, kwargs)
    stored = Quantization(_taken_quantization(config), _SideFiles(base, hub))
    if stored.method is not None:
        recipe = None if request is None else recipe_of(request)
        kwargs["quantization_config"] = Import(stored, recipe, static_scales)
    return (model_class or _class_of(config)).from_pretrained(name, config=config, **kwargs)


def _located(name: str) -> str:
    """transformers does not expand `~`, and takes any missing folder for a malformed Hub id."""
    return str(Files(name).folder or name)


def _base_of(name: str, hub: dict[str, Any]) -> str:
    """Where transformers will take the weights from. An adapter that lies beside no model names its own."""
    if Path(name, "config.json").exists() or not (adapter := _SideFiles(name, hub).find(_ADAPTER)):
        return name
    if not (base := read_json(adapter).get("base_model_name_or_path")):
        raise ValueError(f"{name} is an adapter that names no model; load the model, and then the adapter")
    return _located(base)


def _config_and_arguments(name: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """As in transformers, an argument that names a key of the config replaces its value."""
    config = given.pop("config", None)
    if isinstance(config, PreTrainedConfig):
        return copy.deepcopy(config), given
    own = {key: given.pop(key) for key in _OF_THE_MODEL if key in given}
    own |= {key: given[key] for key in (*_OF_THE_HUB, "trust_remote_code") if key in given}
    config, unused = AutoConfig.from_pretrained(config or name, return_unused_kwargs=True, **given)
    return config, unused | own


def _taken_quantization(config: Any) -> object:
    """Removes the settings from a config and its sections, and returns the outermost."""
    found = [vars(config).pop(key, None) for key in QUANTIZATION_KEYS]
    sections = (getattr(config, key, None) for key in keys.SECTIONS)
    found += [_taken_quantization(each) for each in sections if isinstance(each, PreTrainedConfig)]
    settings = next(filter(None, found), None)
    return settings.to_dict() if isinstance(settings, QuantizationConfigMixin) else settings


class _SideFiles:
    """Those beside config.json, found as transformers finds that."""

    def __init__(self, name: Any, hub: dict[str, Any]) -> None:
        self._name, self._hub = name, hub

    def find(self, file: str) -> Path | None:
        path = cached_file(
            self._name,
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self._hub,
        )
        return None if path is None else Path(path)


def _class_of(config: Any) -> Any:
    named = (getattr(transformers, name, None) for name in config.architectures or ())
    return next(
        (kind for kind in named if getattr(kind, "config_class", None) is type(config)), AutoModelForCausalLM
    )
