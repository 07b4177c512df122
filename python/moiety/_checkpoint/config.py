"""The routed experts of a Hugging Face config.json, as transformers builds them."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NoReturn

from moiety._activation import Activation
from moiety._checkpoint.files import Files, is_hub_id, local_path, read_json

# Each option's keys; the first that is set counts. Beside an expert's width, `intermediate_size` is that of
# the dense layers, and beside a latent width, `hidden_size` is not what the experts see.
_SIZES = {
    "experts": ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"),
    "top-k": (
        "num_experts_per_tok",
        "num_experts_per_token",
        "top_k_experts",
        "moe_topk",
        "moe_top_k",
        "moe_k",
    ),
    "hidden": ("moe_latent_size", "routed_expert_hidden_size", "hidden_size", "d_model"),
    "intermediate": (
        "moe_intermediate_size",
        "expert_ffn_hidden_size",
        "ffn_hidden_size",
        "intermediate_size",
        "d_ff",
        "encoder_ffn_dim",
    ),
}
_ACTIVATION_KEYS = (
    "mlp_hidden_act",
    "hidden_activation",
    "hidden_act",
    "activation_function",
    "dense_act_fn",
    "ffn_act_fn",
)
# Where the language model's settings may be, from the outside in.
_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config", "ffn_config")

_UNGATED = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_GATED = {"silu": "swiglu", "relu": "reglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
DTYPES = ("bfloat16", "float16", "float32")
_SHARED_KEYS = (
    "n_shared_experts",
    "num_shared_experts",
    "moe_num_shared_experts",
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
)
_LIMITS_BY_LAYER = ("swiglu_limits", "swiglu_limits_shared")  # Step's
_KINDS = {bool: "true or false", int: "an integer", float: "a number", str: "a string", list: "a list"}


@dataclass(frozen=True)
class Family:
    """What a model's code fixes and its config does not say."""

    gated: bool = True
    column_major: bool = False
    biases: bool = False
    weight_on_input: bool = False
    clamps_shared: bool = True
    activation: Activation | None = None
    defaults: dict[str, object] = field(default_factory=dict)


_GPT_OSS = Family(
    column_major=True,
    biases=True,
    activation=Activation("swiglu", alpha=1.702, beta=1, limit=7, layout="interleaved"),
)
_FAMILIES = {
    "aria_text": Family(column_major=True),
    "gpt_oss": _GPT_OSS,
    "hy_v4": Family(clamps_shared=False),
    "llama4_text": Family(column_major=True, weight_on_input=True),
    "minimax_m3_vl_text": Family(activation=Activation("swiglu", alpha=1.702, beta=1, limit=7)),
    "nemotron_h": Family(gated=False, defaults={"mlp_hidden_act": "relu2"}),
    "nllb-moe": Family(gated=False, biases=True, defaults={"num_experts_per_tok": 2}),
    "openai_privacy_filter": Family(
        column_major=True, biases=True, activation=Activation("swiglu", alpha=1.702, beta=1, limit=7)
    ),
    "switch_transformers": Family(gated=False, defaults={"num_experts_per_tok": 1}),
}


def _flatten(values: dict[str, Any]) -> dict[str, Any]:
    flat = {key: value for key, value in values.items() if value not in (None, "")}
    for section in _SECTIONS:
        if isinstance(values.get(section), dict):
            flat |= _flatten(values[section])
    return flat


