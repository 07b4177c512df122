"""PEFT's adapters on experts. The reference is PEFT's own code, over transformers' eager experts."""

import copy
from contextlib import nullcontext
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file
from support import families
from support.adapted_models import ALL_LINEAR, BOTH, ERROR, IDS, logits, lora, watch_calls
from support.compare import raises
from support.experts import BF16_LAYER, assert_near
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import moiety
from moiety.transformers import MoietyConfig, _modules, from_pretrained, quantize_experts

pytestmark = pytest.mark.filterwarnings("ignore:Could not find a config file")

FORMATS = [None, "int4"]


def stacks(model):
    """Each projection of an eager model, as a view [E,N,K]."""
    for module in families.experts_of(model):
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj"):
            w = getattr(module, name).detach()
            yield w.mT if module.is_transposed else w


def models(format=None, family="qwen3_moe", **settings):
    """Moiety's, and an eager one with the same values."""
    model = families.build(family, **settings)
    eager = copy.deepcopy(model)
    model.set_experts_implementation("moiety")
    if format:
        quantize_experts(model, format)
        for w in stacks(eager):
            w.copy_(moiety.quantize(w, format).dequantize())
    return model, eager


def adapted(pair, **settings):
    """Both draw the same factors."""
    found = []
    for model in pair:
        torch.manual_seed(1)
        found.append(peft.get_peft_model(model, lora(**settings)))
    return found


def results(model, **options):
    model.zero_grad()
    out = model(IDS, labels=IDS, use_cache=False, **options)
    out.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert gradients and all(gradient.any() for gradient in gradients.values())
    return {"logits": out.logits.detach()} | gradients


@pytest.fixture
def calls(monkeypatch):
    return watch_calls(monkeypatch)


WITH_BIAS = {"target_parameters": [*BOTH, "experts.gate_up_proj_bias"]}
CASES = {
    "both": ("qwen3_moe", {}, "MoE"),
    "up": ("mixtral", {"target_parameters": BOTH[:1], "use_rslora": True}, "MoE"),
    "one layer's down": (
        "granitemoe",
        {"target_parameters": ["1.block_sparse_moe.experts.down_proj"]},
        "MoE",
    ),
    "all-linear": ("qwen3_moe", ALL_LINEAR, "MoE"),
    "shared experts too": ("deepseek_v3", ALL_LINEAR, "MoE"),
    "a pattern": ("qwen3_moe", ALL_LINEAR | {"target_modules": r".*\.(q_proj|gate_proj|up_proj)"}, "MoE"),
    "transposed, with a bias": ("gpt_oss", WITH_BIAS, "fused_moe"),
    "ungated": ("nemotron_h", {"target_parameters": ["experts.up_proj", BOTH[1]]}, "fused_moe"),
    "a rank of 300": ("qwen3_moe", {"rank_pattern": {"gate_up_proj": 300}}, "combine"),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", CASES)
def test_outputs_gradients_and_files_are_those_of_peft(calls, tmp_path, name, format):
    family, settings, operation = CASES[name]
    pair = models(format, family)
    fresh, (model, eager) = copy.deepcopy(pair), adapted(pair, **settings)
    assert_near(results(model), results(eager), ERROR)
    assert {"MoE", "fused_moe", "combine"} & set(calls) == {operation}

    model.save_pretrained(tmp_path / "ours")
    eager.save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("ours", "theirs"))
    assert_near(ours, theirs, 0)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(fresh[0], tmp_path / "theirs")), logits(model))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(fresh[1], tmp_path / "ours")), logits(eager))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("adapts_first", [False, True])
def test_llama_4_keeps_the_layout_that_peft_gives_it(calls, format, adapts_first):
    model = families.build("llama4", intermediate_size_mlp=32, moe_intermediate_size=32)
    eager = copy.deepcopy(model)
    for layer in eager.model.layers if format else ():
        for w in layer.feed_forward.experts.requires_grad_(False).parameters():
            w.mT.copy_(moiety.quantize(w.mT, format).dequantize())
    if adapts_first:
        model, eager = adapted([model, eager])
    quantize_experts(model, format) if format else model.set_experts_implementation("moiety")
    if not adapts_first:
        model, eager = adapted([model, eager])
    assert_near(results(model), results(eager), ERROR)
    assert "fused_moe" in calls


