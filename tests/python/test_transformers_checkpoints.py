"""Whole quantized models: `from_pretrained`, `MoietyConfig` and `save_pretrained`."""

import copy
import json
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import transformers
from support import families
from support.arrays import BF16
from support.checkpoints import E
from support.compare import raises
from support.experts import FP8_LAYER, assert_near
from support.formats import FORMATS, same_bits
from support.schemes import FP8, GPTQ, SCHEMES, renamed
from support.whole_models import (
    IDS,
    WIDE,
    assert_same_experts,
    logits,
    rewrite,
    settings_in,
    stacks,
    tensors_in,
)
from transformers import AutoModelForCausalLM

import moiety
from moiety._cli import main
from moiety.transformers import MoietyConfig, from_pretrained, pack_experts, quantize_experts

ERROR = 1e-4  # relative L2 between two float32 runs of a whole model
RECIPES = {format: {"format": format} for format in FORMATS} | {
    "int4-32-zeros": {"format": "int4", "group_size": 32, "zero_points": True},
    "int8-64": {"format": "int8", "group_size": 64},
}


@pytest.fixture(scope="module")
def wide():
    """Its matrices are whole blocks of 128. Change only a copy."""
    return families.build("qwen3_moe", num_hidden_layers=1, **WIDE)


def save_quantized(model, folder, scheme, matrices=r"experts\.|self_attn\.\w_proj"):
    """With random codes in place of those matrices. Returns the eager model of their values."""
    settings, make = SCHEMES[scheme] if isinstance(scheme, str) else scheme
    model.save_pretrained(folder)
    plain = tensors_in(folder)
    tensors = dict(plain)
    for name in [name for name in plain if re.search(matrices, name) and name.endswith(".weight")]:
        parts, values = make(*tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + part: stack[0] for part, stack in parts.items()}
        plain[name] = values[0]
    rewrite(folder, tensors, quantization_config=settings)
    return type(model).from_pretrained(
        None, config=model.config, state_dict=plain, experts_implementation="eager"
    )


def one_global_scale(scheme):
    """For the whole matrix, where the usual maker has one for each half."""
    settings, make = SCHEMES[scheme]

    def halved(n, k):
        parts, values = make(2 * n, k)
        return {part: t[:, : 1 if t.ndim == 2 else n] for part, t in parts.items()}, values[:, :n]

    return settings, halved


STORED = SCHEMES | {name: one_global_scale(name) for name in SCHEMES if "nvfp4" in name}


@pytest.mark.parametrize("scheme", STORED)
def test_a_checkpoint_loads_with_its_own_values_and_is_saved_with_them(tmp_path, wide, scheme):
    first, second = tmp_path / "first", tmp_path / "second"
    eager = save_quantized(wide, first, STORED[scheme])
    model, report = from_pretrained(first, output_loading_info=True)
    assert not any(report.values())
    [experts] = families.experts_of(eager)
    for held, values in zip(stacks(model), (experts.gate_up_proj, experts.down_proj), strict=True):
        assert torch.equal(held.dequantize(), values)
    assert_near(logits(model), logits(eager), ERROR)

    if scheme == "fbgemm":
        with raises(ValueError, "cannot save|codes of e5m2"):
            model.save_pretrained(second)
        assert not second.exists()
        return
    model.save_pretrained(second)
    assert settings_in(second)["quant_method"] == (
        "modelopt" if scheme == "modelopt nvfp4" else "compressed-tensors"
    )
    assert torch.equal(logits(from_pretrained(second)), logits(model))


@pytest.mark.parametrize(
    "matrices", [r"experts\.\d\.down", r"experts\.\d\.(gate|up)", "q_proj", r"mlp\.gate\."]
)
def test_any_matrix_may_be_the_only_quantized_one(tmp_path, wide, matrices):
    eager = save_quantized(wide, tmp_path, "compressed int8", matrices)
    model = from_pretrained(tmp_path)
    assert len(stacks(model)) == ("experts" in matrices)
    assert_near(logits(model), logits(eager), ERROR)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))
    assert (settings_in(tmp_path) is None) == ("experts" not in matrices)