class Config:
    """A key is read only when asked for, so an option can stand in for one that is missing or wrong."""

    def __init__(self, values: dict[str, Any], source: str | None, *, keywords: bool = False) -> None:
        """With `keywords`, errors advise `load_layer`'s arguments, and not the command's options."""
        flat = _flatten(values)
        self.family = _FAMILIES.get(str(flat.get("model_type")), Family())
        self._values: dict[str, Any] = self.family.defaults | flat
        self.family_name = str(flat.get("model_type", "none")).removesuffix("_text")
        self._source, self._keywords = source, keywords

    @classmethod
    def load(cls, name: str) -> "Config":
        path = local_path(name)
        if is_hub_id(name) or path.is_dir():
            path = Files(name).path("config.json")
        return cls(read_json(path), name)

    def setting(self, keys: tuple[str, ...], kind: type, default: object) -> Any:
        """The first of `keys` that is set."""
        key, value = self._first(keys, default)
        if (
            key is not None
            and kind is not object
            and type(value) not in (kind, int if kind is float else kind)
        ):
            self._refuse(key, _KINDS[kind], None)
        return value

    def has_experts(self) -> bool:
        return bool(self._first(_SIZES["experts"], 0)[1])

    def has_shared_expert(self) -> bool:
        return bool(self._first(_SHARED_KEYS, 0)[1])

    def size(self, option: str) -> int:
        if self._source is None:
            shape = ", ".join(f"--{name}" for name in _SIZES)
            raise ValueError(f"--{option} is missing: name a model with --config, or with all of {shape}")
        key, value = self._first(_SIZES[option], None)
        if key is None:
            keys = ", ".join(_SIZES[option])
            dense = ", as a dense model does" * (option == "experts")
            advice = self._advice("; if the model has experts, pass", option)
            raise ValueError(f"{self._source} sets none of {keys}{dense}{advice}")
        if isinstance(value, list) and value:
            # ERNIE lists the text experts' width, then the image experts'. Other lists go by layer.
            is_ernie = str(self._values.get("model_type")).startswith("ernie")
            value = value[0] if is_ernie or all(each == value[0] for each in value) else value
        if type(value) is not int or value < 1:
            self._refuse(key, "one positive integer", option)
        return value

    def dtype(self) -> str:
        key, value = self._first(("dtype", "torch_dtype"), "bfloat16")
        if value not in DTYPES:
            self._refuse(key, " or ".join(DTYPES), "dtype")
        return str(value)

    def activation(self, layer: int | None = None, *, shared: bool = False) -> Activation:
        """That of the routed experts, or of the shared one. With no `layer`, limits by layer are left out."""
        if self.family.activation is not None:
            return self.family.activation
        if layer is not None:
            limits = [self._limit_of_layer(key, layer) for key in _LIMITS_BY_LAYER]
            if any(limits):
                return Activation("swiglu_step", limit=limits[shared] or math.inf)
        key, name = self._first(_ACTIVATION_KEYS, "silu")
        if name in ("situ", "swigluoai"):
            return self._activation_with_settings(name)
        kind = _UNGATED.get(str(name.get("name", "silu") if isinstance(name, dict) else name))
        if self.family.gated:
            kind = _GATED.get(str(kind))
        if kind is None:
            known = (name for name, plain in _UNGATED.items() if plain in _GATED or not self.family.gated)
            self._refuse(key, f"one of {', '.join(known)}", "activation")
        limit = self._number("swiglu_limit") if kind == "swiglu" else None
        if shared and not self.family.clamps_shared:
            limit = None
        return Activation(kind, limit=limit or None)

    def _number(self, key: str, default: float | None = None) -> float | None:
        number: float | None = self.setting((key,), float, default)
        return number

    def _limit_of_layer(self, key: str, layer: int) -> float | None:
        limits: list[float | None] = self.setting((key,), list, [])
        if not all(limit is None or type(limit) in (int, float) for limit in limits):
            self._refuse(key, "a list of numbers", "activation")
        return limits[layer] if layer < len(limits) else None

    def _activation_with_settings(self, name: str) -> Activation:
        get = self._number
        if name == "situ":
            return Activation(
                name, alpha=get("activation_situ_beta"), beta=get("activation_situ_linear_beta")
            )
        return Activation("swiglu", alpha=get("swiglu_alpha", 1.702), beta=1, limit=get("swiglu_limit", 7))

    def _first(self, keys: tuple[str, ...], default: object) -> tuple[str | None, Any]:
        return next(((key, self._values[key]) for key in keys if key in self._values), (None, default))

    def _refuse(self, key: str | None, expected: str, option: str | None) -> NoReturn:
        given = json.dumps(self._values[str(key)])
        advice = self._advice("; or pass", option)
        raise ValueError(f"{self._source}: {key} must be {expected}, got {given}{advice}")

    def _advice(self, start: str, option: str | None) -> str:
        if option is None or (self._keywords and option == "experts"):
            return ""
        return f"{start} {option.replace('-', '_')}=" if self._keywords else f"{start} --{option}"
