"""`load_layer` on what `save_pretrained` writes, against the model's own block in float32.

The families are those of the installed transformers. One that Moiety does not know must be right or refused.
"""

import json
import pickle
import re

import pytest
import torch
from support.compare import raises

import moiety
from moiety._checkpoint import families

pytest.importorskip("transformers")

from support.blocks import EXPERTS, HIDDEN, SIZES, Saved, model_types, section

MODEL_TYPES = model_types()
GEMMA = {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 3, "moe_intermediate_size": 8}
NEEDED = {  # where the defaults make no model
    "deepseek_ocr2": {"num_experts_per_tok": 3, "num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
    "deepseek_v2": {"num_experts_per_tok": 3},
    "diffusion_gemma": {key: value for key, value in GEMMA.items() if key != "enable_moe_block"},
    "dots1": {"num_experts_per_tok": 3, "n_shared_experts": 1},
    "dbrx": {"attn_config": {"rope_theta": 1e4}},
    "gemma4": GEMMA,
    "hunyuan_v1_moe": {"head_dim": 24},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv"] * 3},
    "qwen4_exp": {"num_hidden_layers": 1, "layer_types": ["linear_attention"]},
}
# Every setting at a value that is no family's default.
CHANGES = dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "moe_top_k", "top_k_experts"], 5)
CHANGES |= dict.fromkeys(
    ["routed_scaling_factor", "moe_routed_scaling_factor", "moe_router_scaling_factor", "route_scale"], 1.75
)
CHANGES |= dict.fromkeys(["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"], 3)
CHANGES |= {
    "router_scaling_factor": 1.75,
    "n_group": 4,
    "num_expert_group": 4,
    "topk_group": 2,
    "topk_method": "group_limited_greedy",
    "expert_selection_fn": "sigmoid",
    "scoring_func": "sqrtsoftplus",
    "moe_router_logit_softcapping": 0.75,
    "router_jitter_noise": 0.2,
    "output_multiplier": 0.6,
    "moe_latent_size": 16,
    "moe_normalize_expert_weights": None,
    "mlp_bias": True,
    "use_bias": True,
    "use_expert_bias": False,
    "mlp_gate_softcap": 3.0,
    "mlp_up_softcap": 5.0,
    "rms_norm_eps": 0.25,
    "post_norm_eps": 4.0,
    "mlp_hidden_act": "gelu",
}
REFUSED = [name for name in MODEL_TYPES if families.FAMILIES.get(name, families.OTHER).refusal]


def known(model_type):
    return families.family_name(model_type) in families.FAMILIES


def assert_close(got, expected):
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-5


def assert_equals_the_block(folder, saved, **settings):
    layer, x = moiety.load_layer(folder, saved.number, **settings), torch.randn(20, HIDDEN)
    assert_close(layer(x), saved(x))
    return layer


def assert_equals_the_experts(folder, saved):
    layer = moiety.load_layer(folder, saved.number, experts_only=True)
    x, (weights, ids) = torch.randn(9, layer.w1.shape[2]), torch.rand(9, EXPERTS).topk(layer.top_k)
    arguments = saved.experts.forward.__code__.co_argcount
    if arguments == 3 and hasattr(saved.experts, "fc1"):  # Aria's once took the logits
        expected = saved.experts(x, torch.zeros(9, EXPERTS).scatter(1, ids, weights))
        weights = weights.softmax(1)
    elif arguments == 2:  # Llama 4's take every token for each expert
        dense = torch.zeros(9, EXPERTS).scatter(1, ids, weights)
        expected = saved.experts((dense.T[..., None] * x).flatten(0, 1)).view(EXPERTS, 9, -1).sum(0)
    else:
        expected = saved.experts(x, ids, weights).view(x.shape)
    assert_close(layer(x, ids=ids, weights=weights), expected)


def right_or_refused(check, *arguments):
    try:
        check(*arguments)
    except ValueError as error:
        assert str(error).startswith(f"{arguments[0]}: ")


def rewrite(folder, values, left_out):
    values = json.loads(json.dumps(values))
    for key in left_out:
        del section(values)[key]
    (folder / "config.json").write_text(json.dumps(values))


@pytest.mark.parametrize("model_type", [name for name in MODEL_TYPES if name not in REFUSED])
def test_a_family_with_its_defaults_written_or_left_out(tmp_path, monkeypatch, model_type):
    saved = Saved(tmp_path, model_type, NEEDED.get(model_type))
    if known(model_type):
        assert_equals_the_experts(tmp_path, saved)
        assert_equals_the_block(tmp_path, saved)

        values, defaults = json.loads((tmp_path / "config.json").read_text()), section(saved.defaults)
        optional = [key for key, value in section(values).items() if defaults.get(key, ...) == value]
        optional = [key for key in optional if key not in SIZES and key != "model_type"]
        singly = [[key] for key in optional if re.search("exp|moe|rout|top|group|scor|glu|act|eps|mul", key)]
        for left_out in [*singly, optional]:
            rewrite(tmp_path, values, left_out)
            assert_equals_the_block(tmp_path, saved)
        rewrite(tmp_path, values, [])
    else:
        right_or_refused(assert_equals_the_experts, tmp_path, saved)

    monkeypatch.setattr(families, "FAMILIES", {})  # as if it were new
    right_or_refused(assert_equals_the_block, tmp_path, saved)