@pytest.mark.parametrize("format", FORMATS)
def test_adapters_are_switched_summed_and_disabled(calls, format):
    pair = models(format)
    plain, (model, eager), seen = logits(pair[0]), adapted(pair), []
    for each in (model, eager):
        torch.manual_seed(2)
        each.add_adapter("other", lora(r=3))
    for names in (["default"], ["other"], ["default", "other"]):
        for each in (model, eager):
            each.base_model.set_adapter(names)
        seen.append(results(model))
        assert_near(seen[-1], results(eager), ERROR)
    assert [len(each) for each in seen] == [9, 9, 17]
    with model.disable_adapter():
        assert torch.equal(logits(model), plain)
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))
    with raises(ValueError, "mixed adapter batches"):
        model.eval()(IDS, adapter_names=["default", "other"])
    assert torch.equal(logits(copy.deepcopy(model.unload())), logits(model.get_base_model()))


@pytest.mark.parametrize("format", FORMATS)
def test_replicated_layers_share_their_experts(calls, format):
    model, eager = adapted(models(format), layer_replication=[(0, 2), (1, 2)])
    assert_near(results(model), results(eager), ERROR)
    first, second, third = (module.down_proj for module in families.experts_of(model))
    assert first is not second is third


def test_a_copy_that_peft_makes_of_llama_4s_experts_is_right():
    settings = {"target_modules": ["q_proj"], "target_parameters": None, "modules_to_save": ["feed_forward"]}
    model, eager = adapted(models(None, "llama4"), **settings)
    assert_near(logits(model), logits(eager), ERROR)


@pytest.mark.parametrize("format", FORMATS)
def test_transformers_own_methods_add_save_and_load_an_adapter(calls, tmp_path, format):
    model, eager = models(format)
    other, plain = copy.deepcopy(model), logits(model)
    model.add_adapter(lora(**ALL_LINEAR))
    model.save_pretrained(tmp_path)
    for each in (other, eager):
        each.load_adapter(str(tmp_path))
        assert_near(logits(each), logits(model), ERROR)
    other.disable_adapters()
    assert torch.equal(logits(other), plain) and not torch.allclose(logits(model), plain, atol=0.01)


@pytest.mark.parametrize("stored", [False, True])
def test_an_adapters_folder_loads_with_the_model_that_it_names(calls, tmp_path, stored):
    base, request = tmp_path / "base", {} if stored else {"quantization_config": MoietyConfig("int4")}
    models("int4" if stored else None)[0].save_pretrained(base)
    model = peft.get_peft_model(from_pretrained(base, **request), lora(**ALL_LINEAR))
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(from_pretrained(tmp_path / "adapter", **request)), logits(model))
    lora().save_pretrained(tmp_path / "adapter")
    with raises(ValueError, "an adapter that names no model"):
        from_pretrained(tmp_path / "adapter")


def test_an_adapter_with_a_matrix_for_each_expert_loads(calls, tmp_path):
    """As those are that were trained before transformers stacked the experts."""
    model, eager = models("int8", num_hidden_layers=1)
    (up, down), tensors = stacks(eager), {}
    for expert in range(len(up)):
        for name, w in zip(("gate", "up", "down"), (*up[expert].chunk(2), down[expert]), strict=True):
            a, b = torch.randn(4, w.shape[1]) / 8, torch.randn(len(w), 4) / 8
            key = f"base_model.model.model.layers.0.mlp.experts.{expert}.{name}_proj"
            tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
            w += 1.5 * b @ a
    lora(target_modules=["gate_proj", "up_proj", "down_proj"], target_parameters=None).save_pretrained(
        tmp_path
    )
    torch.save(tensors, tmp_path / "adapter_model.bin")
    assert_near(logits(peft.PeftModel.from_pretrained(model, tmp_path)), logits(eager), ERROR)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(calls, reentrant):
    model, eager = adapted(models("int4"), **ALL_LINEAR)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(results(model), results(eager), ERROR)
    assert calls.count("MoE") >= 4


