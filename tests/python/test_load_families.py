"""`load_layer` on what `save_pretrained` writes, against the model's own block in float32."""

from importlib import import_module

import pytest
import torch
from support.compare import raises

import moiety

transformers = pytest.importorskip("transformers")

HIDDEN = 48
SMALL = {  # each is set where a config has it
    "vocab_size": 16,
    "vocab_size_per_layer_input": 16,
    "num_hidden_layers": 2,
    "hidden_size": HIDDEN,
    "intermediate_size": 40,
    "intermediate_size_mlp": 56,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 32,
    "shared_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 32,
    "share_expert_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SMALL |= dict.fromkeys(["n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts"], 12)
SMALL |= dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk"], 3)

INDEXER = {"q_lora_rank": 16, "index_n_heads": 2}
FAMILIES = {
    "afmoe": {"route_scale": 1.5},
    "aria_text": {},
    "axk2": {},
    "cohere2_moe": {"num_shared_experts": 2, "expert_selection_fn": "sigmoid"},
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "deepseek_v3": {"n_shared_experts": 2},
    "deepseek_v32": INDEXER,
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"], "o_groups": 2, "o_lora_rank": 8},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_moe": {"moe_layer_start_index": 1},
    "exaone_moe": {},
    "flex_olmo": {},
    "glm4_moe": {},
    "glm4_moe_lite": {},
    "glm_moe_dsa": INDEXER,
    "gpt_oss": {},
    "granitemoe": {},
    "granitemoe_swa": {},
    "granitemoehybrid": {"mamba_n_heads": 2},
    "granitemoeshared": {},
    "hunyuan_v1_moe": {"head_dim": 24},
    "hy_v3": {},
    "hy_v4": INDEXER,
    "jamba": {},
    "kimi_linear": {"num_expert_group": 4, "layer_types": ["linear_attention", "full_attention"]},
    "laguna": {"moe_routed_scaling_factor": 2.5},
    "lfm2_moe": {"num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "llama4_text": {"num_experts_per_tok": 1},
    "mellum": {},
    "mimo_v2_flash": {},
    "minimax": {},
    "minimax_m2": {},
    "minimax_m3_vl_text": {},
    "mistral4": {},
    "mixtral": {},
    "nemotron_h": {"layers_block_type": ["moe", "moe"]},
    "olmoe": {},
    "openai_privacy_filter": {},
    "qwen2_moe": {},
    "qwen3_5_moe_text": {},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": {},
    "qwen3_vl_moe_text": {},
    "solar_open": {},
    "glm5_next_text": {"mlp_layer_types": ["dense", "sparse"]},
    "glm4v_moe_text": {},
    "qwen4_exp_text": {},
    "step3p5": {
        "swiglu_limits": [0, 3],
        "swiglu_limits_shared": [0, 0],
        "mlp_layer_types": ["dense", "sparse"],
    },
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "n_shared_experts": 1},
}
TEXT_MODELS = {
    "deepseek_ocr2_text": "DeepseekOcr2TextModel",
    "step3p5": "Step3p7TextModel",
}  # not in AutoModel


def saved(folder, model_type, settings, **how):
    """The second layer of a small model. Its weights are large enough to reach every clamp."""
    kind = transformers.CONFIG_MAPPING[model_type]
    known = kind().to_dict()
    config = kind(**{key: value for key, value in SMALL.items() if key in known} | settings)
    if model_type in TEXT_MODELS:
        module = import_module(kind.__module__.replace("configuration_", "modeling_"))
        model = getattr(module, TEXT_MODELS[model_type])._from_config(config, experts_implementation="eager")
    else:
        model = transformers.AutoModel.from_config(config, experts_implementation="eager")
    layer = model.eval().requires_grad_(False).layers[1]
    for name, values in layer.state_dict().items():
        if values.is_floating_point():
            values.normal_(0, 0.1 if "bias" in name or values.shape[:-1] in [(1,), (12,)] else 1)
    model.save_pretrained(folder, **how)
    return layer


def assert_equals_the_block(layer, decoder_layer):
    x = torch.randn(1, 50, HIDDEN)
    names = ("block_sparse_moe", "mlp", "feed_forward", "mixer")
    expected = next(getattr(decoder_layer, name) for name in names if hasattr(decoder_layer, name))(x)
    expected = expected[0] if isinstance(expected, tuple) else expected
    if getattr(decoder_layer, "shared_mlp", None) is not None:  # Granite's is beside the block
        expected = expected + decoder_layer.shared_mlp(x)
    expected = expected.view(-1, HIDDEN)
    assert ((layer(x[0]) - expected).norm(dim=1) / expected.norm(dim=1)).max() < 1e-5


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_layer_equals_the_models_block(tmp_path, model_type):
    block = saved(tmp_path, model_type, FAMILIES[model_type])
    assert_equals_the_block(moiety.load_layer(tmp_path, 1), block)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "ernie4_5_moe", "granitemoeshared", "nemotron_h"])
def test_stacked_names_in_shards(tmp_path, model_type):
    block = saved(
        tmp_path, model_type, FAMILIES[model_type], save_original_format=False, max_shard_size="50KB"
    )
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_equals_the_block(moiety.load_layer(tmp_path, 1), block)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("phimoe", {"num_experts_per_tok": 2}, "SparseMixer"),
        ("gemma4_text", {"enable_moe_block": True, "top_k_experts": 3}, "normalises its router's input"),
        ("nemotron_h", FAMILIES["nemotron_h"] | {"moe_latent_size": 16}, "48 columns and the experts 16"),
        ("deepseek_v4", FAMILIES["deepseek_v4"] | {"mlp_layer_types": ["hash_moe"] * 2}, "by token id"),
    ],
)
def test_a_block_unlike_a_layer_gives_only_its_experts(tmp_path, model_type, settings, reason):
    block = saved(tmp_path, model_type, settings)
    with raises(ValueError, f"{reason}|experts_only=True"):
        moiety.load_layer(tmp_path, 1)
    layer = moiety.load_layer(tmp_path, 1, experts_only=True)
    [experts] = [module for name, module in block.named_modules() if name.split(".")[-1] == "experts"]
    x, (weights, ids) = torch.randn(9, layer.w1.shape[2]), torch.rand(9, 12).topk(layer.top_k)
    expected = experts(x, ids, weights)
    assert (layer(x, ids=ids, weights=weights) - expected).norm() < 1e-5 * expected.norm()


def test_a_vision_model_with_a_nested_config(tmp_path):
    text = {
        key: value for key, value in SMALL.items() if key in transformers.Qwen3VLMoeTextConfig().to_dict()
    }
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": HIDDEN,
    }
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3VLMoeForConditionalGeneration(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    assert_equals_the_block(moiety.load_layer(tmp_path, 1), model.model.language_model.layers[1])
