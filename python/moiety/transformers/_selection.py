"""`experts_implementation="moiety"` takes effect or is refused. transformers accepts it for any model."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.quantizers.base import HfQuantizer

from moiety._checkpoint.block import place_of
from moiety.transformers import _blocks, _llama4, _modules, _weights
from moiety.transformers._modules import NAME
from moiety.transformers._patching import wrap

Original = Callable[..., Any]
Request = Callable[[Any], str | None]
"""From a model's config to the implementation that is asked for there, or None for that of its parent."""

_QUANTIZED_EXPERT = re.compile(r"\.experts\..*\.(weight_scale|weight_packed|qweight)$")
_CODES_OR_SCALES = re.compile(r"(weight|proj)_(global_)?(scale|packed|blocks)|\.(qweight|scale|scale_inv)$")
"""Also once transformers has put a stack's name in place of an expert's `weight`."""
_READ_BY_MOIETY = ("auto-round", "awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "mxfp4", "quark")


def _refuse(model: Any, reason: str) -> NoReturn:
    method = getattr(model, "quantization_method", None)
    advice = "; load it with moiety.transformers.from_pretrained" * (method in _READ_BY_MOIETY)
    raise ValueError(
        f'experts_implementation="{NAME}" cannot run this {type(model).__name__}: {reason}{advice}'
    )


def _in_config(config: Any) -> str | None:
    return config._experts_implementation or ""


def _requests(
    module: torch.nn.Module,
    request: Request,
    name: str = "",
    inherited: str | None = None,
    config: Any = None,
) -> Iterator[tuple[str, Any, str | None]]:
    """Each module, down to the experts, with the implementation that is asked for it.

    Blocks that are asked to use Moiety are made ready for it, which changes nothing until they do.
    """
    own = None
    if isinstance(module, PreTrainedModel):
        config, own = module.config, request(module.config)
    implementation = inherited if own is None else own
    if implementation == NAME:
        _blocks.adopt(module)
        _llama4.adopt(module, config)
    yield name, module, implementation
    if not _modules.is_experts(module):
        for key, child in module.named_children():
            yield from _requests(child, request, f"{name}.{key}".lstrip("."), implementation, config)


def _reached(model: Any, request: Request = _in_config, *, is_whole: bool = False) -> list[Any]:
    """The experts modules that would call Moiety. Only a part of a model may have none."""
    asked = {name: module for name, module, wanted in _requests(model, request) if wanted == NAME}
    for name, module in asked.items():
        if name.rpartition(".")[2] == "experts" and not _modules.experts_in(module):
            _refuse(model, f"{name} is a {type(module).__name__}, outside transformers' experts interface")
        has_kernel = getattr(model, "use_kernels", False) and hasattr(module, "kernel_layer_name")
        if has_kernel and _modules.experts_in(module):
            _refuse(model, f"with use_kernels, a kernel of the Hub runs {name} in its place")
    reached = list(filter(_modules.is_experts, asked.values()))
    if is_whole and asked and not reached:
        _refuse(model, "it has no module of transformers' experts interface; is it a dense model?")
    return reached


def check(model: Any) -> None:
    """Raises what selecting Moiety for the whole of a model, or of a part of one, would."""
    _reached(model, lambda _: NAME)


def _post_init(original: Original, model: Any, /) -> None:
    original(model)
    if model.config._experts_implementation == NAME:
        _reached(model)


def _preprocess_model(original: Original, quantizer: Any, /, model: Any, *more: Any, **keywords: Any) -> Any:
    """The quantizer has replaced its modules, and no weight has been read."""
    result = original(quantizer, model, *more, **keywords)
    config = quantizer.quantization_config
    is_expanded = not all(map(_modules.is_fp8, _reached(model))) and config.quant_method != _modules.IMPORTED
    if is_expanded and not getattr(config, "dequantize", False):
        for path in keywords.get("checkpoint_files") or ():
            if str(path).endswith(".safetensors"):
                with safe_open(path, "pt") as file:
                    if key := next(filter(_QUANTIZED_EXPERT.search, file.keys()), None):
                        _refuse(model, f"transformers would expand its quantized experts, such as {key}")
    return result


def _refuse_unread(model: Any, unread: Iterable[str]) -> None:
    """transformers only warns. It gives such experts random values, or takes their codes for the weights."""
    held = {found[0] for name in _modules.experts_in(model) if (found := place_of(f"{name}."))}
    for key in sorted(filter(_CODES_OR_SCALES.search, unread)):
        if (found := place_of(key)) and found[0] in held:
            raise ValueError(
                f"transformers did not read {key}, so these quantized experts would be wrong; load them with "
                "moiety.transformers.from_pretrained, from a config.json that has their quantization_config"
            )


def _finalize_model_loading(original: Original, /, model: Any, *more: Any, **keywords: Any) -> Any:
    """A scale that the checkpoint lacks holds whatever its memory held."""
    report = original(model, *more, **keywords)
    _refuse_unread(model, report.unexpected_keys)
    for key in sorted(report.missing_keys):
        name, _, parameter = key.rpartition(".")
        if parameter.endswith("_activation_scale") and model.get_submodule(name) in _reached(model):
            _refuse(model, f"its activation scheme is static, but transformers found no {key} to load")
    return report


def _from_pretrained(original: Original, /, *arguments: Any, **keywords: Any) -> Any:
    result = original(*arguments, **keywords)
    for module in _reached(result[0] if isinstance(result, tuple) else result, is_whole=True):
        _weights.freeze_fp8(module)
    return result


def _set_experts_implementation(original: Original, model: Any, /, experts_implementation: Any) -> None:
    by_key = experts_implementation
    if not isinstance(by_key, dict):
        by_key = {"": by_key}
    by_config = {id(getattr(model.config, key, None) if key else model.config): by_key[key] for key in by_key}

    def request(config: Any) -> str | None:
        return by_config.get(id(config))

    # `generate` hands back what `get_experts_implementation` gave it, with the entries of dense parts.
    current = model.get_experts_implementation()
    is_new = any(wanted == NAME != current.get(key) for key, wanted in by_key.items())
    for module in _reached(model, request, is_whole=is_new):
        _weights.freeze_fp8(module)
    original(model, experts_implementation)
    # transformers skips a model whose class is not in the file of its experts, such as a user's subclass.
    for _, module, wanted in _requests(model, request):
        if wanted and _modules.is_experts(module) and (wanted == NAME or _modules.is_selected(module)):
            module.config._experts_implementation_internal = wanted


def install() -> None:
    wrap(PreTrainedModel, "post_init", _post_init)
    wrap(HfQuantizer, "preprocess_model", _preprocess_model)
    wrap(PreTrainedModel, "_finalize_model_loading", _finalize_model_loading)
    wrap(PreTrainedModel, "from_pretrained", _from_pretrained)
    wrap(PreTrainedModel, "set_experts_implementation", _set_experts_implementation)
