"""`experts_implementation="moiety"`: gates, layouts, quantized experts and torch.compile."""

import copy
import re
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import families
from support.compare import raises
from torch._dynamo.testing import CompileCounter
from transformers.activations import ACT2FN
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import use_experts_implementation

import moiety
from moiety import Activation
from moiety.transformers import activation_of, pack_experts, quantize_experts

E, H, I, TOP_K = 4, 64, 96, 2  # noqa: E741
FP32, BF16_LAYER, FP8_LAYER = 2e-5, 1e-2, 8e-2  # relative L2; BF16 gradients round up to five times


def clamped(self, z):
    gate, up = z[..., ::2].clamp(max=self.limit), z[..., 1::2].clamp(-self.limit, self.limit)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def halves(formula):
    return lambda self, z: formula(*z.chunk(2, -1))


def in_runs_of_32(self, z):
    gate, up = z.unflatten(-1, (-1, 2, 32)).unbind(-2)
    return (F.silu(gate) * up).flatten(-2)


def learned(self, z):
    gate, up = z.chunk(2, -1)
    return F.silu(gate) * up * self.gain


def experts(gate=None, act="silu", **layout):
    """A module of the interface whose own forward pass is a plain reference, slot by slot."""

    @use_experts_implementation(**layout)
    class Experts(torch.nn.Module):
        if gate is not None:
            _apply_gate = gate

        def __init__(self, config):
            super().__init__()
            self.num_experts, self.limit, self.act_fn = E, 1.5, ACT2FN[act]
            self.gain = torch.nn.Parameter(torch.ones(()))
            self.up, rows = ("gate_up_proj", 2 * I) if layout.get("has_gate", True) else ("up_proj", I)
            for name, (n, k) in {self.up: (rows, H), "down_proj": (H, I)}.items():
                shape = (k, n) if layout.get("is_transposed") else (n, k)
                self.register_parameter(name, torch.nn.Parameter(torch.randn(E, *shape) / k**0.5))
                self.register_parameter(name + "_bias", torch.nn.Parameter(torch.randn(E, n)))

        def project(self, name, x, ids):
            w = getattr(self, name)[ids]
            y = (x[:, None] @ (w if self.is_transposed else w.mT))[:, 0]
            return y + getattr(self, name + "_bias")[ids] if self.has_bias else y

        def forward(self, x, ids, weights):
            token, slot = (ids < E).nonzero(as_tuple=True)
            z = self.project(self.up, x[token], ids[token, slot])
            y = self.project(
                "down_proj", self._apply_gate(z) if self.has_gate else self.act_fn(z), ids[token, slot]
            )
            if getattr(self, "has_post_expert_norm", False):
                y = self._apply_post_expert_norm(y, ids[token, slot])
            return torch.zeros_like(x).index_add(0, token, y * weights[token, slot, None])

    return Experts(SimpleNamespace(_experts_implementation="moiety"))


def inputs(tokens=24, hidden=H, device="cpu", dtype=torch.float32):
    """The id E is what expert parallelism gives to another rank's experts."""
    x, weights = (a.to(device, dtype) for a in (torch.randn(tokens, hidden), torch.rand(tokens, TOP_K)))
    return x, torch.randint(E + 1, (tokens, TOP_K)).to(device), weights


def results(module, x, ids, weights, call=None):
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    module.zero_grad()
    out = (call or module)(x, ids, weights)
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out))
    leaves = {"x": x, "weights": weights, **dict(module.named_parameters())}
    return {"out": out.detach()} | {name: a.grad for name, a in leaves.items() if a.grad is not None}


def reference(module, x, ids, weights):
    module = copy.deepcopy(module).cpu().double()
    module.config._experts_implementation = "eager"
    return results(module, x.cpu().double(), ids.cpu(), weights.cpu().double())


def assert_near(actual, expected, limit=FP32):
    if torch.is_tensor(actual):
        actual, expected = {"out": actual}, {"out": expected}
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name].cpu().double() - value.cpu()).norm() <= limit * value.cpu().norm(), name


