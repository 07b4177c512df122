"""Asking for `experts_implementation="moiety"` takes effect, or an error says why it cannot."""

import json
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import families
from support.compare import raises
from transformers import AutoModelForCausalLM
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moiety.transformers import MoietyConfig, experts_forward, quantize_experts

IDS = torch.arange(5)[None]
REASONS = {
    "jetmoe": "experts is a JetMoeMoA, outside transformers' experts interface",
    "llama": "is it a dense model",
}


@pytest.fixture
def calls(monkeypatch):
    """The modules whose calls reached Moiety."""
    modules = []
    monkeypatch.setitem(
        ALL_EXPERTS_FUNCTIONS._global_mapping,
        "moiety",
        lambda *a: modules.append(a[0]) or experts_forward(*a),
    )
    return modules


@pytest.mark.parametrize("family", REASONS)
def test_a_model_that_would_never_call_moiety_is_refused(tmp_path, family):
    model = families.build(family)
    model.save_pretrained(tmp_path)
    with raises(ValueError, REASONS[family]):
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moiety")
    for request in ("moiety", {"": "moiety"}):
        with raises(ValueError, REASONS[family]):
            model.set_experts_implementation(request)
    assert model.get_experts_implementation() == {"": "eager"}
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


def test_from_config_is_refused_too():
    with raises(ValueError, REASONS["jetmoe"]):
        AutoModelForCausalLM.from_config(families.small_config("jetmoe"), experts_implementation="moiety")


def test_experts_that_another_library_replaced_are_refused():
    model = families.build("qwen3_moe")
    model.model.layers[1].mlp.experts = torch.nn.ModuleList([torch.nn.Linear(2, 2)])
    with raises(ValueError, "model.layers.1.mlp.experts is a ModuleList"):
        model.set_experts_implementation("moiety")
    with raises(ValueError, "model.layers.1.mlp.experts is a ModuleList"):
        quantize_experts(model, "int8")
    assert torch.is_tensor(model.model.layers[0].mlp.experts.down_proj)


def test_a_block_that_a_hub_kernel_runs_is_refused(monkeypatch):
    model = families.build("gpt_oss")
    monkeypatch.setattr(type(model.model.layers[0].mlp), "kernel_layer_name", "MoE", raising=False)
    model._use_kernels = True
    with raises(ValueError, "with use_kernels|model.layers.0.mlp"):
        model.set_experts_implementation("moiety")


def test_a_users_own_model_class_switches_both_ways(calls):
    class Classifier(transformers.PreTrainedModel):
        _supports_sdpa = True

        def __init__(self, config):
            super().__init__(config)
            self.body = transformers.Qwen3MoeModel(config)

    model = Classifier(families.build("qwen3_moe").config)
    for implementation in ("moiety", "eager"):
        model.set_experts_implementation(implementation)
        model.body(IDS)
        assert calls == families.experts_of(model)


def test_a_dense_part_beside_the_experts_is_no_obstacle(tmp_path, calls):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=14, patch_size=14),
        text_config=families.small_config("qwen3_moe"),
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    for request in ("moiety", {"text_config": "moiety"}):
        model = transformers.AutoModelForImageTextToText.from_pretrained(
            tmp_path, experts_implementation=request
        )
        model(IDS)
        model.set_experts_implementation("eager")
        model.set_experts_implementation(model.get_experts_implementation())  # as generate does
        model(IDS)
        assert calls == families.experts_of(model)
        calls.clear()
    with raises(ValueError, "no module of transformers' experts interface"):
        model.set_experts_implementation({"vision_config": "moiety"})


def rewrite(folder, change, **settings):
    """Replaces the checkpoint's tensors with `change(tensors)`, and adds to its quantization_config."""
    tensors = {name: w.clone() for name, w in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))


def save_compressed(folder, part):
    """With the matrices whose names hold `part` in FP8."""

    def quantized(tensors):
        for name in [name for name in tensors if part in name]:
            scale = tensors[name].abs().amax(1, keepdim=True) / 448
            tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), name + "_scale": scale}
        return tensors

    families.build("qwen3_moe").bfloat16().save_pretrained(folder)
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True}
    rewrite(
        folder,
        quantized,
        quant_method="compressed-tensors",
        format="float-quantized",
        quantization_status="compressed",
        config_groups={"group_0": {"targets": [f"re:.*{part}.*"], "weights": weights}},
    )


def test_compressed_experts_are_expanded_only_on_request(tmp_path, calls):
    pytest.importorskip("compressed_tensors")
    save_compressed(tmp_path, "experts")
    with raises(ValueError, "would expand its quantized experts|moiety.transformers.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moiety")
    config = transformers.CompressedTensorsConfig(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, experts_implementation="moiety", quantization_config=config
    )
    model(IDS)
    assert calls == families.experts_of(model)
    quantize_experts(model, "fp8_channel")


def test_a_compressed_checkpoint_with_plain_experts_loads(tmp_path, calls):
    pytest.importorskip("compressed_tensors")
    save_compressed(tmp_path, "q_proj")
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moiety")
    model(IDS)
    assert calls == families.experts_of(model)


def test_static_scales_are_loaded_or_their_absence_is_refused(tmp_path):
    families.save_in_fp8(families.build("qwen3_moe"), tmp_path)
    dynamic = families.load_fp8(tmp_path)(IDS).logits
    rewrite(tmp_path, dict, activation_scheme="static")
    with raises(ValueError, "static|found no model.layers.0.mlp.experts.down_proj_activation_scale"):
        families.load_fp8(tmp_path)

    names = [
        f"model.layers.{n}.mlp.experts.{w}_proj_activation_scale" for n in (0, 1) for w in ("gate_up", "down")
    ]
    rewrite(tmp_path, lambda tensors: tensors | {name: torch.full((4,), 1e-3) for name in names})
    assert (families.load_fp8(tmp_path)(IDS).logits - dynamic).norm() > 0.1 * dynamic.norm()  # they clip


@pytest.mark.parametrize("model_class", [AutoModelForCausalLM, transformers.Qwen3MoeForCausalLM])
@pytest.mark.parametrize("other", ["eager", "grouped_mm"])
def test_quantizing_refuses_another_implementation(tmp_path, model_class, other):
    families.build("qwen3_moe").save_pretrained(tmp_path)
    load = partial(model_class.from_pretrained, tmp_path, quantization_config=MoietyConfig("int4"))
    with raises(ValueError, f"experts_implementation is '{other}'|only Moiety"):
        load(experts_implementation=other)
    assert load(experts_implementation="moiety").config._experts_implementation == "moiety"