def test_the_auxiliary_loss_sees_the_routers_adapter(calls):
    model, eager = adapted(models(router_aux_loss_coef=1.0), **ALL_LINEAR)
    assert_near(*(results(each, output_router_logits=True) for each in (model, eager)), ERROR)
    assert "fused_moe" not in calls


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("way", ["float32 adapters", "bfloat16 adapters", "float16 adapters", "autocast"])
def test_in_bfloat16(calls, format, way):
    model, eager = adapted(models(format, num_hidden_layers=1))
    experts, reference = (each.base_model.model.model.layers[0].mlp.experts for each in (model, eager))
    x, ids, weights = torch.randn(24, 64).bfloat16(), torch.randint(4, (24, 2)), torch.rand(24, 2)
    if way != "autocast":
        for name, p in experts.named_parameters():
            p.data = p.data.to(getattr(torch, way.split()[0]) if "lora" in name else torch.bfloat16)
    with torch.autocast("cpu") if way == "autocast" else nullcontext():
        out = experts(x, ids, weights)
    found = []
    for module, y in ((experts, out), (reference, reference(x.float(), ids, weights))):
        y.backward(x.to(y.dtype))
        found.append(
            {"out": y.detach()} | {n: p.grad for n, p in module.named_parameters() if p.requires_grad}
        )
    assert_near(*found, 2 * BF16_LAYER)


@pytest.mark.parametrize("format", FORMATS)
def test_the_backward_pass_keeps_nothing_as_large_as_the_experts(format):
    model, _ = adapted(models(format, num_hidden_layers=1, moe_intermediate_size=256))
    own, sizes = {p.data_ptr() for p in model.parameters()}, []

    def note(tensor):
        if tensor.is_floating_point() and tensor.data_ptr() not in own:
            sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        results(model)
    assert max(sizes) < 4 * 64 * 256 / 2


@pytest.mark.slow
@pytest.mark.parametrize(("format", "family"), [("int4", "qwen3_moe"), (None, "gpt_oss")])
def test_an_adapted_model_compiles_whole(format, family):
    torch.compiler.reset()
    settings = ALL_LINEAR if format else {}
    model, eager = adapted(models(format, family, num_hidden_layers=1), **settings)
    block = model.get_base_model().model.layers[0].mlp
    block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    model.compile(fullgraph=True, backend="aot_eager")
    assert_near(results(model), results(eager), ERROR)


def test_finding_experts_computes_no_parametrization():
    """PEFT adapts other experts with one, and torch.compile fails on a read of it between the wrappers."""
    module = next(iter(families.experts_of(models()[1])))
    parametrize.register_parametrization(module, "down_proj", torch.nn.Identity())
    module.parametrizations.down_proj.register_forward_hook(lambda *_: pytest.fail("it was computed"))
    assert _modules.is_experts(module)


@pytest.mark.parametrize("change", ["hook", "gate", "accelerate"])
def test_experts_that_have_been_changed(calls, change):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    pair = models("int4")
    for module in (module for model in pair for module in families.experts_of(model)):
        if change == "gate":
            module.act_fn = torch.nn.Tanh()
        elif change == "accelerate":
            add_hook_to_module(module, AlignDevicesHook("cpu"))
    model, eager = adapted(pair)
    for each in (model, eager) if change == "hook" else ():
        each.base_model.model.model.layers[0].mlp.experts.register_forward_hook(lambda m, x, out: out / 2)
    assert_near(results(model), results(eager), ERROR)


@pytest.mark.parametrize("format", FORMATS)
def test_a_replaced_forward_never_loses_the_adapter(format):
    model, eager = adapted(models(format))
    module = families.experts_of(model)[0]
    module.forward = partial(lambda own, x, ids, weights, **_: own(x, ids, weights), module.forward)
    if format is None:
        assert_near(results(model), results(eager), ERROR)
        return
    with raises(NotImplementedError, "down_proj is quantized|has not been replaced"):
        logits(model)