def test_settings_in_a_file_of_their_own_and_arguments_for_transformers(tmp_path, wide):
    folder = tmp_path / "inner"
    eager = save_quantized(wide, folder, (None, SCHEMES["gptq"][1]))
    (folder / "quantize_config.json").write_text(json.dumps(GPTQ))
    transformers.GenerationConfig(max_new_tokens=2).save_pretrained(folder)
    model = from_pretrained(
        tmp_path, subfolder="inner", dtype=BF16, attn_implementation="eager", pad_token_id=5
    )
    assert {p.dtype for p in model.parameters()} == {BF16}
    assert (model.config._attn_implementation, model.config.pad_token_id) == ("eager", 5)
    assert model.generate(IDS).shape == (2, 11)
    assert torch.equal(stacks(model)[1].dequantize(), families.experts_of(eager)[0].down_proj)
    assert type(from_pretrained(folder, model_class=transformers.AutoModel)) is transformers.Qwen3MoeModel


def test_gpt_oss_in_mxfp4_is_read_and_written_as_it_is_published(tmp_path):
    eager = families.build("gpt_oss", num_local_experts=E)
    eager.save_pretrained(tmp_path)
    tensors = tensors_in(tmp_path)
    for name in [name for name in tensors if name.endswith("_proj")]:
        _, k, n = tensors.pop(name).shape
        parts, values = renamed("mxfp4")(n, k)
        tensors |= {f"{name}_blocks": parts["blocks"].view(E, n, -1, 16), f"{name}_scales": parts["scales"]}
        eager.get_parameter(name).data = values.mT
    rewrite(tmp_path, tensors, quantization_config={"quant_method": "mxfp4"})

    model = from_pretrained(tmp_path)
    assert {w.format for w in stacks(model)} == {"mxfp4"}
    assert_near(logits(model), logits(eager), ERROR)
    model.save_pretrained(tmp_path / "saved")
    saved = tensors_in(tmp_path / "saved")
    assert saved.keys() == tensors.keys() and all(same_bits(saved[name], tensors[name]) for name in saved)
    assert settings_in(tmp_path / "saved")["quant_method"] == "mxfp4"


def test_static_scales_are_each_experts_own_and_are_saved(tmp_path, wide):
    save_quantized(wide, tmp_path, "fp8 tensors")
    dynamic, tensors = logits(from_pretrained(tmp_path)), tensors_in(tmp_path)
    for projection, scales in {"gate": [1, 4], "up": [2, 3], "down": [8, 16]}.items():  # expert 2 has none
        for expert, scale in enumerate(scales):
            tensors[f"model.layers.0.mlp.experts.{expert}.{projection}_proj.input_scale"] = torch.tensor(
                scale / 2**14
            )
    rewrite(tmp_path, tensors)

    model = from_pretrained(tmp_path)
    assert [(scale * 2**14).tolist() for scale in model.model.layers[0].mlp.experts.buffers()] == [
        [2, 4, 4],
        [8, 16, 16],
    ]
    assert (logits(model) - dynamic).norm() > 0.01 * dynamic.norm()  # they clip
    assert torch.equal(logits(from_pretrained(tmp_path, static_scales=False)), dynamic)
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(from_pretrained(tmp_path / "saved")), logits(model))


