"""From a checkpoint's quantization_config and one projection's tensors to an importer."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch

from moiety._checkpoint.files import Files, read_json
from moiety._quantized import QuantizedWeights

Tensors = dict[str, torch.Tensor]
_Container = TypeVar("_Container", dict[str, Any], list[Any])

_FP8_METHODS = ("fp8", "fbgemm_fp8", "mxfp8")
_METHODS = ("awq", "compressed-tensors", *_FP8_METHODS, "gptq", "modelopt", "mxfp4")
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "MIXED_PRECISION")
_SCALES = ("weight_scale", "weight_scale_inv", "scale_inv", "scale")  # all of them multiply
_COMPRESSED = ("weight_shape", "weight_zero_point", "weight_g_idx", "weight_global_scale")


def _typed(name: str, value: object, kind: type[_Container]) -> _Container:
    """None counts as empty."""
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a JSON {'object' if kind is dict else 'list'}, got {value!r}")
    return value


def _names(target: object, projection: str) -> bool:
    """Whether a target of compressed-tensors is that projection, or a pattern for it."""
    if not str(target).startswith("re:"):
        return target == projection
    try:
        return bool(re.match(str(target).removeprefix("re:"), projection))
    except re.error as error:
        raise ValueError(f"the target {target!r} in config_groups is no pattern: {error}") from None


def _older_settings(files: Files) -> dict[str, Any]:
    """ModelOpt and AutoGPTQ once wrote them only to files of their own."""
    if path := files.find("hf_quant_config.json"):
        settings = _typed(f"quantization in {path.name}", read_json(path).get("quantization"), dict)
        return {"quant_method": "modelopt"} | settings
    if path := files.find("quantize_config.json"):
        return {"quant_method": "gptq"} | read_json(path)
    return {}


def _refuse(what: str, expected: object) -> NoReturn:
    raise ValueError(f"unsupported quantization: {what}; Moiety reads {expected}")


class Quantization:
    """The method says how to read a matrix that is quantized. Any matrix may have been left as it was."""

    def __init__(self, settings: object, files: Files) -> None:
        self._settings = _typed("quantization_config", settings, dict) or _older_settings(files)
        method = self._settings.get("quant_method", "modelopt" if "quant_algo" in self._settings else None)
        self._method = str(method).lower().replace("_tensors", "-tensors") if self._settings else None
        if self._method is not None and self._method not in _METHODS:
            _refuse(f"quant_method is {method}", ", ".join(_METHODS))
        if self._method == "gptq":
            self._check("bits", (4, 8))
            self._check("checkpoint_format", ("gptq", "gptq_v2"))
            self._check("format", ("gptq", "gptq_v2"))
            self._check("is_marlin_format", (False,))
        elif self._method == "awq":
            self._check("bits", (4,))
            self._check("version", ("gemm",))
            self._check("format", ("gemm",))
        elif self._method == "modelopt":
            self._check("quant_algo", _MODELOPT_ALGORITHMS)
        elif self._settings.get("transform_config"):
            _refuse("it has a transform_config", "weights that are not rotated")
        block = self._settings.get("weight_block_size")
        if block is not None and not (
            isinstance(block, list) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)
        ):
            raise ValueError(f"weight_block_size must be two positive integers, got {block!r}")

    def _check(self, key: str, known: tuple[object, ...]) -> None:
        value = self._settings.get(key)
        if value is not None and str(value).lower() not in [str(each).lower() for each in known]:
            _refuse(f"{self._method} with {key} {value}", " or ".join(map(str, known)))

    def matrix(self, name: str, tensors: Tensors) -> torch.Tensor | QuantizedWeights:
        """`name` is the projection's. `tensors` has neither its bias nor its input's scales."""
        weight = tensors.get("weight")
        if len(tensors) == 1 and weight is not None and weight.is_floating_point() and weight.itemsize > 1:
            return weight
        if self._method is None:
            _refuse(f"{name} has {_listed(tensors)}", "quantized weights that config.json describes")
        left = dict(tensors)
        importer = self._importer(name, left)
        if left:
            _refuse(f"{name} has {_listed(left)}", f"{self._method} weights without that")
        try:
            return importer()
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name}: {error}") from None

    def _importer(self, name: str, tensors: Tensors) -> Callable[[], QuantizedWeights]:
        """It takes what it uses out of `tensors`."""
        get = self._settings.get

        def take(*parts: str) -> torch.Tensor:
            part = next((part for part in parts if part in tensors), None)
            if part is None:
                raise ValueError(f"{name}.{parts[0]} is missing, which {self._method} weights need")
            return tensors.pop(part)

        if self._method in ("gptq", "awq"):
            packed = take("qweight"), take("qzeros"), take("scales")
            if self._method == "awq":
                return partial(QuantizedWeights.from_awq, *packed, group_size=get("group_size"))
            version = 2 if "gptq_v2" in str([get("checkpoint_format"), get("format")]).lower() else 1
            settings: dict[str, Any] = {
                "version": version,
                "bits": get("bits"),
                "group_size": get("group_size"),
            }
            return partial(QuantizedWeights.from_gptq, *packed, tensors.pop("g_idx", None), **settings)
        if self._method == "mxfp4":
            return partial(QuantizedWeights.from_mxfp4, take("blocks"), take("scales"))
        if self._method == "compressed-tensors":
            scheme = self._scheme(name)
            return partial(
                QuantizedWeights.from_compressed_tensors,
                take("weight_packed", "weight"),
                take("weight_scale"),
                *(tensors.pop(part, None) for part in _COMPRESSED),
                bits=scheme.get("num_bits"),
                group_size=scheme.get("group_size"),
                block=scheme.get("block_structure"),
            )
        weight, scale = take("weight"), take(*_SCALES)
        if self._method == "modelopt" and weight.dtype == torch.uint8:
            return partial(QuantizedWeights.from_nvfp4, weight, scale, take("weight_scale_2"))
        if not weight.is_floating_point() and scale.itemsize == 1:  # DeepSeek-V4's experts
            return partial(QuantizedWeights.from_mxfp4, weight.view(torch.uint8), scale)
        block = get("weight_block_size")
        return partial(QuantizedWeights.from_fp8, weight, _as_grid(scale, weight, block), block=block)

    def _scheme(self, name: str) -> dict[str, Any]:
        """A group that names the projection comes before one for every Linear."""

        def rank(group: dict[str, Any]) -> int:
            targets = _typed("targets in config_groups", group.get("targets"), list)
            return 2 if any(_names(target, name) for target in targets) else "Linear" in targets

        groups = _typed("config_groups", self._settings.get("config_groups"), dict).values()
        schemes = [group for group in groups if isinstance(group, dict) and group.get("weights")]
        scheme = _typed("weights in config_groups", max(schemes, key=rank, default={}).get("weights"), dict)
        if scheme.get("num_bits", 8) not in (4, 8):
            _refuse(f"compressed-tensors with num_bits {scheme['num_bits']}", "4 or 8")
        return scheme


def _as_grid(scale: torch.Tensor, weight: torch.Tensor, block: Sequence[int] | None) -> torch.Tensor:
    """save_pretrained of transformers 5.17 drops an axis that has one block."""
    if block is None or weight.ndim != 2 or scale.ndim > 1:
        return scale
    grid = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
    return scale.reshape(grid) if 1 in grid and scale.numel() == max(grid) else scale


def _listed(tensors: Tensors) -> str:
    return ", ".join(
        f"{part} of {str(t.dtype).removeprefix('torch.')}" for part, t in sorted(tensors.items())
    )