GPT_OSS = Activation("swiglu", alpha=1.702, beta=1, limit=1.5, layout="interleaved")
GATES = {
    "silu": ({}, Activation("swiglu")),
    "gelu": ({"act": "gelu"}, Activation("geglu")),
    "gelu_tanh": ({"act": "gelu_pytorch_tanh"}, Activation("geglu_tanh")),
    "relu": ({"act": "relu"}, Activation("reglu")),
    "quick_gelu": ({"act": "quick_gelu"}, Activation("swiglu", alpha=1.702, beta=0)),
    "gpt_oss": ({"gate": clamped, "is_transposed": True, "has_bias": True}, GPT_OSS),
    "up_first": ({"gate": halves(lambda u, g: F.silu(g) * u)}, Activation("swiglu", layout="up_gate")),
    "runs_of_32": ({"gate": in_runs_of_32}, Activation("swiglu", layout="interleaved32")),
    "far_clamp": (
        {"gate": halves(lambda g, u: F.silu(g.clamp(max=3e3)) * u.clamp(-3e3, 3e3))},
        Activation("swiglu", alpha=1, beta=0, limit=3e3),
    ),
    "step": (
        {"gate": halves(lambda g, u: F.silu(g).clamp(max=2) * u.clamp(-2, 2))},
        Activation("swiglu_step", limit=2),
    ),
    "situ_in_float32": (
        {
            "gate": halves(
                lambda g, u: 3 * (g.float() / 3).tanh() * g.sigmoid() * 20 * (u.float() / 20).tanh()
            )
        },
        Activation("situ", alpha=3, beta=20),
    ),
    "ungated": ({"act": "relu2", "has_gate": False, "has_bias": True}, Activation("relu2")),
    "ungated_gelu": ({"act": "gelu", "has_gate": False}, Activation("gelu")),
    "ungated_unknown": ({"act": "mish", "has_gate": False}, None),
    "unknown": ({"act": "tanh", "is_transposed": True, "has_bias": True}, None),
    "only_the_gate_clamped": ({"gate": halves(lambda g, u: F.silu(g.clamp(max=50)) * u)}, None),
    "mixes_columns": ({"gate": halves(lambda g, u: F.rms_norm(F.silu(g) * u, [I]))}, None),
    "learned_and_still_one": ({"gate": learned}, None),
}


@pytest.mark.parametrize("name", GATES)
def test_a_gate_is_recognised_or_run_as_it_is(name):
    settings, expected = GATES[name]
    module, call = experts(**settings), inputs()
    assert_near(results(module, *call), reference(module, *call))
    assert activation_of(module) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["silu", "gpt_oss", "unknown"])
def test_on_a_gpu_with_no_synchronisation(name):
    module = experts(**GATES[name][0]).to("cuda", torch.bfloat16)
    module.limit = 100.0  # a value that rounds across a clamp has quite another gradient
    call = inputs(device="cuda", dtype=torch.bfloat16)
    expected = reference(module, *call)
    assert_near(results(module, *call), expected, BF16_LAYER)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.no_grad():
            out = module(*call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(out, expected["out"], BF16_LAYER)


def test_a_gate_is_probed_once_and_again_when_it_changes():
    calls = []
    module, call = experts(lambda self, z: calls.append(z) or clamped(self, z)), inputs()
    module(*call)
    calls.clear()
    module(*call)
    assert not calls
    module.limit = 0.5
    assert_near(results(module, *call), reference(module, *call))
    assert activation_of(module).limit == 0.5

    module = experts()
    module(*call)
    module.act_fn = torch.nn.ReLU()
    assert activation_of(module) == Activation("reglu")


def test_a_norm_after_each_expert():
    module, call = experts(), inputs()
    module.has_post_expert_norm = True
    module._apply_post_expert_norm = lambda y, ids: F.rms_norm(y, [H], eps=1e-6) * (1 + ids[:, None])
    assert_near(results(module, *call), reference(module, *call))


@pytest.mark.parametrize("name", ["silu", "unknown"])
def test_the_result_has_the_inputs_dtype(name):
    module, (x, ids, weights) = experts(**GATES[name][0]).bfloat16(), inputs(dtype=torch.bfloat16)
    expected = reference(module, x, ids, weights)["out"]
    wide = module(x.float(), ids, weights)
    with torch.autocast("cpu", torch.bfloat16):
        cast = copy.deepcopy(module).float()(x.float(), ids, weights)
    for out in (wide, cast):
        assert out.dtype == torch.float32
        assert_near(out, expected, BF16_LAYER)
    assert module(x[:0], ids[:0], weights[:0]).shape == (0, H)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [None, True])