UP = "model.layers.0.mlp.experts.1.up_proj."
QUERY = "model.layers.0.self_attn.q_proj."


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        ({UP + "weight_scale_inv": None}, {}, "experts.1.up_proj.weight_scale is missing"),
        ({QUERY + "weight_scale_inv": None}, {}, "q_proj.weight_scale is missing"),
        ({QUERY + "pre_quant_scale": torch.ones(256)}, {}, "q_proj has pre_quant_scale"),
        ({UP + "bias": torch.ones(128)}, {}, "gate_proj.bias is missing"),
        ({}, {"num_local_experts": 4}, "expert 3 is missing"),
        ({}, {"num_hidden_layers": 2}, "no experts for model.layers.1.mlp.experts"),
        (
            {},
            {"moe_intermediate_size": 64},
            "gate_up_proj is [3, 256, 256] in the checkpoint; expected [3, 128, 256]",
        ),
        (
            {},
            {"quantization_config": FP8 | {"activation_scheme": "static"}},
            "input_scale is missing|static_scales=False",
        ),
        (
            {},
            {"quantization_config": FP8 | {"rest": {"block_structure": [128, 192]}}},
            "_proj has weight|fit only one of the config's blocks: [[128, 128], [128, 192]]",
        ),
        ({}, {"quantization_config": {"quant_method": "bitsandbytes"}}, "quant_method is bitsandbytes"),
    ],
)
def test_a_faulty_checkpoint_is_refused(tmp_path, wide, tensors, config, words):
    save_quantized(wide, tmp_path, "fp8 blocks")
    rewrite(
        tmp_path, {name: w for name, w in (tensors_in(tmp_path) | tensors).items() if w is not None}, **config
    )
    with raises(ValueError, words):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("scheme", ["fp8 blocks", "compressed int8", "gptq"])
def test_codes_that_no_config_describes_are_not_taken_for_weights(tmp_path, wide, scheme):
    save_quantized(wide, tmp_path, (None, SCHEMES[scheme][1]))
    with raises(ValueError, "did not read model.layers.0.mlp.experts.|has their quantization_config"):
        from_pretrained(tmp_path)


def test_bad_requests_are_refused(tmp_path):
    families.build("llama").save_pretrained(tmp_path)
    with raises(ValueError, "format is 'int3'"):
        MoietyConfig("int3")
    with raises(ValueError, "zero_points|mxfp4"):
        MoietyConfig("mxfp4", zero_points=True)
    with raises(ValueError, "is it a dense model"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=MoietyConfig("int4"))
    with raises(ValueError, "is it a dense model"):
        from_pretrained(tmp_path)
    with raises(ValueError, "experts_implementation is 'eager'"):
        from_pretrained(tmp_path, experts_implementation="eager")
    with raises(TypeError, "must be a MoietyConfig, got FineGrainedFP8Config"):
        from_pretrained(tmp_path, quantization_config=transformers.FineGrainedFP8Config())
    rewrite(tmp_path, tensors_in(tmp_path), quantization_config=MoietyConfig("int4").to_dict())
    with raises(ValueError, 'the quant_method "moiety"|save_pretrained'):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("lacking", ["experts.", "down_proj"])
def test_experts_that_the_checkpoint_lacks_are_not_left_random_and_unquantized(tmp_path, lacking):
    families.build("qwen3_moe").save_pretrained(tmp_path)
    tensors = tensors_in(tmp_path)
    rewrite(tmp_path, {name: w for name, w in tensors.items() if not re.search(f"1.mlp.*{lacking}", name)})
    with raises(ValueError, "the checkpoint has no weights for model.layers.1.mlp.experts."):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=MoietyConfig("int4"))


def test_a_loaded_models_config_is_not_taken_for_a_files(tmp_path, wide):
    plain, saved = tmp_path / "plain", tmp_path / "saved"
    wide.save_pretrained(plain)
    (model := from_pretrained(plain, quantization_config=MoietyConfig("int4"))).save_pretrained(saved)
    for config in (model.config, from_pretrained(saved).config):
        with raises(ValueError, "describes a loaded model|AutoConfig"):
            from_pretrained(saved, config=config)
        before = (saved / "config.json").read_bytes()
        with raises(ValueError, "would spoil|the model's save_pretrained"):
            config.save_pretrained(saved)
        assert (saved / "config.json").read_bytes() == before
    config.to_json_file(saved / "config.json")
    for load in (from_pretrained, moiety.load_layer):
        with raises(ValueError, "describes a loaded model|the model's save_pretrained"):
            load(saved)


