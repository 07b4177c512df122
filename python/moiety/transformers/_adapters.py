"""PEFT is stopped, before it changes the model, from putting an adapter on quantized experts.

It would find no parameter in packed experts and leave that adapter out. To FP8 codes it would add the adapter
without their scales.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from moiety.transformers import _modules
from moiety.transformers._patching import wrap


def _quantized(model: torch.nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in _modules.experts_in(model).items()
        if _modules.is_packed(module) or (_modules.is_selected(module) and _modules.is_fp8(module))
    }


def _refuse_any(model: torch.nn.Module, setting: str, targets: Iterable[str] | None, parents: bool) -> None:
    """As in PEFT, a target matches a whole name, or its end from a dot on."""
    endings = tuple(f".{target}" for target in targets or ())
    for name, module in _quantized(model).items():
        for projection in _modules.projection_names(module):
            parts = f".{name}.{projection}".split(".")
            keys = [".".join(parts[:end]) for end in range(2, len(parts) + 1)]
            if any(key.endswith(endings) for key in (keys if parents else keys[-1:])):
                raise NotImplementedError(
                    f"{setting} includes {name}.{projection}, but Moiety cannot adapt or train quantized "
                    'experts; name only other modules, such as target_modules=["q_proj", "v_proj"]'
                )


def _inject_adapter(
    original: Callable[..., Any], tuner: Any, /, model: Any, adapter_name: str, *more: Any, **keywords: Any
) -> Any:
    """While PEFT resolves "all-linear" or a pattern into names, packed experts show it their parameters'."""
    config = tuner.peft_config[adapter_name]
    packed = filter(_modules.is_packed, _modules.experts_in(model).values())
    places = [(module._parameters, name) for module in packed for name in _modules.projection_names(module)]
    for parameters, name in places:
        parameters[name] = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    try:
        _refuse_any(model, "modules_to_save", getattr(config, "modules_to_save", None), parents=True)
        return original(tuner, model, adapter_name, *more, **keywords)
    except NotImplementedError:
        if not hasattr(model, "peft_config"):  # transformers' add_adapter has marked it as adapted already
            vars(model).pop("_hf_peft_config_loaded", None)
        raise
    finally:
        for parameters, name in places:
            del parameters[name]


def _inject_parameters(
    original: Callable[..., Any], tuner: Any, /, peft_config: Any, model: Any, *more: Any, **keywords: Any
) -> Any:
    _refuse_any(model, "this adapter", peft_config.target_parameters, parents=False)
    return original(tuner, peft_config, model, *more, **keywords)


def install() -> None:
    try:
        from peft.tuners.tuners_utils import BaseTuner
    except ImportError:
        return
    wrap(BaseTuner, "inject_adapter", _inject_adapter)
    if hasattr(BaseTuner, "_inject_parameters"):  # older releases adapt no parameter
        wrap(BaseTuner, "_inject_parameters", _inject_parameters)
