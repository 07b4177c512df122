"""While PEFT adds an adapter, it sees the model as transformers alone would have built it.

So it chooses the same targets, and gives their adapters the same keys and shapes. A file serves either model.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

import torch

from moiety.transformers import _adapters, _llama4, _modules, _weights

_HIDDEN = "_moiety_hidden"


def _stand_in(module: Any, name: str) -> torch.nn.Parameter:
    """The shape, dtype and device that the projection would have unquantized, with no memory."""
    w: Any = _weights.projection(module, name).weights
    device = w.device if name in _modules.packed_names(module) else w.codes.device
    dtype = _modules.model_dtype(module)
    rows = torch.full((), torch.nan, dtype=dtype, device=device).expand(_weights.shape_of(w))
    return torch.nn.Parameter(_modules.as_rows(module, rows), requires_grad=False)


def get_param(original: Callable[..., Any], wrapper: Any, /) -> Any:
    """In place of a ParamWrapper's. An adapter takes its dtype from it, which must not be FP8."""
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    if _adapters.is_on_projection(wrapper) and _modules.is_quantized(module, name):
        return _stand_in(module, name)
    return original(wrapper)


def update_layer(original: Callable[..., Any], wrapper: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """In place of a ParamWrapper's."""
    try:
        return original(wrapper, *arguments, **keywords)
    except AttributeError as error:
        module = wrapper.get_base_layer()
        if error.name == "weight" and _adapters.is_on_projection(wrapper) and _modules.is_selected(module):
            raise NotImplementedError(
                f"this init_lora_weights needs a single matrix, and {wrapper.parameter_name} is a stack of "
                'experts; use the default or "gaussian"'
            ) from error
        raise


class _Hidden(NamedTuple):
    """A module holds it while it is shown as built. So does each copy that PEFT makes meanwhile."""

    packed: dict[str, Any]

    def __deepcopy__(self, memo: object) -> Self:
        """Replicated layers share their weights."""
        return self


def _show_as_built(module: Any) -> None:
    """PEFT nests its wrappers in the order of the parameters, and its keys follow from that."""
    packed = _modules.packed_names(module)
    if packed:
        parameters = module._parameters | {name: _stand_in(module, name) for name in packed}
        order = [name + suffix for name in _modules.projection_names(module) for suffix in ("", "_bias")]
        module._parameters = {name: parameters[name] for name in order if name in parameters} | parameters
    if isinstance(module, _llama4.Llama4TextExperts):
        vars(module)["is_transposed"] = False  # transformers' own class does not say that it is
    vars(module)[_HIDDEN] = _Hidden({name: module._modules.pop(name) for name in packed})


def _restore(module: Any) -> None:
    for name, packed in vars(module).pop(_HIDDEN).packed.items():
        del module._parameters[name]
        module._modules[name] = packed
    if isinstance(module, _llama4.Llama4TextExperts):
        vars(module)["is_transposed"] = True


def _refuse_any(experts: dict[str, Any], setting: str, targets: Iterable[str] | None, parents: bool) -> None:
    """As in PEFT, a target matches a whole name, or its end from a dot on."""
    endings = tuple(f".{target}" for target in targets or ())
    for name, module in experts.items():
        for projection in _modules.projection_names(module):
            parts = f".{name}.{projection}".replace(".base_layer", "").split(".")
            keys = [".".join(parts[:end]) for end in range(2, len(parts) + 1)]
            is_named = any(key.endswith(endings) for key in (keys if parents else keys[-1:]))
            if is_named and _modules.is_quantized(module, projection):
                raise NotImplementedError(
                    f"{setting} includes {name}.{projection}, but only LoRA can change quantized experts: "
                    "name them in a LoraConfig's target_parameters"
                )


def _plain_targets(config: Any) -> Iterable[str] | None:
    """The names of target modules, if no pattern or exception is left for PEFT to resolve."""
    targets = getattr(config, "target_modules", None)
    exceptions = (getattr(config, name, None) for name in ("exclude_modules", "layers_to_transform"))
    return None if isinstance(targets, str) or any(each is not None for each in exceptions) else targets


def inject_adapter(
    original: Callable[..., Any], tuner: Any, /, model: Any, adapter_name: str, *more: Any, **keywords: Any
) -> Any:
    """In place of a tuner's. What it refuses leaves the model as it was."""
    config, experts = tuner.peft_config[adapter_name], _modules.experts_in(model)
    try:
        _refuse_any(experts, "modules_to_save", getattr(config, "modules_to_save", None), parents=True)
        if config.peft_type != "LORA":
            _refuse_any(experts, "target_modules", _plain_targets(config), parents=False)
            parameters = getattr(config, "target_parameters", None)
            _refuse_any(experts, "target_parameters", parameters, parents=False)
    except NotImplementedError:
        if not hasattr(model, "peft_config"):  # transformers' add_adapter has marked it as adapted already
            vars(model).pop("_hf_peft_config_loaded", None)
        raise
    _modules.update_dtype(model, filter(_modules.is_selected, experts.values()))
    try:
        for module in experts.values() if config.peft_type == "LORA" else ():
            _show_as_built(module)
        return original(tuner, model, adapter_name, *more, **keywords)
    finally:
        for module in [*experts.values(), *model.modules()]:
            if _HIDDEN in vars(module):
                _restore(module)