def test_num_parameters_counts_quantized_experts(wide):
    quantize_experts(model := copy.deepcopy(wide), "int4")
    assert model.num_parameters() == wide.num_parameters()
    assert model.num_parameters(exclude_embeddings=True) == wide.num_parameters(exclude_embeddings=True)
    trained = sum(parameter.numel() for parameter in model.parameters())
    assert model.num_parameters(True) == model.num_parameters(only_trainable=True) == trained


def test_quantizing_anew_follows_a_cast_of_the_model(wide):
    model = type(wide).from_pretrained(None, config=wide.config, state_dict=wide.state_dict(), dtype=BF16)
    quantize_experts(model, "int8")
    expected = [moiety.quantize(w.dequantize(torch.float32), "int4") for w in stacks(model)]
    quantize_experts(model.float(), "int4")
    assert all(
        same_bits(a.dequantize(), b.dequantize()) for a, b in zip(stacks(model), expected, strict=True)
    )


# Between them: Mixtral's names, stacks, interleaved rows in the model or only in its files, and no gate.
@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "gpt_oss", "inkling", "llama4", "nemotron_h"])
def test_every_way_to_quantize_a_family_gives_one_model(tmp_path, family):
    plain, saved, written = (tmp_path / name for name in ("plain", "saved", "written"))
    expected = families.build(family)
    expected.save_pretrained(plain)
    quantize_experts(expected, "int4", group_size=32)
    model = type(expected).from_pretrained(plain, quantization_config=MoietyConfig("int4", group_size=32))
    model.save_pretrained(saved)
    assert (
        main(["quantize", str(plain), str(written), "--format=int4", "--group-size=32", "--device=cpu"]) == 0
    )
    assert tensors_in(saved).keys() == tensors_in(written).keys()
    for each in (model, from_pretrained(saved), from_pretrained(written)):
        assert_same_experts(each, expected)
        assert_near(logits(each), logits(expected), ERROR)
    assert model.config.quantization_config.format == "int4"


@pytest.mark.parametrize("recipe", RECIPES)
def test_what_is_saved_loads_back_and_compressed_tensors_reads_it(tmp_path, wide, recipe):
    request = MoietyConfig(**RECIPES[recipe])
    options = {"dtype": BF16, "quantization_config": request, "experts_implementation": "moiety"}
    model = type(wide).from_pretrained(None, config=wide.config, state_dict=wide.state_dict(), **options)
    model.save_pretrained(tmp_path)
    again = from_pretrained(tmp_path)
    assert_same_experts(again, model)
    assert torch.equal(logits(again), logits(model))
    assert [w.layout for w in stacks(again)] == [w.layout for w in stacks(model)] or recipe in (
        "fp8",
        "nvfp4",
    )
    assert same_bits(moiety.load_layer(tmp_path).w1.dequantize(), stacks(model)[0].dequantize())

    library = pytest.importorskip("compressed_tensors")
    config = library.quantization.QuantizationConfig.model_validate(settings_in(tmp_path))
    [scheme], name = config.config_groups.values(), "model.layers.0.mlp.experts.2.up_proj"
    assert library.utils.match_name(name, scheme.targets[0])
    parts = {
        key.removeprefix(name + "."): w for key, w in tensors_in(tmp_path).items() if key.startswith(name)
    }
    values = library.BaseCompressor.get_value_from_registry(config.format).decompress(parts, scheme)["weight"]
    # It rounds NVFP4's scale to bfloat16, and then the product.
    expected = stacks(model)[0].dequantize(values.dtype)[2, 128:]
    torch.testing.assert_close(values, expected, rtol=2**-7 if recipe == "nvfp4" else 0, atol=0)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_transformers_reads_what_is_saved_without_moiety(tmp_path, family):
    pytest.importorskip("compressed_tensors")
    model = families.build(family)
    quantize_experts(model, "int4", group_size=32)
    model.save_pretrained(tmp_path)
    assert_near(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model), ERROR)


