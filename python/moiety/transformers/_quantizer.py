"""What transformers' loader asks of a quantization method, and `MoietyConfig`'s answers."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_utils
from transformers.core_model_loading import ConversionOps
from transformers.integrations.accelerate import get_device
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from moiety._checkpoint.stacks import Recipe
from moiety.transformers import _modules
from moiety.transformers._config import recipe_of
from moiety.transformers._packed import packed_in
from moiety.transformers._patching import wrap


class ExpertsQuantizer(HfQuantizer):
    """It quantizes a model's experts, and leaves the other layers as transformers makes them."""

    is_trainable = is_qat_trainable = is_compileable = True

    def __init__(self, quantization_config: Any, **keywords: Any) -> None:
        super().__init__(quantization_config, **keywords)
        if self.pre_quantized:
            raise ValueError(
                f'config.json has the quant_method "{quantization_config.quant_method}", which no file has; '
                "write the checkpoint again with the model's save_pretrained"
            )
        self.sizes: dict[str, float] = {}
        """The bytes of each weight, for the parameters that become QuantizedWeights."""

    @abstractmethod
    def plan(self, model: Any, files: list[str] | None) -> dict[str, float]:
        """Gives `sizes`. The model has no weights yet."""

    def is_serializable(self) -> bool:
        return True

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.sizes.get(param_name, param.element_size())

    def validate_environment(self, *arguments: Any, device_map: Any = None, **keywords: Any) -> None:
        """Beside a GPU, "cpu" in a device map means that accelerate moves parameters there for each call."""
        if not isinstance(device_map, dict):
            return
        offloads = {"disk"} if set(map(str, device_map.values())) <= {"cpu", "disk"} else {"cpu", "disk"}
        for name in self.sizes:
            if (device := str(get_device(device_map, name))) in offloads:
                raise ValueError(
                    f"the device_map offloads {name} to {device}, and quantized experts cannot be offloaded; "
                    'give the model more memory or a smaller format, or use device_map="cpu"'
                )

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise ValueError("transformers' parallel plans cannot shard experts that Moiety quantizes")
        model.set_experts_implementation(_modules.NAME)
        self.sizes = self.plan(model, keywords.get("checkpoint_files"))
        self.validate_environment(device_map=keywords.get("device_map"))

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> None:
        if not packed_in(model):  # only the checkpoint's other matrices were quantized
            self.remove_quantization_config(model)  # type: ignore[no-untyped-call]


@register_quantizer(_modules.NAME)
class MoietyQuantizer(ExpertsQuantizer):
    def plan(self, model: Any, files: list[str] | None) -> dict[str, float]:
        recipe = recipe_of(self.quantization_config)
        return {
            f"{name}.{projection}": bytes_per_weight(recipe, module, projection)
            for name, module in _modules.experts_in(model).items()
            for projection in _modules.projection_names(module)
        }

    def param_needs_quantization(self, model: Any, param_name: str, **keywords: Any) -> bool:
        return param_name in self.sizes

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> None:
        """On the CPU, parameters are views of the files, and would keep the unquantized experts mapped."""
        if missing := next((name for name, _ in model.named_parameters() if name in self.sizes), None):
            raise ValueError(f"the checkpoint has no weights for {missing}, so it cannot be quantized")
        for parameter in model.parameters():
            if parameter.is_cpu:
                parameter.data = parameter.data.clone()
        super()._process_model_after_weight_loading(model, **keywords)


def bytes_per_weight(recipe: Recipe, module: Any, projection: str) -> float:
    w = _modules.as_rows(module, getattr(module, projection))
    sample = recipe.sample(w.shape[2], w.dtype)
    size: float = sample.nbytes / torch.Size(sample.shape).numel()
    return size


class _Quantize(ConversionOps):
    """The last step for a stack of experts, which is on its device by then. It sets the module itself."""

    def __init__(self, quantizer: MoietyQuantizer) -> None:
        self._quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *arguments: Any, **keywords: Any) -> dict[str, Any]:
        model, recipe = keywords["model"], recipe_of(self._quantizer.quantization_config)
        for key in input_dict.keys() & self._quantizer.sizes.keys():
            values = input_dict.pop(key)
            values = values[0] if isinstance(values, list) else values
            name, _, projection = key.rpartition(".")
            module = model.get_submodule(name)
            if values.shape != (expected := getattr(module, projection).shape):
                raise ValueError(
                    f"{key} is {list(values.shape)} in the checkpoint; expected {list(expected)}"
                )
            _modules.pack(module, projection, recipe(_modules.as_rows(module, values)))
            keywords["missing_keys"].discard(key)
        return input_dict


def _get_hf_quantizer(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Once the model is built, a request can no longer be told from transformers' default."""
    quantizer, config, *_ = found = original(*arguments, **keywords)
    if isinstance(quantizer, ExpertsQuantizer):
        for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
            if (asked := getattr(part, "_experts_implementation", None)) not in (None, _modules.NAME):
                raise ValueError(
                    f"experts_implementation is {asked!r} in the arguments or the config, but only Moiety "
                    f'runs the experts that it quantizes; pass experts_implementation="{_modules.NAME}"'
                )
    return found


def install() -> None:
    wrap(modeling_utils, "get_hf_quantizer", _get_hf_quantizer)