def test_a_model_that_has_been_saved_takes_an_adapter_of_its_dtype(tmp_path):
    model, _ = models("int4")
    model.bfloat16().save_pretrained(tmp_path)
    model.add_adapter(lora())
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("loaded", "cast"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_an_adapter_has_the_dtype_that_the_model_was_cast_to(tmp_path, loaded, cast):
    families.build("qwen3_moe").save_pretrained(tmp_path)
    model = from_pretrained(tmp_path, dtype=loaded, quantization_config=MoietyConfig("int4")).to(cast)
    model = peft.get_peft_model(model, lora(), autocast_adapter_dtype=False)
    assert {parameter.dtype for parameter in model.parameters()} == {cast}


def test_the_experts_may_be_quantized_after_they_are_adapted():
    first, _ = adapted(models("int4"))
    torch.manual_seed(0)
    later, _ = adapted(models())
    quantize_experts(later, "int4")
    assert_near(results(later), results(first), 0)


def in_fp8(folder):
    """transformers' own FP8Experts, and the eager model of their values."""
    model = families.build("qwen3_moe", num_hidden_layers=1)
    state = families.save_in_fp8(model, folder)
    eager = type(model).from_pretrained(
        None, config=model.config, state_dict=state, experts_implementation="eager"
    )
    return families.load_fp8(folder), eager


def test_fp8_experts_take_an_adapter(calls, tmp_path):
    model, eager = adapted(in_fp8(tmp_path))
    assert_near(results(model), results(eager), ERROR)
    before = logits(model)
    with pytest.warns(UserWarning, match="rounds them again"):
        assert_near(logits(model.merge_and_unload()), before, 0.05)


def test_merging_unquantized_experts_is_exact():
    model, _ = adapted(models(), **ALL_LINEAR)
    expected = logits(model)
    assert_near(logits(model.merge_and_unload()), expected, ERROR)


@pytest.mark.parametrize(("format", "family"), [("int4", "qwen3_moe"), ("mxfp4", "gpt_oss")])
def test_merging_quantized_experts_rounds_the_sum_and_can_be_undone(tmp_path, format, family):
    pair = models(format, family)
    plain, (model, eager) = logits(pair[0]), adapted(pair)
    before, eager = logits(model), eager.merge_and_unload()
    with pytest.warns(UserWarning, match="rounds them again"):
        model.merge_adapter()
        merged = logits(model)
        with model.disable_adapter():
            assert_near(logits(model), plain, ERROR)
        assert torch.equal(logits(model), before)
        model = model.merge_and_unload()
    held = [
        w.weights for module in families.experts_of(model) for w in (module.gate_up_proj, module.down_proj)
    ]
    for w, total in zip(held, stacks(eager), strict=True):  # a few sums lie on the other side of a tie
        assert w.dequantize().isclose(moiety.quantize(total, format).dequantize()).float().mean() > 0.99
    model.save_pretrained(tmp_path)
    assert_near(logits(from_pretrained(tmp_path)), merged, ERROR)


@pytest.mark.filterwarnings("ignore:merging into quantized experts")
def test_a_merge_that_cannot_be_made_or_undone_says_so():
    model, _ = adapted(models("int4"))
    with model.disable_adapter():
        plain = logits(model)
    for name, p in model.named_parameters():
        if "lora_B" in name:
            p.data[0, -1] = torch.nan
    with raises(ValueError, "finite"):
        model.merge_adapter()
    assert torch.equal(logits(model.unload()), plain)

    model, _ = adapted(models())
    model.merge_adapter()
    quantize_experts(model, "int8")
    with raises(RuntimeError, "cannot be unmerged"):
        model.unmerge_adapter()


REFUSED = {
    "dora": (partial(lora, use_dora=True), ValueError, "use_dora"),
    "dropout": (partial(lora, lora_dropout=0.1), ValueError, "lora_dropout"),
    "pissa": (partial(lora, init_lora_weights="pissa"), NotImplementedError, "needs a single matrix"),
    "saved whole": (partial(lora, modules_to_save=["mlp"]), NotImplementedError, "modules_to_save includes"),
    "adalora": (
        partial(peft.AdaLoraConfig, target_modules=["q_proj"], target_parameters=BOTH, total_step=5),
        NotImplementedError,
        "target_parameters includes|only LoRA",
    ),
    "ia3": (
        partial(peft.IA3Config, target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
        NotImplementedError,
        "target_modules includes|only LoRA can change quantized experts",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_variant_that_is_not_two_factors_is_refused_and_changes_nothing(name):
    (config, error, words), (model, _) = REFUSED[name], models("int8")
    keys, expected = list(model.state_dict()), logits(model)
    with raises(error, words):
        peft.get_peft_model(model, config())
    assert list(model.state_dict()) == keys
    assert torch.equal(logits(model), expected)


def test_a_base_model_that_is_still_wrapped_is_not_saved(tmp_path):
    [model] = adapted(models("int4")[:1])
    with raises(ValueError, "PEFT still wraps|experts|unload()"):
        model.get_base_model().save_pretrained(tmp_path / "base")
    assert not (tmp_path / "base").exists()
    model.unload().save_pretrained(tmp_path / "base")
    assert_near(from_pretrained(tmp_path / "base")(IDS).logits, model(IDS).logits, ERROR)