@pytest.mark.skipif(not transformers.__version__.startswith("5.17."), reason="later releases may read them")
@pytest.mark.parametrize(("family", "format"), [("granitemoe", "int8"), ("qwen3_moe", "nvfp4")])
def test_what_transformers_would_misread_is_refused(tmp_path, family, format):
    pytest.importorskip("compressed_tensors")
    model = families.build(family, num_hidden_layers=1)
    quantize_experts(model, format)
    model.save_pretrained(tmp_path)
    with raises(ValueError, "would be wrong; load them with moiety.transformers.from_pretrained"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_layers_in_different_formats_and_shards_are_saved(tmp_path):
    model = families.build("qwen3_moe", num_hidden_layers=3)
    quantize_experts(model.model.layers[0], "int4", group_size=16)
    model.save_pretrained(tmp_path)  # as one file, which the shards must replace
    quantize_experts(model.model.layers[2], "mxfp4")
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))
    assert not hasattr(model.config, "quantization_config")

    def formats(name):
        groups = settings_in(tmp_path)["config_groups"].values()
        return [group["format"] for group in groups if any(re.match(t[3:], name) for t in group["targets"])]

    found = [formats(f"language_model.model.layers.{n}.mlp.experts.2.up_proj") for n in range(3)]
    assert found == [["pack-quantized"], [], ["mxfp4-pack-quantized"]]
    assert not formats("mtp.layers.0.mlp.experts.0.up_proj") + formats(
        "model.layers.0.mlp.shared_experts.up_proj"
    )


@pytest.mark.parametrize("width", [80, 160])
def test_blocks_that_span_the_gates_and_the_ups_are_saved(tmp_path, width):
    model = families.build("qwen3_moe", num_hidden_layers=1, moe_intermediate_size=width)
    quantize_experts(model, "fp8_block")
    model.save_pretrained(tmp_path)
    assert_same_experts(from_pretrained(tmp_path), model)


def test_a_group_size_is_not_guessed(tmp_path):
    model = families.build("qwen3_moe")
    for layer, size in zip(model.model.layers, (40, 32), strict=True):
        quantize_experts(layer, "int4", group_size=size)
    model.save_pretrained(tmp_path)
    with raises(ValueError, "only one of the config's group sizes: [40, 32]"):
        from_pretrained(tmp_path)