@pytest.mark.parametrize("model_type", [name for name in MODEL_TYPES if name not in REFUSED and known(name)])
def test_a_family_with_other_settings_and_the_names_in_memory(tmp_path, model_type):
    changes = CHANGES | ({"num_experts_per_tok": 2} if model_type == "phimoe" else {})
    saved = Saved(tmp_path, model_type, NEEDED.get(model_type), changes, save_original_format=False)
    assert_equals_the_experts(tmp_path, saved)
    assert_equals_the_block(tmp_path, saved)


@pytest.mark.parametrize("model_type", REFUSED)
def test_a_block_that_cannot_be_computed_is_refused(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "num_experts": 4}))
    with raises(ValueError, f"a block of {model_type} is not read, since"):
        moiety.load_layer(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "number", "reason"), [("zaya", None, "carries a state"), ("deepseek_v4", 0, "by token id")]
)
def test_a_router_that_needs_more_than_x_leaves_the_experts(tmp_path, model_type, number, reason):
    saved = Saved(tmp_path, model_type, changes={"vocab_size": 16}, number=number)
    with raises(ValueError, f"{reason}|experts_only=True"):
        moiety.load_layer(tmp_path, number)
    assert_equals_the_experts(tmp_path, saved)


def test_the_recorded_defaults_are_those_of_transformers():
    """tools/record_defaults.py records them. An older release may lack a key that was a constant."""
    recorded = json.loads(families.RECORDED_DEFAULTS.read_text())
    assert recorded.keys() == families.FAMILIES.keys()
    for name, defaults in recorded.items():
        assert families.transformers_defaults(name).items() <= defaults.items(), name


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("step3p7", {"swiglu_limits": [0, 3], "swiglu_limits_shared": [0, 0]}),
        ("step3p7", {"swiglu_limits": [0, 0], "swiglu_limits_shared": [0, 2]}),
        ("bailing_hybrid", {"expert_swiglu_limit_list": [0, 4], "share_expert_swiglu_limit_list": [0, 5]}),
        ("deepseek_v3", {"norm_topk_prob": None, "hidden_act": "gelu_pytorch_tanh"}),
        ("deepseek_v3", {"n_shared_experts": 0}),
        ("deepseek_v4", {"swiglu_limit": 2.0}),
        ("hy_v4", {"swiglu_limit": 2.0}),
        ("hunyuan_v1_moe", {"moe_topk": [1, 3]}),
        ("kolibri1", {"norm_topk_prob": True}),
        ("longcat_flash", {"zero_expert_num": 0}),
        ("minimax_m3_vl", {"swiglu_alpha": 1.25, "swiglu_limit": 3.0}),
        ("qwen3_moe", {"norm_topk_prob": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_settings_of_one_family(tmp_path, model_type, settings):
    if model_type not in MODEL_TYPES:
        pytest.skip(f"this transformers has no {model_type}")
    if any(isinstance(value, list) for value in settings.values()):
        settings = settings | {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}
    assert_equals_the_block(tmp_path, Saved(tmp_path, model_type, NEEDED.get(model_type, {}) | settings))


COMPOSED = {  # and the shards that sum to it
    "axk1": (),
    "ergo": ("expert_parallel",),
    "gemma4": ("expert_parallel", "tensor_parallel"),
    "inkling_mm_model": ("expert_parallel", "tensor_parallel"),
    "kolibri1": ("expert_parallel", "tensor_parallel"),
    "longcat_flash": ("expert_parallel", "tensor_parallel"),
    "muse_spark": ("expert_parallel",),
    "nemotron_h": ("expert_parallel", "tensor_parallel"),
}


@pytest.mark.parametrize("model_type", [name for name in COMPOSED if name in MODEL_TYPES])
def test_a_composed_block_is_used_like_a_layer(tmp_path, model_type):
    changes = CHANGES | dict.fromkeys(["moe_intermediate_size", "expert_ffn_hidden_size"], 16)
    saved, x = Saved(tmp_path, model_type, NEEDED.get(model_type), changes), torch.randn(20, HIDDEN)
    layer, expected = moiety.load_layer(tmp_path), saved(x)
    assert isinstance(layer, moiety.ComposedMoE)
    assert_close(pickle.loads(pickle.dumps(layer))(x), expected)

    workspace, out = torch.empty(layer.prepare(20), dtype=torch.uint8), x.clone()
    assert layer(out, out=out, workspace=workspace) is out
    assert_close(out, expected)
    logits = layer.router.logits(x)
    assert_close(layer(x, logits), expected)
    ids, weights = layer.router(logits)
    assert_close(layer(x, ids=ids, weights=weights), expected)
    assert layer(x[:0]).shape == (0, HIDDEN)

    inputs = [x.clone().requires_grad_() for _ in range(2)]
    for block, each in zip((layer, saved), inputs, strict=True):
        (block(each) * x).sum().backward()
    assert (inputs[0].grad - inputs[1].grad).norm() < 1e-4 * inputs[1].grad.norm()

    for kind in ("expert_parallel", "tensor_parallel"):
        if kind not in COMPOSED[model_type]:
            with raises(ValueError, f"{kind} shards would not sum"):
                layer.shard(**{kind: (0, 2)})
            continue
        parts = [layer.shard(**{kind: (rank, 2)}, place=torch.clone) for rank in range(2)]
        assert_close(sum(part(x) for part in parts), expected)
    if COMPOSED[model_type]:
        assert_close(sum(moiety.load_layer(tmp_path, expert_parallel=(r, 3))(x) for r in range(3)), expected)
