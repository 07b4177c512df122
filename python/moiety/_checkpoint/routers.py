"""Each family's routing, as the settings of `MoE`."""

from typing import Any, NamedTuple

from moiety._checkpoint.config import Config


class Router(NamedTuple):
    """What a family's code fixes. None means that the config says."""

    score: str | None
    renormalize: bool | None
    grouped: bool = False


def _each(router: Router, families: str) -> dict[str, Router]:
    return dict.fromkeys(families.split(), router)


# By model_type, without any `_text`.
_ROUTERS = (
    _each(
        Router("softmax", True),
        """aria ernie4_5_moe gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared
        hunyuan_v1_moe minimax mixtral openai_privacy_filter qwen3_5_moe qwen3_vl_moe""",
    )
    | _each(
        Router("softmax", None),
        "flex_olmo mellum olmoe qwen2_moe qwen3_moe qwen3_next qwen3_omni_moe qwen4_exp",
    )
    | _each(Router("sigmoid", True), "afmoe hy_v3 laguna minimax_m2 minimax_m3_vl step3p5")
    | _each(
        Router("sigmoid", None, grouped=True),
        """axk2 deepseek_v3 deepseek_v32 dots1 exaone_moe glm4_moe glm4_moe_lite glm4v_moe glm5_next
        glm_moe_dsa hy_v4 kimi_linear mimo_v2_flash nemotron_h solar_open""",
    )
    | _each(Router("softmax", False, grouped=True), "deepseek_ocr2 deepseek_v2")
    | {
        "cohere2_moe": Router(None, None),
        "deepseek_v4": Router(None, True),
        "jamba": Router("softmax", False),
        "lfm2_moe": Router("sigmoid", None),
        "llama4": Router("sigmoid", False),
        "mistral4": Router("softmax", None, grouped=True),
    }
)
_OTHER = Router(None, None, grouped=True)
_UNLIKE = {
    "axk1": "normalises its output",
    "diffusion_gemma": "normalises its router's input",
    "ernie4_5_vl_moe": "routes text and images apart",
    "gemma4": "normalises its router's input",
    "longcat_flash": "routes to identity experts too",
    "phimoe": "routes with SparseMixer",
    "zaya": "routes with an MLP",
}

_SCORE_KEYS = ("scoring_func", "score_function", "score_func", "expert_selection_fn")
_SCORES = {"softmax": "softmax", "sigmoid": "sigmoid", "sqrtsoftplus": "sqrt_softplus"}
_RENORMALIZE_KEYS = ("norm_topk_prob", "moe_renormalize", "route_norm")
_RAW_BY_DEFAULT = ("dots1", "flex_olmo", "olmoe", "qwen2_moe", "qwen3_moe")  # as in transformers
_SCALE_KEYS = (
    "routed_scaling_factor",
    "moe_routed_scaling_factor",
    "moe_router_scaling_factor",
    "router_scaling_factor",
    "route_scale",
)


def unlike_a_layer(config: Config) -> str | None:
    """What the family's block does that `MoE` does not."""
    if config.setting(("moe_router_logit_softcapping",), float, 0):
        return "caps its logits"
    if config.setting(("moe_apply_router_weight_on_input",), bool, False):
        return "weights its experts' inputs"
    return _UNLIKE.get(config.family_name)


def averages_shared_expert(config: Config) -> bool:
    """Whether the block is the mean of its routed and shared experts, not their sum."""
    strategy = config.setting(("shared_expert_combination_strategy",), str, "sum")
    return bool(strategy == "average" and config.setting(("num_shared_experts",), int, 0))


def needs_selection_bias(config: Config) -> bool:
    family = config.family_name
    router = _ROUTERS.get(family, _OTHER)
    if router.score == "sigmoid" and family != "llama4":
        return bool(config.setting(("use_expert_bias",), bool, True))
    return family == "deepseek_v4"


def routing(config: Config, given: dict[str, Any]) -> dict[str, Any]:
    """A setting in `given` need not be in the config."""
    family = config.family_name
    router = _ROUTERS.get(family, _OTHER)
    score = given.get("score", router.score)
    if score is None:
        name = config.setting(_SCORE_KEYS, str, None)
        if name not in _SCORES:
            raise _unknown(config, "score", f"{_SCORE_KEYS[0]} is {name or 'not set'}")
        score = _SCORES[name]
    renormalize = given.get("renormalize", router.renormalize)
    if family == "cohere2_moe" and score == "softmax":
        renormalize = True
    if renormalize is None:
        default = None if router is _OTHER else family not in _RAW_BY_DEFAULT
        if (renormalize := config.setting(_RENORMALIZE_KEYS, bool, default)) is None:
            raise _unknown(config, "renormalize", f"{_RENORMALIZE_KEYS[0]} is not set")
    scale = config.setting(_SCALE_KEYS, float, 1.0) / (2 if averages_shared_expert(config) else 1)
    settings = {"score": score, "renormalize": renormalize, "scale": scale}
    if router.grouped and not (score == "softmax" and config.setting(("topk_method",), str, "") == "greedy"):
        settings["groups"] = config.setting(("n_group", "num_expert_group"), int, 1)
        settings["top_groups"] = config.setting(("topk_group",), int, settings["groups"])
    return settings


def _unknown(config: Config, setting: str, reason: str) -> ValueError:
    return ValueError(
        f"cannot tell how the model_type {config.family_name} routes, since {reason} in config.json; "
        f"pass {setting}=, or experts_only=True"
    )
