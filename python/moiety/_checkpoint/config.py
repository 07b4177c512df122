"""A Hugging Face config.json, with its family's defaults."""

import json
from collections.abc import Collection
from typing import Any, NoReturn

from moiety._checkpoint import families, keys
from moiety._checkpoint.files import Files, is_hub_id, local_path, read_json

DTYPES = ("bfloat16", "float16", "float32")
DTYPE_KEYS = ("dtype", "torch_dtype")
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
WEIGHTS_KEY = "transformers_weights"

# Each option's keys; the first that is set counts. Beside an expert's width, `intermediate_size` is that of
# the dense layers, and beside a latent width, `hidden_size` is not what the experts see.
_SIZES = {
    "experts": keys.EXPERTS,
    "top-k": keys.TOP_K,
    "hidden": (*keys.LATENT, "hidden_size", "d_model"),
    "intermediate": (
        "moe_intermediate_size",
        "expert_ffn_hidden_size",
        "ffn_hidden_size",
        "intermediate_size",
        "d_ff",
        "encoder_ffn_dim",
    ),
}
_KINDS = {bool: "true or false", int: "an integer", float: "a number", str: "a string", list: "a list"}


class Config:
    """A key is read only when asked for, so an option can stand in for one that is missing or wrong.

    As in transformers, a key that is left out takes the family's default, and one that is null does not.
    """

    def __init__(
        self,
        values: dict[str, Any],
        source: str | None,
        *,
        keywords: bool = False,
        ignored: Collection[str] = (),
    ) -> None:
        """With `keywords`, errors advise `load_layer`'s arguments, and not the command's options."""
        self._values = {key: value for key, value in keys.flatten(values).items() if key not in ignored}
        self.family_name = families.family_name(self._values.get("model_type") or "none")
        self.family = families.FAMILIES.get(self.family_name, families.OTHER)
        self._source, self._keywords = source, keywords

    @classmethod
    def load(cls, name: str) -> "Config":
        path = local_path(name)
        if is_hub_id(name) or path.is_dir():
            path = Files(name).path("config.json")
        return cls(read_json(path), name)

    def written(self, synonyms: tuple[str, ...]) -> dict[str, Any]:
        """Those that the file itself sets."""
        return {key: self._values[key] for key in synonyms if self._values.get(key) is not None}

    def defaults(self, synonyms: tuple[str, ...]) -> dict[str, Any]:
        defaults = families.defaults(self.family_name)
        return {key: defaults[key] for key in synonyms if key in defaults}

    def found(self, synonyms: tuple[str, ...]) -> dict[str, Any]:
        mentioned = any(key in self._values for key in synonyms)
        return self.written(synonyms) if mentioned else self.defaults(synonyms)

    def setting(self, synonyms: tuple[str, ...], kind: type, default: object = None) -> Any:
        found = self.found(synonyms)
        for key, value in found.items():
            if type(value) not in (kind, int if kind is float else kind):
                self.refuse(key, _KINDS[kind])
        self._require_agreement(found, None)
        return next(iter(found.values()), default)

    def has_experts(self) -> bool:
        return bool(next(iter(self.found(keys.EXPERTS).values()), 0))

    def has_shared_expert(self) -> bool:
        """Whether the file itself says so."""
        sizes = self.written(keys.SHARED_COUNT + keys.SHARED_WIDTH).values()
        return bool(sizes) and all(all(size) if isinstance(size, list) else size for size in sizes)

    def size(self, option: str, layer: int | None = None) -> int:
        if self._source is None:
            shape = ", ".join(f"--{name}" for name in _SIZES)
            raise ValueError(f"--{option} is missing: name a model with --config, or with all of {shape}")
        found = self.written(_SIZES[option]) if option == "hidden" else self.found(_SIZES[option])
        if not found:
            dense = ", as a dense model does" * (option == "experts")
            advice = self._advice("; if the model has experts, pass", option)
            raise ValueError(f"{self._source} sets none of {', '.join(_SIZES[option])}{dense}{advice}")
        if option == "top-k":  # the tensors check the other sizes
            self._require_agreement(found, option)
        key, value = next(iter(found.items()))
        if isinstance(value, list) and value:
            # ERNIE lists the text experts' width, then the image experts'. Other lists go by layer.
            if self.family_name.startswith("ernie") or all(each == value[0] for each in value):
                value = value[0]
            elif layer is not None and layer < len(value):
                value = value[layer]
        if type(value) is not int or value < 1:
            self.refuse(key, "one positive integer", option)
        return value

    def hidden(self) -> object:
        """The width of the experts' input, if the file gives it."""
        return next(iter(self.written(_SIZES["hidden"]).values()), None)

    def dtype(self) -> str:
        key, value = next(iter(self.written(DTYPE_KEYS).items()), ("", "bfloat16"))
        if value not in DTYPES:
            self.refuse(key, " or ".join(DTYPES), "dtype")
        return str(value)

    def quantization(self) -> object:
        return next(iter(self.written(QUANTIZATION_KEYS).values()), None)

    def weights_file(self) -> str | None:
        """A safetensors file or an index, which is read in place of the usual ones."""
        file: str | None = self.setting((WEIGHTS_KEY,), str)
        return file

    def require_understood(self, experts_only: bool) -> None:
        if unknown := list(keys.not_understood(self._values, experts_only, self.family.known)):
            raise ValueError(
                f"{self._source} sets {' and '.join(map(self.quote, unknown))}, which Moiety does not know "
                f"and which may change the block; if it does not, pass ignore_keys={unknown}"
            )

    def quote(self, key: str) -> str:
        return f"{key} to {self._text(key)}"

    def refuse(self, key: str, expected: str, option: str | None = None) -> NoReturn:
        advice = self._advice("; or pass", option)
        raise ValueError(f"{self._source}: {key} must be {expected}, got {self._text(key)}{advice}")

    def _text(self, key: str) -> str:
        return json.dumps((self.written((key,)) or self.defaults((key,))).get(key))

    def _require_agreement(self, found: dict[str, Any], option: str | None) -> None:
        first = next(iter(found), "")
        if other := next((key for key in found if found[key] != found[first]), None):
            raise ValueError(
                f"{self._source} sets {self.quote(first)} and {self.quote(other)}, but they are one setting"
                + self._advice("; pass", option)
            )

    def _advice(self, start: str, option: str | None) -> str:
        if option is None or (self._keywords and option == "experts"):
            return ""
        return f"{start} {option.replace('-', '_')}=" if self._keywords else f"{start} --{option}"
