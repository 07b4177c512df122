"""`save_pretrained` writes packed experts in a standard format, or is stopped before it touches a folder."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.trainer_callback import CallbackHandler

from moiety._checkpoint.config import Config
from moiety._checkpoint.draft import draft_in
from moiety._checkpoint.stacks import Stack
from moiety._checkpoint.writer import Writer, method_for
from moiety.transformers import _modules
from moiety.transformers._packed import packed_in
from moiety.transformers._patching import wrap


def _writer_for(model: Any) -> Writer:
    """It raises whatever the model's structure says against saving it."""
    config = Config(model.config.to_dict(), "the config")
    if not config.family.has_readable_experts:
        raise ValueError(
            f"{config.family_name} could not be loaded again with quantized experts: {config.family.refusal}"
        )
    for name, parameter in model.named_parameters():
        if parameter.itemsize == 1 or name.endswith(("qweight", "weight_packed")):
            raise ValueError(
                f"{name} is quantized by transformers, and a checkpoint has one method of quantization; "
                "load the model with moiety.transformers.from_pretrained"
            )
    modules = [module for _, module in _modules.by_position(model).values()]
    weights = [getattr(m, name) for m in modules for name in _modules.projection_names(m)]
    method = method_for(config.family_name, [getattr(w, "weights", w) for w in weights])
    sources = [source for each in get_model_conversion_mapping(model) for source in each.source_patterns]
    like_mixtral = any("experts.*.w1." in source for source in sources)
    return Writer(method, gated=modules[0].has_gate, like_mixtral=like_mixtral)


def _taken_stack(state: dict[str, Any], name: str, module: Any, projection: str) -> Stack:
    w = state.pop(f"{name}.{projection}", None)
    return Stack(
        state.pop(f"{name}.{projection}._extra_state") if w is None else _modules.as_rows(module, w),
        state.pop(f"{name}.{projection}_bias", None),
        state.pop(f"{name}.{_modules.input_scales_name(projection)}", None),
        projection != "down_proj" and _modules.is_interleaved(module),
    )


def _exported(model: Any, state: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors to write, and the quantization_config."""
    if wrapped := next((key.partition(".base_layer.")[0] for key in state if ".base_layer." in key), None):
        raise ValueError(
            f"save_pretrained: PEFT still wraps {wrapped}, so the files would not load; save the PeftModel, "
            "or the model that its merge_and_unload() or unload() returns"
        )
    writer, layers = _writer_for(model), _modules.by_position(model)
    others = dict(state)
    experts: dict[str, Tensor] = {}
    for position, (name, module) in layers.items():
        if _modules.is_packed(module):
            try:
                up, down = (_taken_stack(others, name, module, p) for p in _modules.projection_names(module))
            except KeyError as error:
                raise ValueError(f"save_pretrained: state_dict lacks the experts {error}") from None
            experts |= writer.layer(f"{name}.", position, up, down)
    return others | experts, writer.settings(layers, others)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


def _save_pretrained(original: Callable[..., Any], model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """After `add_adapter`, transformers writes only the adapter. A quantizer would drop `state_dict`."""
    if not packed_in(model) or getattr(model, "_hf_peft_config_loaded", False):
        return original(model, *arguments, **keywords)
    call = inspect.signature(original).bind(model, *arguments, **keywords)
    given = call.arguments.copy()
    state = given.get("state_dict")
    tensors, settings = _exported(model, model.state_dict() if state is None else state)

    def write(folder: Any, *, push: bool) -> None:
        call.arguments.update(save_directory=folder, state_dict=dict(tensors), push_to_hub=push)
        original(*call.args, **call.kwargs)

    with _replaced(model.config, "quantization_config", settings), _replaced(model, "hf_quantizer", None):
        with draft_in(Path(given["save_directory"]), given.get("variant")) as draft:
            write(draft, push=False)
        if given.get("push_to_hub"):  # transformers uploads only what it has just written
            write(given["save_directory"], push=True)
    return None


def _save_config(
    original: Callable[..., Any], config: Any, /, save_directory: Any, *arguments: Any, **keywords: Any
) -> Any:
    """Only a saved model's own config.json says what format its files have."""
    method = getattr(getattr(config, "quantization_config", None), "quant_method", None)
    if method in (_modules.NAME, _modules.IMPORTED) and Path(save_directory, "config.json").exists():
        raise ValueError(
            f"this config describes a loaded model, and would spoil the config.json in {save_directory}; "
            "use the model's save_pretrained, or edit the config that AutoConfig reads from there"
        )
    return original(config, save_directory, *arguments, **keywords)


def _on_train_begin(
    original: Callable[..., Any], handler: Any, /, args: Any, *more: Any, **keywords: Any
) -> Any:
    """A model that could not be saved is not trained in vain."""
    model, saves = handler.model, args.save_strategy != "no" or args.push_to_hub
    if saves and packed_in(model) and not getattr(model, "peft_config", None):
        advice = 'train a PEFT adapter, or set save_strategy="no" and write the model with torch.save'
        if not isinstance(model, PreTrainedModel):
            raise ValueError(f"Trainer could not save this module's quantized experts: {advice}")
        try:
            _writer_for(model)
        except ValueError as error:
            raise ValueError(f"Trainer could not save this model, because {error}. Or {advice}") from None
    return original(handler, args, *more, **keywords)


def install() -> None:
    wrap(PreTrainedModel, "save_pretrained", _save_pretrained)
    wrap(PreTrainedConfig, "save_pretrained", _save_config)
    wrap(CallbackHandler, "on_train_begin", _on_train_begin)
