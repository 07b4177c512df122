"""Blocks whose router Moiety knows run as one layer."""

import copy

import pytest
import torch
from support import families
from support.experts import BF16_LAYER, FP32, assert_near

from moiety import _dispatch
from moiety.transformers import quantize_experts

GROUPED = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
ROUTERS = [
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("qwen3_moe", {"norm_topk_prob": False}),
    ("qwen2_moe", {}),
    ("mixtral", {}),
    ("granitemoe", {}),
    ("minimax_m2", {}),
    ("deepseek_v3", GROUPED),
    ("glm4_moe", GROUPED | {"norm_topk_prob": False, "routed_scaling_factor": 1.5}),
]


@pytest.fixture
def calls(monkeypatch):
    """The names of the operations that ran."""
    names, call = [], _dispatch.call
    monkeypatch.setattr(_dispatch, "call", lambda name, *more: names.append(name) or call(name, *more))
    return names


def build(family="qwen3_moe", **settings):
    model = families.build(family, **settings)
    for name, bias in model.named_buffers():
        if name.endswith("correction_bias"):
            bias.normal_(0, 0.3)
    model.set_experts_implementation("moiety")
    return model, torch.randint(3, families.VOCABULARY, (2, 9))


def eager(model):
    other = copy.deepcopy(model)
    other.set_experts_implementation("eager")
    return other


@pytest.mark.parametrize(("family", "settings"), ROUTERS, ids=str)
def test_a_known_router_runs_in_the_layer(calls, family, settings):
    model, ids = build(family, **settings)
    expected = families.outputs_and_gradients(eager(model), "eager", ids)
    assert_near(families.outputs_and_gradients(model, "moiety", ids), expected, 10 * FP32)
    assert "MoE" in calls and "fused_moe" not in calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_router_runs_beside_quantized_experts_in_16_bits(calls, dtype):
    model, _ = build("deepseek_v3", num_hidden_layers=1, **GROUPED)
    quantize_experts(model.to(dtype), "int4")
    block, x = model.model.layers[0].mlp, torch.randn(2, 9, 64, dtype=dtype)
    block.gate.float()

    def results():
        out = block(given := x.clone().requires_grad_())
        dx, drouter = torch.autograd.grad(out, [given, block.gate.weight], x)
        with torch.no_grad():
            return {"out": out.detach(), "dx": dx, "drouter": drouter, "inference": block(x)}

    fused = results()
    assert "MoE" in calls and "fused_moe" not in calls
    block.experts.register_forward_hook(lambda *_: None)  # so that the model's own router runs
    assert_near(fused, results(), BF16_LAYER)


@pytest.mark.parametrize("family", ["qwen3_moe", "minimax_m2"])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_auxiliary_loss_and_its_gradients(calls, family, checkpoints):
    model, ids = build(family, router_aux_loss_coef=1.0)
    before, results = model(ids).logits, []
    for each in (model, eager(model)):
        if checkpoints:
            each.train().gradient_checkpointing_enable()
        out = each(ids, labels=ids, output_router_logits=True, use_cache=False)
        out.loss.backward()
        gradients = {name: p.grad for name, p in each.named_parameters()}
        results.append(gradients | {"aux": out.aux_loss, "router": torch.stack(out.router_logits)})
    assert_near(*results, 10 * FP32)
    assert torch.equal(model.eval()(ids).logits, before) and "fused_moe" not in calls


def reversed_choice(router, x):
    logits, weights, ids = type(router).forward(router, x)
    return logits, weights, 3 - ids


def negate_in_its_class(block, patch):
    own = type(block.gate).forward
    patch.setattr(type(block.gate), "forward", lambda router, x: own(router, -x))


def halved(module, arguments, out):
    return out / 2


CHANGES = {
    "router's hook": lambda block, patch: block.gate.register_forward_hook(
        lambda m, x, out: reversed_choice(m, *x)
    ),
    "router's pre-hook": lambda block, patch: block.gate.register_forward_pre_hook(lambda m, x: -x[0]),
    "router's forward": lambda block, patch: setattr(
        block.gate, "forward", reversed_choice.__get__(block.gate)
    ),
    "router's class": negate_in_its_class,
    "router's weight": lambda block, patch: torch.nn.utils.parametrize.register_parametrization(
        block.gate, "weight", torch.nn.ReLU()
    ),
    "top_k": lambda block, patch: setattr(block.gate, "top_k", 1),
    "experts' hook": lambda block, patch: block.experts.register_forward_hook(halved),
    "activation": lambda block, patch: setattr(block.experts, "act_fn", torch.nn.Tanh()),
    "jitter": lambda block, patch: setattr(block.train(), "jitter_noise", 0.5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_block_takes_effect(monkeypatch, name):
    model, _ = build("mixtral", num_hidden_layers=1)
    block, x = model.model.layers[0].mlp, torch.randn(2, 9, 64)
    before, results = block(x), []
    CHANGES[name](block, monkeypatch)
    for implementation in ("moiety", "eager"):
        model.set_experts_implementation(implementation)
        torch.manual_seed(1)
        results.append(block(x.clone()))
    assert_near(*results)
    assert (results[0] - before).norm() > 0.1 * before.norm()


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, "int4"])
def test_a_block_compiles_whole(format):
    torch.compiler.reset()
    model, _ = build("deepseek_v3", num_hidden_layers=1, **GROUPED)
    if format:
        quantize_experts(model, format)
    graphs, block, x = [], model.model.layers[0].mlp, torch.randn(2, 9, 64)
    compiled = torch.compile(block, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_near(compiled(x), block(x))
    assert "topk" not in graphs[0].code


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_a_block_on_a_gpu(family, tokens):
    """The logits are float32, so bfloat16 takes the experts that float32 does."""
    model, _ = build(family, num_hidden_layers=1)
    reference = eager(model.bfloat16()).float().model.layers[0].mlp
    x = torch.randn(1, tokens, 64).bfloat16()
    with torch.no_grad():
        assert_near(model.cuda().model.layers[0].mlp(x.cuda()).cpu(), reference(x.float()), BF16_LAYER)
