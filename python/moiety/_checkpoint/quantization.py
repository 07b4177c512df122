"""What a checkpoint's quantization_config says that its tensors cannot.

A config names many schemes, with patterns for the modules that take each. Exporters match those patterns to
names that are not the file's, so the patterns are not read: a matrix's own dtypes and shapes say which scheme
it has, and the labels settle what those leave open.
"""

from collections import defaultdict, deque
from pathlib import Path
from typing import Any, NoReturn, Protocol

from moiety._checkpoint.files import read_json

_METHODS = (
    "auto-round",
    "awq",
    "compressed-tensors",
    "fbgemm-fp8",
    "fp8",
    "gptq",
    "modelopt",
    "mxfp4",
    "mxfp8",
    "quark",
)
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_PB_REAL", "MXFP8", "W8A16"),
    *("NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8", "MIXED_PRECISION"),
)
_QUARK_DTYPES = ("fp8_e4m3", "fp8_e5m2", "fp4", "int8", "int4", "uint4")
_TRANSFORMS = ("transform_config", "rotation", "rotation_config", "hadamard_config", "spinquant_config")
_NOT_OF_WEIGHTS = ("input_", "output_", "kv_cache", "bias", "softmax", "meta", "algo_config")
# The files that exporters once wrote their settings to, with the method that each implies.
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "quantization_config.json": None}
_MODELOPT_FILE = "hf_quant_config.json"
SETTINGS_FILES = (_MODELOPT_FILE, *_OWN_FILES)


class Findable(Protocol):
    """A checkpoint's files."""

    def find(self, file: str) -> Path | None: ...


def refuse(what: str, expected: object) -> NoReturn:
    raise ValueError(f"unsupported quantization: {what}; Moiety reads {expected}")


def _object(name: str, value: object) -> dict[str, Any]:
    """None counts as empty."""
    if value is not None and not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, got {value!r}")
    return value or {}


def _own_file(files: Findable) -> dict[str, Any]:
    if path := files.find(_MODELOPT_FILE):
        settings = _object(f"quantization in {path.name}", read_json(path).get("quantization"))
        return {"quant_method": "modelopt"} | settings
    for name, method in _OWN_FILES.items():
        if path := files.find(name):
            return {"quant_method": method} | read_json(path)
    return {}


def _method(settings: dict[str, Any]) -> str:
    given = settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else None)
    name = str(given).lower().replace("_", "-").removeprefix("intel/")
    name = "modelopt" if name.startswith("modelopt") else name
    if name.startswith("moiety"):
        raise ValueError(
            f'the quant_method "{given}" describes a loaded model, and no files: take the config from '
            "AutoConfig, and write config.json only with the model's save_pretrained"
        )
    if name not in _METHODS:
        refuse(f"quant_method is {given}", ", ".join(_METHODS))
    return name


def _is_fp8(spec: object) -> bool:
    """Of a tensor's scheme in compressed-tensors or Quark."""
    return isinstance(spec, dict) and (
        (spec.get("type"), spec.get("num_bits")) == ("float", 8) or str(spec.get("dtype")).startswith("fp8")
    )


class Quantization:
    """Any matrix may have been left unquantized, or have another scheme than its neighbours."""

    def __init__(self, settings: object, files: Findable) -> None:
        self.settings = _object("quantization_config", settings) or _own_file(files)
        self.method = _method(self.settings) if self.settings else None
        self._labels: dict[str, list[Any]] = defaultdict(list)
        self.has_fp8_inputs_for_other_weights = False
        self._gather()
        self._check()

    def labels(self, *keys: str) -> list[Any]:
        """The different values of these keys in all the schemes for weights, the outermost first."""
        return [value for key in keys for value in self._labels.get(key, ())]

    def _gather(self) -> None:
        pending: deque[dict[str, Any]] = deque([self.settings])
        while pending:
            scheme = pending.popleft()
            inputs = scheme.get("input_activations") or scheme.get("input_tensors")
            if str(scheme.get("quant_algo")).upper().startswith("W4A8") or (
                _is_fp8(inputs) and not _is_fp8(scheme.get("weights") or scheme.get("weight"))
            ):
                self.has_fp8_inputs_for_other_weights = True
            for key, value in scheme.items():
                if key.startswith(_NOT_OF_WEIGHTS) or value is None:
                    continue
                nested = [
                    each for each in (value if isinstance(value, list) else [value]) if type(each) is dict
                ]
                pending += nested
                if not nested and value not in self._labels[key]:
                    self._labels[key].append(value)

    def _check(self) -> None:
        """What no matrix could be read with is refused before any is fetched."""
        settings = self.settings
        for group in _object("config_groups", settings.get("config_groups")).values():
            _object("weights in config_groups", group.get("weights") if isinstance(group, dict) else None)
        block = settings.get("weight_block_size")
        if block is not None and not is_block(block):
            raise ValueError(f"weight_block_size must be two positive integers, got {block!r}")

        rotates = any(word in str(settings.get("algo_config")).lower() for word in ("rotation", "quarot"))
        if key := next((key for key in _TRANSFORMS if settings.get(key)), "algo_config" * rotates):
            refuse(f"it has a {key}", "weights that are not rotated")
        if settings.get("adapter"):
            refuse("it has an adapter", "weights that need none")
        if "e5m3" in str(self.labels("scale_format", "packing_format", "format", "data_type", "dtype")):
            refuse("its scales are e5m3", "scales of e4m3, e8m0 or a wider float")

        if self.method == "gptq":
            self._require_any("bits", (4, 8))
            self._require("checkpoint_format", ("gptq", "gptq_v2"))
            self._require("format", ("gptq", "gptq_v2"))
            self._require("is_marlin_format", (False,))
        elif self.method == "awq":
            self._require("bits", (4,))
            self._require("version", ("gemm",))
            self._require("format", ("gemm",))
        elif self.method == "auto-round":
            self._require_any("bits", (4, 8))
        elif self.method == "compressed-tensors":
            self._require_any("num_bits", (4, 8))
        elif self.method == "modelopt":
            self._require("quant_algo", _MODELOPT_ALGORITHMS)
        elif self.method == "quark":
            self._require_any("dtype", _QUARK_DTYPES)

    def _require(self, key: str, known: tuple[object, ...]) -> None:
        value = self.settings.get(key)
        if value is not None and str(value).lower() not in [str(each).lower() for each in known]:
            refuse(f"{self.method} with {key} {value}", " or ".join(map(str, known)))

    def _require_any(self, key: str, known: tuple[object, ...]) -> None:
        values = self.labels(key)
        if values and not any(value in known for value in values):
            refuse(f"{self.method} with {key} {values[0]}", " or ".join(map(str, known)))


def is_block(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(type(n) is int and n > 0 for n in value)
