"""What each family's code does where its config is silent."""

import json
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from moiety._checkpoint import keys

Rule = Literal["scores", "biased_logits", "sparse_mixer", "with_shared"]
"""How experts are chosen: as by `route`, or as by one of the other rules of parts.Router."""

RECORDED_DEFAULTS = Path(__file__).with_name("defaults.json")


@dataclass(frozen=True)
class Family:
    """None means that the config must say."""

    known: bool = True
    refusal: str | None = None
    """Why the whole block is not loaded."""
    has_readable_experts: bool = True

    score: str | None = None
    renormalize: bool | None = None
    selection_bias: bool = False
    rule: Rule = "scores"
    ranks_groups_by_two: bool = False
    """Even without a selection bias."""
    multiplies_logits: bool = False
    normalizes_router_input: bool = False

    activation: str = "silu"
    """What "silu" in the config stands for."""
    gated: bool = True
    interleaved: str | None = None
    """The projection whose rows are gates and ups in turn."""
    column_major: bool = False
    biases: bool = False
    weight_on_input: bool = False
    clamps_shared: bool = True
    gates_shared: bool = False

    # The names of the modules around the experts. Each is a norm if its name says so, and else a Linear.
    latent: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    """Before and after the routed experts, if the config gives a latent width."""
    input_norm: str | None = None
    expert_norm: str | None = None
    shared_norm: str | None = None
    output_norm: str | None = None
    norm_offset: float = 0.0
    """It is added to the norms' weights."""
    expert_norm_scales_first: bool = False

    renames: tuple[tuple[str, str], ...] = ()
    """From patterns for the names in its block to the usual names."""


_SOFTMAX = Family(score="softmax", renormalize=True)
_SIGMOID = Family(score="sigmoid", renormalize=True, selection_bias=True)
_GPT_OSS = replace(_SOFTMAX, activation="swigluoai", column_major=True, biases=True)
_INKLING = replace(_SIGMOID, interleaved="w13", renames=((r"\.shared_w", ".w"),))
_UNREADABLE = Family(has_readable_experts=False)

