"""The experts' activation, from a config."""

import math
from typing import Any

from moiety._activation import Activation
from moiety._checkpoint import keys
from moiety._checkpoint.config import Config

_UNGATED = {
    "silu": "silu",
    "relu": "relu",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_GATED = {"silu": "swiglu", "relu": "reglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}


def read_activation(config: Config, layer: int | None = None, *, shared: bool = False) -> Activation:
    """That of the routed experts, or of the shared one.

    With no `layer`, as when a shape is timed, limits by layer are left out and SwiGLU is the default.
    Its layout is gate_up: which rows are gates depends on how the checkpoint names its matrices.
    """
    family = config.family
    if layer is not None and not (family.known or _said(config)):
        raise ValueError(
            f"cannot tell the activation of the model_type {config.family_name}, since config.json has no "
            'hidden_act; pass activation=, such as "swiglu"'
        )
    key, name = _named(config)
    limits = [_limit_of_layer(config, each, layer) for each in (keys.LIMITS, keys.SHARED_LIMITS)]
    unused = [keys.ALPHA, keys.LIMIT, keys.GATE_CAP, keys.UP_CAP]

    def use(synonyms: tuple[str, ...], default: float | None = None) -> float | None:
        unused.remove(synonyms)
        number: float | None = config.setting(synonyms, float, default)
        return number

    if any(limits):
        if name != "silu" or not family.gated:
            config.refuse(key, "silu, since the experts have limits by layer", "activation")
        result = Activation("swiglu_step", limit=limits[shared] or math.inf)
    elif name == "swigluoai":
        result = Activation("swiglu", alpha=use(keys.ALPHA, 1.702), beta=1, limit=use(keys.LIMIT, 7) or None)
    elif name == "situ":
        result = Activation("situ", alpha=use(keys.GATE_CAP), beta=use(keys.UP_CAP))
    else:
        kind = _GATED.get(_UNGATED.get(name, "")) if family.gated else _UNGATED.get(name)
        if kind is None:
            known = (name for name, plain in _UNGATED.items() if plain in _GATED or not family.gated)
            config.refuse(key, f"one of {', '.join(known)}", "activation")
        limit = use(keys.LIMIT) if kind == "swiglu" else None
        result = Activation(kind, limit=limit if limit and (family.clamps_shared or not shared) else None)

    for synonyms in unused:
        for other, value in config.found(synonyms).items():
            if value and not (synonyms is keys.ALPHA and value == 1):
                config.refuse(other, f"null, since the activation {name} has no use for it", "activation")
    return result


def _said(config: Config) -> dict[str, Any]:
    return config.written(keys.ACTIVATION) or config.defaults(keys.ACTIVATION)


def _named(config: Config) -> tuple[str, str]:
    """The key, and the function that it stands for in this family."""
    key, value = next(iter(_said(config).items()), ("hidden_act", "silu"))
    name = str(value.get("name", "silu") if isinstance(value, dict) else value)
    return key, config.family.activation if name in ("silu", "swish") else name


def _limit_of_layer(config: Config, synonyms: tuple[str, ...], layer: int | None) -> float | None:
    limits: list[float | None] = [] if layer is None else config.setting(synonyms, list, [])
    if layer is None or not any(limits):
        return None
    key = next(iter(config.written(synonyms)))
    if not all(limit is None or type(limit) in (int, float) for limit in limits):
        config.refuse(key, "a list of numbers", "activation")
    if layer >= len(limits):
        config.refuse(key, f"long enough for layer {layer}", "activation")
    return limits[layer]
