"""Reading a model from its config.json, checked against the layers that transformers builds from the same."""

import importlib
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from support import oracle

from moiety import Activation
from moiety._cli.model import read_model

QWEN = {
    "model_type": "qwen3_moe",
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "hidden_act": "silu",
    "torch_dtype": "float16",
}


def shape(model):
    return model.experts, model.top_k, model.hidden, model.intermediate


def read(folder, values, **options):
    (folder / "config.json").write_text(json.dumps(values))
    return read_model(config=str(folder), **options)


def written_by_transformers(folder, model_type, **settings):
    config = pytest.importorskip("transformers").AutoConfig.for_model(model_type, **settings)
    config.save_pretrained(folder)
    return config, read_model(config=str(folder))


WIDTHS = {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 40}
DENSE_WIDTHS = {"hidden_size": 64, "intermediate_size": 40}
EXPERTS = {  # the class of the experts, and settings that make them small
    "deepseek_v3": ("DeepseekV3Experts", WIDTHS),
    "deepseek_v4": ("DeepseekV4Experts", {"hidden_size": 64, "moe_intermediate_size": 40}),
    "ernie4_5_moe": ("Ernie4_5_MoeExperts", WIDTHS),
    "gemma4": ("Gemma4TextExperts", {"text_config": WIDTHS | {"num_experts": 8, "top_k_experts": 3}}),
    "gpt_oss": ("GptOssExperts", DENSE_WIDTHS),
    "kimi_linear": ("KimiLinearExperts", WIDTHS),
    "minimax_m3_vl": ("MiniMaxM3VLExperts", {"text_config": DENSE_WIDTHS}),
    "mixtral": ("MixtralExperts", DENSE_WIDTHS),
    "nemotron_h": ("NemotronHExperts", WIDTHS | {"moe_latent_size": 24}),
    "openai_privacy_filter": ("OpenAIPrivacyFilterExperts", DENSE_WIDTHS),
    "qwen3_moe": ("Qwen3MoeExperts", WIDTHS),
    "qwen3_vl_moe": ("Qwen3VLMoeTextExperts", {"text_config": WIDTHS}),
}


@pytest.mark.parametrize("model_type", EXPERTS)
def test_the_model_read_computes_what_transformers_does(tmp_path, model_type):
    name, settings = EXPERTS[model_type]
    config, model = written_by_transformers(tmp_path, model_type, **settings)
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    experts = getattr(module, name)(config.get_text_config()).requires_grad_(False)
    arrays = {name: value.normal_() for name, value in experts.named_parameters()}  # they reach every clamp

    w1, w2 = arrays.get("gate_up_proj", arrays.get("up_proj")), arrays["down_proj"]
    w1, w2 = (w1.mT, w2.mT) if model.column_major else (w1, w2)
    assert w1.shape == (model.experts, model.up_rows, model.hidden)
    assert w2.shape == (model.experts, model.hidden, model.intermediate)
    assert model.biases == ("down_proj_bias" in arrays)

    x, (weights, ids) = torch.randn(9, model.hidden), torch.rand(9, model.experts).topk(model.top_k)
    call = {"bias1": arrays.get("gate_up_proj_bias"), "bias2": arrays.get("down_proj_bias")}
    call["activation"] = oracle.Activation(**model.data()["activation"])
    expected = oracle.fused_moe(x, w1, w2, ids, weights, **call)
    assert (experts(x, ids, weights) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(
    ("model_type", "sizes", "activation", "column_major"),
    [
        ("aria", (8, 2, 4096, 4096), "swiglu", True),
        ("dbrx", (4, 1, 2048, 3584), "swiglu", False),
        ("ernie4_5_vl_moe", (64, 6, 2560, 1536), "swiglu", False),
        ("gpt_oss", (128, 4, 2880, 2880), "swiglu", True),
        ("kimi_linear", (256, 8, 2304, 1024), "swiglu", False),
        ("llama4", (16, 1, 5120, 8192), "swiglu", True),
        ("longcat_flash", (512, 12, 6144, 2048), "swiglu", False),
        ("mixtral", (8, 2, 4096, 14336), "swiglu", False),
        ("nemotron_h", (8, 2, 4096, 7688), "relu2", False),
        ("qwen3_omni_moe", (128, 8, 2048, 768), "swiglu", False),
        ("switch_transformers", (8, 1, 768, 2048), "relu", False),
    ],
)
def test_default_configs(tmp_path, model_type, sizes, activation, column_major):
    _, model = written_by_transformers(tmp_path, model_type)
    assert (shape(model), model.activation.kind, model.column_major) == (sizes, activation, column_major)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_any_encoding_and_line_ending(tmp_path, encoding):
    path = tmp_path / "my model.json"
    path.write_text(json.dumps(QWEN, indent=2), encoding, newline="\r\n")
    model = read_model(config=str(path))
    assert (shape(model), model.dtype) == ((128, 8, 2048, 768), "float16")


def test_options_override_the_config_even_where_it_is_wrong(tmp_path):
    values = QWEN | {"num_experts_per_tok": [1, 2], "hidden_act": "mish", "torch_dtype": "int8"}
    model = read(tmp_path, values, top_k=2, intermediate=96, activation="relu2", dtype="float32")
    assert (shape(model), model.up_rows, model.dtype) == ((128, 2, 2048, 96), 96, "float32")


def test_kimi_k3_has_a_latent_width_and_situ(tmp_path):
    text = {
        "num_experts": 896,
        "num_experts_per_token": 16,
        "hidden_size": 7168,
        "routed_expert_hidden_size": 3584,
        "moe_intermediate_size": 3072,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
    }
    model = read(tmp_path, {"text_config": text})
    assert (shape(model), model.activation) == ((896, 16, 3584, 3072), Activation("situ", alpha=4, beta=25))


def test_swigluoai_is_a_clamped_swiglu(tmp_path):
    model = read(tmp_path, QWEN | {"hidden_act": "swigluoai", "swiglu_alpha": 1.5, "swiglu_limit": 6})
    assert model.activation == Activation("swiglu", alpha=1.5, beta=1, limit=6)


def test_a_size_listed_for_each_layer(tmp_path):
    assert read(tmp_path, QWEN | {"moe_intermediate_size": [512, 512]}).intermediate == 512


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_experts": None}, "none of .*num_local_experts.*dense model.*--experts"),
        ({"num_experts": True}, "num_experts must be one positive integer, got true"),
        ({"hidden_size": "2048"}, "hidden_size must be"),
        ({"moe_intermediate_size": [512, 768]}, r"got \[512, 768\]; or pass --intermediate"),
        ({"hidden_act": "mish"}, 'got "mish"; or pass --activation'),
        ({"torch_dtype": "int8"}, "--dtype"),
    ],
)
def test_a_wrong_key_is_named(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, QWEN | change)


def test_a_hub_id_goes_through_huggingface_hub(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    files = {("owner/model-1.5", "config.json"): str(tmp_path / "config.json")}
    errors = SimpleNamespace(EntryNotFoundError=KeyError)
    hub = SimpleNamespace(hf_hub_download=lambda *key, revision: files[key], errors=errors)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert read_model(config="owner/model-1.5").experts == 128
    with pytest.raises(OSError, match="owner/other is no file or folder"):
        read_model(config="owner/other")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r"moiety\[hub\]"):
        read_model(config="owner/model-1.5")