# By model_type, without any `_text`.
_GROUPS = {
    """flex_olmo granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe lara_mini mellum
    minimax mixtral olmoe qwen3_moe qwen3_omni_moe qwen3_vl_moe""": _SOFTMAX,
    "qwen2_moe qwen3_5_moe qwen3_next qwen4_exp qwen4_moe": replace(_SOFTMAX, gates_shared=True),
    "deepseek_ocr2 deepseek_v2 jamba unlimited_ocr": replace(_SOFTMAX, renormalize=False),
    "mistral4 mistral_large4": replace(_SOFTMAX, ranks_groups_by_two=True),
    """afmoe axk2 bailing_hybrid beam deepseek_v3 deepseek_v32 deepseek_v4 dots1 dots3_note exaone_moe
    glm4_moe glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa hy_v3 laguna lfm2_moe mimo_v2_flash minicpm5_moe
    minimax_m2 param2moe sarvam_mla sarvam_moe solar_open step3p5""": _SIGMOID,
    "aria": replace(_SOFTMAX, column_major=True),
    "axk1": replace(_SIGMOID, output_norm="post_mlp_layernorm"),
    "cohere2_moe": _SOFTMAX,
    "dbrx": replace(
        _SOFTMAX,
        renames=(
            (r"mlp\.w1$", "gate_proj.flat"),
            (r"mlp\.v1$", "up_proj.flat"),
            (r"mlp\.w2$", "down_proj.flat_kernel"),
        ),
    ),
    "diffusion_gemma gemma4": replace(
        _SOFTMAX, normalizes_router_input=True, input_norm="pre_feedforward_layernorm_2"
    ),
    "ergo": replace(
        _SIGMOID,
        activation="relu2",
        gated=False,
        column_major=True,
        expert_norm="experts.post_expert_norm",
        shared_norm="shared_experts.norm",
        renames=(
            (r"^gate_kernel$", "gate.kernel"),
            (r"^shared_(up|down)_proj$", r"shared_experts.\1_proj.kernel"),
            (r"^expert_output_norm\.scale$", "experts.post_expert_norm.weight"),
            (r"^shared_expert_output_norm\.scale$", "shared_experts.norm.weight"),
            (r"^(?=(up|down)_proj)", "experts."),
        ),
    ),
    "ernie4_5_moe": replace(_SOFTMAX, selection_bias=True),
    "flint": replace(_SIGMOID, selection_bias=False),
    "gpt_oss": replace(_GPT_OSS, interleaved="gate_up_proj"),
    "hy_v4 hy_v4_vl": replace(_SIGMOID, clamps_shared=False),
    "inkling": replace(_INKLING, rule="with_shared"),
    "inkling2 inkling2_loop": replace(_INKLING, activation="situ"),
    "kimi_linear": replace(
        _SIGMOID, latent=(("routed_expert_down_proj",), ("routed_expert_norm", "routed_expert_up_proj"))
    ),
    "kolibri1 kolibri1_1": replace(
        _SIGMOID, rule="biased_logits", renames=((r"^moe\.router\.(?=expert_bias)", ""),)
    ),
    "llama4": Family(score="sigmoid", renormalize=False, column_major=True, weight_on_input=True),
    "longcat_flash": Family(score="softmax", renormalize=False, selection_bias=True),
    "minimax_m3_vl": replace(_SIGMOID, activation="swigluoai"),
    "muse_spark": replace(
        _SIGMOID,
        multiplies_logits=True,
        latent=(("pre_expert_proj", "pre_expert_norm"), ("post_expert_proj",)),
        norm_offset=1.0,
        expert_norm_scales_first=True,
        expert_norm="experts.post_expert_norm",
    ),
    "nemotron_h": replace(
        _SIGMOID,
        gated=False,
        latent=(("fc1_latent_proj",), ("fc2_latent_proj",)),
        renames=((r"gate_and_up_projs$", "up_proj.kernel"), (r"down_projs$", "down_proj.kernel")),
    ),
    "openai_privacy_filter": _GPT_OSS,
    "phimoe": Family(score="softmax", renormalize=False, rule="sparse_mixer"),
    "zaya": Family(refusal="its router carries a state from layer to layer"),
    "doge": replace(_UNREADABLE, refusal="its experts are rows of an embedding"),
    "ernie4_5_vl_moe": replace(_UNREADABLE, refusal="it has separate experts for text and for images"),
    "jetmoe": replace(_UNREADABLE, refusal="both its attention and its MLP have experts"),
    "nllb-moe": replace(_UNREADABLE, refusal="its experts drop tokens", gated=False, biases=True),
    "switch_transformers": replace(_UNREADABLE, refusal="its experts drop tokens", gated=False),
}
FAMILIES = {name: family for names, family in _GROUPS.items() for name in names.split()}
OTHER = Family(known=False)

_ALIASES = {
    "inkling_mm_model": "inkling",
    "kimi_k2": "deepseek_v3",
    "kimi_k25": "deepseek_v3",
    "minimax_m3": "minimax_m3_vl",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe",
    "step3p7": "step3p5",
}
# Constants in these families' code.
_FIXED = {"nllb-moe": {"num_experts_per_tok": 2}, "switch_transformers": {"num_experts_per_tok": 1}}


def family_name(model_type: object) -> str:
    name = str(model_type).removesuffix("_text")
    return _ALIASES.get(name, name)


def transformers_defaults(name: str) -> dict[str, Any]:
    """Those of the family's config class in the installed transformers, if there is one."""
    try:
        classes = import_module("transformers").CONFIG_MAPPING
    except ImportError:
        return {}
    model_type = next((each for each in (f"{name}_text", name) if each in classes), None)
    try:
        values = keys.flatten(classes[model_type]().to_dict()) if model_type else {}
    except (TypeError, ValueError):  # the class has arguments with no default
        return {}
    return {
        key: value
        for key, value in sorted(values.items())
        if key in keys.READ and value is not None and not isinstance(value, list)
    }


@cache
def defaults(name: str) -> dict[str, Any]:
    """A known family's are recorded from transformers, so that they hold whether or not that is installed."""
    if name == "none":
        return {}
    recorded: dict[str, dict[str, Any]] = json.loads(RECORDED_DEFAULTS.read_bytes())
    return _FIXED.get(name, {}) | (recorded[name] if name in recorded else transformers_defaults(name))
