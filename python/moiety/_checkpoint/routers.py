"""A block's routing, from a config."""

from typing import Any

from moiety._checkpoint import keys
from moiety._checkpoint.config import Config

_SCORES = {
    "softmax": "softmax",
    "sigmoid": "sigmoid",
    "sqrtsoftplus": "sqrt_softplus",
    "sqrt_softplus": "sqrt_softplus",
}
_METHODS = ("greedy", "group_limited_greedy", "noaux_tc")
_HARMLESS_FLOOR = 1e-9  # the chosen scores of a softmax sum to far more


def routing(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """The settings of `route` but top_k and the bias. One in `given` need not be in the config."""
    score = given.get("score") or _score(config)
    renormalize = given["renormalize"] if "renormalize" in given else _renormalizes(config, score)
    scale = config.setting(keys.SCALE, float, 1.0) / (2 if averages_shared_expert(config) else 1)
    groups = 1
    if _method(config) != "greedy" and config.setting(keys.USES_GROUPS, bool, True):
        groups = config.setting(keys.GROUPS, int) or 1
    top_groups = (config.setting(keys.TOP_GROUPS, int) or groups) if groups > 1 else 1
    return {
        "score": score,
        "renormalize": renormalize,
        "scale": scale,
        "groups": groups,
        "top_groups": top_groups,
    }


def averages_shared_expert(config: Config) -> bool:
    """Whether the block is the mean of its routed and shared experts, not their sum."""
    strategy = config.setting(keys.SHARED_COMBINATION, str, "sum")
    if strategy not in ("sum", "average"):
        config.refuse(keys.SHARED_COMBINATION[0], "sum or average")
    return strategy == "average" and any(config.found(keys.SHARED_COUNT).values())


def has_selection_bias(config: Config) -> bool | None:
    """None if neither the config nor the family says."""
    said: bool | None = config.setting(keys.USES_SELECTION_BIAS, bool)
    if said is not None:
        return said
    if _method(config) == "noaux_tc":
        return True
    return config.family.selection_bias if config.family.known else None


def ranks_groups_by_their_best(config: Config) -> bool:
    return _method(config) == "group_limited_greedy"


def _method(config: Config) -> str | None:
    method: str | None = config.setting(keys.METHOD, str)
    if method not in (None, *_METHODS):
        config.refuse(keys.METHOD[0], " or ".join(_METHODS))
    return method


def _score(config: Config) -> str:
    name = config.setting(keys.SCORE, str, config.family.score)
    if name not in _SCORES:
        key = next(iter(config.found(keys.SCORE)), keys.SCORE[0])
        raise _unknown(config, "score", f"{key} is {name or 'not set'}")
    return _SCORES[name]


def _renormalizes(config: Config, score: str) -> bool:
    if config.setting(keys.RENORMALIZE_FLOOR, float, 0) > _HARMLESS_FLOOR:
        config.refuse(keys.RENORMALIZE_FLOOR[0], f"at most {_HARMLESS_FLOOR}", "renormalize")
    if config.family_name == "cohere2_moe" and score == "softmax":  # its key is for the sigmoid alone
        return True
    said: bool | None = config.setting(keys.RENORMALIZE, bool)
    if said is not None:
        return said
    order = config.setting(keys.RENORMALIZE_ORDER, float)
    if order not in (None, 1):
        config.refuse(keys.RENORMALIZE_ORDER[0], "1 or null", "renormalize")
    if order or config.defaults(keys.RENORMALIZE + keys.RENORMALIZE_ORDER):  # null, which counts as false
        return bool(order)
    if config.family.renormalize is None:
        raise _unknown(config, "renormalize", f"{keys.RENORMALIZE[0]} is not set")
    return config.family.renormalize


def _unknown(config: Config, setting: str, reason: str) -> ValueError:
    return ValueError(
        f"cannot tell how the model_type {config.family_name} routes, since {reason} in config.json; "
        f"pass {setting}=, or experts_only=True"
    )