def test_one_graph_holds_layers_with_different_gates(dynamic):
    torch.compiler.reset()
    layers = torch.nn.ModuleList(
        experts(**GATES[name][0]) for name in ("gpt_oss", "gpt_oss", "silu", "unknown")
    )
    layers[1].limit = 0.5

    def total(*call):
        return sum(layer(*call) for layer in layers)

    compiled, call = torch.compile(total, fullgraph=True, dynamic=dynamic, backend="aot_eager"), inputs()
    assert_near(results(layers, *call, compiled), results(layers, *call, total))


@pytest.mark.slow
def test_layers_share_a_graph_only_if_they_share_a_gate():
    torch.compiler.reset()
    counter, call = CompileCounter(), inputs()
    compiled = torch.compile(lambda layer: layer(*call), fullgraph=True, backend=counter)
    first = experts(
        lambda self, z: (
            self.act_fn(z[..., :I].clamp(max=self.limit)) * z[..., I:].clamp(-self.limit, self.limit)
        )
    )
    same, other_limit, other_function = (copy.deepcopy(first) for _ in range(3))
    other_limit.limit, other_function.act_fn = 0.5, torch.nn.Tanh()
    for layer, graphs in ((first, 1), (same, 1), (other_limit, 2), (other_function, 3)):
        assert_near(compiled(layer), reference(layer, *call)["out"])
        assert counter.frame_count == graphs


def fp8_experts(block=(128, 128), width=128, fp4=False, **options):
    """transformers' own module, with random codes and scales."""
    config = transformers.Qwen3MoeConfig(hidden_size=256, moe_intermediate_size=width, num_experts=E)
    config._experts_implementation, config.expert_dtype = "moiety", "fp4" if fp4 else "fp8"
    if "expert_dtype" in FP8Experts.__init__.__annotations__:
        options["expert_dtype"] = config.expert_dtype
    kind = use_experts_implementation(
        type("Experts", (FP8Experts,), {}), experts_interface=ALL_FP8_EXPERTS_FUNCTIONS
    )
    module = kind(config, block_size=block, **options)
    for name in ("gate_up_proj", "down_proj"):
        w, scale = getattr(module, name), getattr(module, name + "_scale_inv")
        w.data = (torch.randint(-128, 128, w.shape) if fp4 else torch.randn(w.shape)).to(w.dtype)
        scale.data = (2.0 ** torch.randint(-6, -3, scale.shape)).to(scale.dtype)
    return module