def test_packed_fp8_experts_are_saved_unless_transformers_quantized_the_rest(tmp_path):
    model = families.in_fp8("qwen3_moe", tmp_path)
    pack_experts(model)
    model.save_pretrained(tmp_path / "saved")
    assert_same_experts(from_pretrained(tmp_path / "saved"), model)

    query = model.model.layers[0].self_attn.q_proj
    query.weight.data = query.weight.data.to(torch.float8_e4m3fn)
    before = {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    with raises(ValueError, "q_proj.weight is quantized by transformers|moiety.transformers.from_pretrained"):
        model.save_pretrained(tmp_path / "saved")
    assert {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()} == before


def test_a_quantized_checkpoint_is_quantized_anew(tmp_path, wide):
    source, out = tmp_path / "source", tmp_path / "out"
    eager = save_quantized(wide, source, "fp8 blocks")
    quantize_experts(eager, "int4")
    assert main(["quantize", str(source), str(out), "--format", "int4"]) == 0
    for model in (from_pretrained(source, quantization_config=MoietyConfig("int4")), from_pretrained(out)):
        assert_same_experts(model, eager)
        assert_near(logits(model), logits(eager), ERROR)


def test_quantizing_anew_in_place_uses_the_models_dtype_and_no_static_scales(tmp_path, wide):
    save_quantized(wide, tmp_path, "fp8 tensors")
    rewrite(tmp_path, tensors_in(tmp_path) | {UP + "input_scale": torch.tensor(2.0**-14)}, dtype="bfloat16")
    expected = from_pretrained(tmp_path, quantization_config=MoietyConfig("int4"))
    quantize_experts(model := from_pretrained(tmp_path), "int4")
    assert_same_experts(model, expected)
    assert model.state_dict().keys() == expected.state_dict().keys()
    assert torch.equal(logits(model), logits(expected))


@pytest.mark.parametrize("stored", [False, True])
def test_device_maps_and_the_footprint_count_the_experts_as_they_are_held(tmp_path, stored):
    pytest.importorskip("accelerate")
    model = families.build("qwen3_moe", moe_intermediate_size=256)
    plain, request = (
        model.get_memory_footprint(),
        {"quantization_config": MoietyConfig("int4", group_size=32)},
    )
    model.save_pretrained(tmp_path)
    quantize_experts(model, "int4", group_size=32)
    weights = 2 * 4 * 3 * 256 * 64
    size = plain - weights * 4 + weights * (1 / 2 + 4 / 32)
    if stored:
        model.save_pretrained(tmp_path)
        request = {}

    def load(**keywords):
        return from_pretrained(tmp_path, offload_folder=tmp_path / "offload", **request, **keywords)

    loaded = load(device_map="auto", max_memory={"cpu": int(1.5 * size)})
    assert loaded.get_memory_footprint() == model.get_memory_footprint() == size < plain / 3
    with raises(ValueError, "offloads model.layers.|to disk"):
        load(device_map="auto", max_memory={"cpu": int(0.8 * size)})
    assert_near(logits(load(device_map={"model": "cpu", "lm_head": "disk"})), logits(model), ERROR)


@pytest.mark.parametrize("scheme", ["gptq", "gptq act-order", "fp8 blocks"])
def test_an_adapter_trains_on_imported_experts(tmp_path, wide, scheme):
    peft = pytest.importorskip("peft")
    save_quantized(wide, tmp_path, STORED[scheme])
    model, restored = from_pretrained(tmp_path), from_pretrained(tmp_path, device_map="cpu")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    before = model(IDS, labels=IDS).loss
    before.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert model(IDS, labels=IDS).loss < before
    model.save_pretrained(tmp_path / "adapter")
    restored.load_adapter(str(tmp_path / "adapter"))
    assert torch.equal(logits(restored), logits(model))
    assert torch.equal(logits(copy.deepcopy(restored)), logits(model))
    expected = logits(model)
    refusal = (
        raises(ValueError, "cannot be merged into|act-order") if "act-order" in scheme else nullcontext()
    )
    with pytest.warns(UserWarning, match="rounds them again"), refusal:
        model = model.merge_and_unload()
    assert_near(logits(model), expected, 0.2)


def test_the_manuals_examples(tmp_path, wide):
    save_quantized(wide, tmp_path / "fp8", "fp8 blocks")
    wide.save_pretrained(tmp_path / "plain")
    page = (Path(__file__).parents[2] / "docs/quantized-models.md").read_text()
    names = {"name": tmp_path / "fp8", "plain": tmp_path / "plain", "folder": tmp_path / "saved"}
    formats = []
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example.replace('"auto"', '"cpu"'), names)
        formats.append(stacks(names["model"])[0].format)
    assert formats == ["fp8_block", "int4", "mxfp4", "mxfp4"]
    assert_same_experts(from_pretrained(names["folder"]), names["model"])


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int4", "fp8_block", "mxfp4"])
def test_loading_onto_a_gpu_and_saving_from_it(tmp_path, wide, format):
    pytest.importorskip("accelerate")
    plain, saved = tmp_path / "plain", tmp_path / "saved"
    expected = copy.deepcopy(wide).bfloat16()
    expected.save_pretrained(plain)
    quantize_experts(expected, format)
    model = from_pretrained(plain, quantization_config=MoietyConfig(format), device_map="cuda")
    model.save_pretrained(saved)
    again = from_pretrained(saved, device_map="cuda")
    for each in (model, again):
        assert {w.device for w in stacks(each)} == {"cuda:0"}
        assert_same_experts(each, expected)
    x = torch.randn(1, 40, 256).bfloat16()
    with torch.no_grad():
        first, second = (each.model.layers[0].mlp(x.cuda()) for each in (model, again))
        assert torch.equal(first, second)
        assert_near(first, expected.model.layers[0].mlp(x), FP8_LAYER)