def fp8_reference(module, x, ids, weights):
    def values(name):
        w, scale = (getattr(module, key).detach().cpu() for key in (name, name + "_scale_inv"))
        if w.dtype == torch.int8:
            magnitudes, codes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), w.view(torch.uint8).long()
            w = torch.cat([magnitudes, -magnitudes])[torch.stack([codes % 16, codes // 16], -1).flatten(-2)]
        rows, columns = w.shape[1] // scale.shape[1], w.shape[2] // scale.shape[2]
        return w.double() * scale.float().repeat_interleave(rows, 1).repeat_interleave(columns, 2)

    x, ids, weights = x.cpu().double(), ids.cpu(), weights.cpu().double()
    each = module._apply_gate(x @ values("gate_up_proj").mT) @ values("down_proj").mT
    return torch.einsum("eth,tke,tk->th", each, F.one_hot(ids, E + 1)[..., :E].double(), weights)


FP8_KINDS = {
    "blocks": {},
    "e8m0_blocks": {"scale_fmt": "ue8m0"},
    "halves_under_a_block": {"width": 64},
    "whole_tensors_and_static": {"block": None, "activation_scheme": "static"},
    "mxfp8": {"block": (1, 32), "scale_fmt": "ue8m0"},
    "fp4": {"fp4": True, "scale_fmt": "ue8m0"},
    "fp4_with_float_scales": {"fp4": True},
}


@pytest.mark.parametrize("kind", FP8_KINDS)
def test_the_fp8_registry(kind):
    module, call = fp8_experts(**FP8_KINDS[kind]), inputs(hidden=256)
    assert_near(module(*call), fp8_reference(module, *call))


@pytest.mark.gpu
def test_fp8_experts_follow_the_model_to_a_gpu():
    module, call = fp8_experts(), inputs(200, 256, "cuda", torch.bfloat16)
    expected = fp8_reference(module, *call)
    module(*inputs(hidden=256))
    with torch.no_grad():
        assert_near(module.cuda()(*call), expected, FP8_LAYER)
        pack_experts(module)
        assert_near(module.cpu().cuda()(*call), expected, FP8_LAYER)


def test_fp8_experts_are_copied_again_when_they_change_and_can_be_packed():
    module, call = fp8_experts(), inputs(hidden=256)
    before = module(*call)
    with torch.no_grad():
        module.down_proj_scale_inv.mul_(2)
    assert torch.equal(module(*call), 2 * before)
    pack_experts(module)
    assert not list(module.parameters())
    assert torch.equal(module(*call), 2 * before)


def test_the_copy_of_fp8_experts_is_freed_with_its_source():
    """Offloading puts meta tensors in the parameters' place after each call."""
    module, call = fp8_experts(), inputs(hidden=256)
    expected, state = module(*call), copy.deepcopy(module.state_dict())
    copies = [weakref.ref(a) for a in vars(module).values() if isinstance(a, moiety.QuantizedWeights)]
    module.to("meta")
    assert [each() for each in copies] == [None, None]
    module.load_state_dict(state, assign=True)
    assert torch.equal(module(*call), expected)


@pytest.mark.slow
def test_fp8_experts_compile_before_any_eager_call():
    torch.compiler.reset()
    module, call = fp8_experts(), inputs(hidden=256)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_near(compiled(*call), fp8_reference(module, *call))
    module.down_proj_scale_inv.data = 2 * module.down_proj_scale_inv.data
    assert_near(compiled(*call), fp8_reference(module, *call))
    pack_experts(module)
    assert torch.equal(compiled(*call), module(*call))


def test_fp4_scales_that_would_be_rounded_are_refused():
    module = fp8_experts(fp4=True)
    module.down_proj_scale_inv.data.fill_(0.3)
    with raises(ValueError, "scales of FP4 experts|powers of two"):
        module(*inputs(hidden=256))


@pytest.mark.parametrize(
    ("family", "format"), [("qwen3_moe", "int4"), ("gpt_oss", "mxfp4"), ("mixtral", "fp8_block")]
)
def test_a_quantized_model_is_the_eager_model_of_the_rounded_weights(family, format):
    model, ids = families.build(family), torch.randint(families.VOCABULARY, (2, 9))
    rounded = copy.deepcopy(model)
    for module in families.experts_of(rounded):
        for w in (module.gate_up_proj, module.down_proj):
            view = w.requires_grad_(False).mT if module.is_transposed else w.requires_grad_(False)
            view.copy_(moiety.quantize(view, format).dequantize())
    expected = families.outputs_and_gradients(rounded, "eager", ids)

    quantize_experts(model, format)
    assert all(parameter.ndim < 3 for parameter in model.parameters())
    assert_near(model(ids).logits, expected["output"])
    assert_near(families.outputs_and_gradients(model, "moiety", ids), expected, 5 * FP32)


def quantized(family="qwen3_moe"):
    model = families.build(family)
    quantize_experts(model, "int8")
    return model


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize(("changed", "saved"), [("", ""), ("", "model"), ("model.layers.1", "")])
def test_no_checkpoint_is_written_without_the_experts(tmp_path, family, changed, saved):
    model = families.build(family)
    quantize_experts(model.get_submodule(changed), "int8")
    with raises((AttributeError, TypeError), "quantized by Moiety|save_pretrained cannot write them"):
        model.get_submodule(saved).save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def test_a_refused_save_leaves_an_earlier_checkpoint_as_it_was(tmp_path):
    model = families.build("qwen3_moe")
    model.save_pretrained(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    quantize_experts(model, "int8")
    model.resize_token_embeddings(80, mean_resizing=False)
    for each in (model, model.model, copy.deepcopy(model)):
        with raises(TypeError, "save_pretrained cannot write them"):
            each.save_pretrained(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_wrapper_that_saves_only_an_adapter_still_can():
    """As PEFT's does."""

    class Adapted(torch.nn.ModuleDict):
        def save_pretrained(self):
            return [name for name in self.state_dict() if name.startswith("adapter")]

    model = Adapted({"base": families.build("qwen3_moe"), "adapter": torch.nn.Linear(2, 2, bias=False)})
    quantize_experts(model, "int8")
    assert model.save_pretrained() == ["adapter.weight"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_lora_adapter_trains_through_quantized_experts_and_is_saved(tmp_path, wrapped):
    peft = pytest.importorskip("peft")
    model, ids = quantized(), torch.randint(families.VOCABULARY, (2, 9))
    restored, config = copy.deepcopy(model), peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
    if wrapped:
        model = peft.get_peft_model(model, config)
    else:
        model.add_adapter(config)

    before = model(ids, labels=ids).loss
    before.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    assert model(ids, labels=ids).loss < before

    model.save_pretrained(tmp_path)
    restored.load_adapter(str(tmp_path))
    assert torch.equal(restored(ids).logits, model(ids).logits)


def test_copies_pickles_and_state_dicts_hold_the_quantized_experts(tmp_path):
    model, other, ids = quantized(), quantized(), torch.randint(families.VOCABULARY, (2, 9))
    torch.save([model, model.state_dict()], tmp_path / "saved")
    whole, state = torch.load(tmp_path / "saved", weights_only=False)
    other.load_state_dict(state)
    for each in (whole, other, copy.deepcopy(model).to("cpu", torch.float32)):
        assert torch.equal(each(ids).logits, model(ids).logits)

    narrow = families.build("qwen3_moe", moe_intermediate_size=16)
    quantize_experts(narrow, "int8")
    with raises(ValueError, "expected experts of shape (4, 32, 64)|(4, 64, 64)"):
        narrow.load_state_dict(state)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_another_implementation_is_told_why_it_cannot_run_them(implementation):
    model = quantized()
    model.set_experts_implementation(implementation)
    with raises((AttributeError, TypeError), 'only experts_implementation="moiety" runs them'):
        model(torch.ones(1, 2, dtype=torch.long))


def test_what_cannot_be_quantized_is_named_and_left_as_it_was():
    with raises(ValueError, "quantize_experts: Linear has no module of transformers' experts interface"):
        quantize_experts(torch.nn.Linear(2, 2), "int4")
    model = families.build("qwen3_moe")
    names = list(model.state_dict())
    with raises(ValueError, "int3"):
        quantize_experts(model, "int3")
    with raises(ValueError, "pack_experts|not quantized"):
        pack_experts(model)
    with raises(ValueError, "offloaded or not loaded"):
        quantize_experts(model.to("meta"), "int4")
    assert list(model.state_dict()) == names
    assert model.config._experts_implementation == "eager"


def test_gradient_checkpointing_from_the_first_call():
    model, ids = families.build("gpt_oss").train(), torch.randint(families.VOCABULARY, (2, 9))
    expected = families.outputs_and_gradients(model, "eager", ids)
    model.gradient_checkpointing_enable()
    assert_near(families.outputs_and_gradients(model, "moiety", ids), expected, 5 * FP32)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_model_in_a_cuda_graph():
    torch.compiler.reset()
    model = families.build("qwen3_moe", num_hidden_layers=1).to("cuda", torch.bfloat16)
    model.set_experts_implementation("moiety")
    block = model.model.layers[0].mlp.experts
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    with torch.no_grad():
        for _ in range(4):  # warm, record and replay
            call = inputs(1, device="cuda", dtype=torch.bfloat16)
            assert torch.equal(compiled(*call), block(*call))


def test_the_manuals_examples(tmp_path):
    model, ids = families.build("qwen3_moe"), torch.randint(families.VOCABULARY, (1, 5))
    model.save_pretrained(tmp_path)
    page = Path(__file__).parents[2] / "docs/transformers.md"
    load, *others = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    names = {"name": tmp_path}
    exec(load, names)
    assert names["model"].config._experts_implementation == "moiety"
    assert torch.equal(*(m.generate(ids, max_new_tokens=8, do_sample=False) for m in (names["model"], model)))
    for example in others:
        exec(example, names)
    assert "int4" in repr(names["model"])
