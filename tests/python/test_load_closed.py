"""`load_layer` computes what the config and the tensors say, or refuses. It never leaves a part out."""

import json
import sys

import pytest
import torch
from support.arrays import BF16, FP16
from support.backends import every_device
from support.checkpoints import E
from support.compare import assert_layer_close, raises
from support.folders import BLOCK, CONFIG, HIDDEN, SHAPES, WIDTH, others, per_expert, plain, random, write

import moiety
from moiety._checkpoint import families
from moiety._cli import main
from moiety.measure import Roofline

BIAS = {BLOCK + "gate.e_score_correction_bias": torch.tensor([0.0, 0.5, -0.5])}
DEEPSEEK = {"model_type": "deepseek_v3", "n_group": 1}
NEW = {"model_type": "new", "hidden_act": "silu"}


def shared_expert(name="shared_experts"):
    return {f"{BLOCK}{name}.{projection}.weight": random(*shape) for projection, shape in SHAPES.items()}


@pytest.mark.parametrize(
    ("key", "value", "of_the_experts"),
    [
        ("expert_output_scale", 0.5, True),
        ("moe_clamp_per_layer", [0, 4], True),
        ("activation_clamp_value", 7.0, True),
        ("mlp_output_softcap", 30, True),
        ("glu_linear_offset", 1, True),
        ("moe_apply_router_weight_on_input", True, True),
        ("zero_expert_type", "constant", True),
        ("limit_after_act", False, True),
        ("clamp_value", 7, True),
        ("mlp_multipliers", [0.5, 2], True),
        ("ffn_output_scale", 0.5, True),
        ("gate_up_interleaved", True, True),
        ("gating_temperature", 2.0, False),
        ("router_temperature", 2.0, False),
        ("moe_router_pre_softmax", True, False),
        ("shared_expert_scale", 0.5, False),
        ("renormalize_weights", False, False),
    ],
)
def test_a_key_that_may_change_the_block(tmp_path, key, value, of_the_experts):
    write(tmp_path, plain(), **{key: value})
    for experts_only in (False, True)[: 1 + of_the_experts]:
        with raises(ValueError, f"sets {key} to {json.dumps(value)}|ignore_keys=['{key}']"):
            moiety.load_layer(tmp_path, experts_only=experts_only)
    assert (
        len(
            moiety.load_layer(
                tmp_path, experts_only=not of_the_experts, ignore_keys=[key] * of_the_experts
            ).w1
        )
        == E
    )


@pytest.mark.parametrize(
    ("key", "value"), [("gate_type", "sigmoid"), ("normalize_gate_weights", False), ("capacity_factor", 1.25)]
)
def test_a_key_that_may_be_a_new_familys_routers(tmp_path, key, value):
    write(tmp_path, plain(), **NEW, scoring_func="softmax", **{key: value})
    with raises(ValueError, f"ignore_keys=['{key}']"):
        moiety.load_layer(tmp_path)
    assert len(moiety.load_layer(tmp_path, experts_only=True).w1) == E


def test_keys_that_do_not(tmp_path):
    harmless = {
        "router_aux_loss_coef": 0.01,
        "moe_layer_freq": [0, 1],
        "moe_layers_enum": "1",
        "moe_router_dtype": "float32",
        "moe_capacity": [64, 64],
        "moe_gate": "topk",
        "expert_dtype": "fp4",
        "expert_intermediate_size": WIDTH,
        "index_topk": 2048,
        "top_k": 50,
        "rescale_prenorm_residual": True,
        "final_logit_softcapping": 30.0,
        "moe_drop_tokens": False,
        "expert_output_scale": 1.0,
        "expert_clamp_list": [0, 0],
    }
    tensors, x = plain(), torch.randn(5, HIDDEN).to(BF16)
    expected = moiety.load_layer(write(tmp_path, tensors))(x)
    assert torch.equal(moiety.load_layer(write(tmp_path, tensors, **harmless))(x), expected)


@pytest.mark.parametrize(
    ("name", "of_the_experts"),
    [
        (BLOCK + "experts.post_expert_norm.weight", True),
        (BLOCK + "experts.1.norm.weight", True),
        (BLOCK + "experts.scale", True),
        (BLOCK + "act_fn.weight", True),
        (BLOCK + "expert_output_norm.weight", True),
        (BLOCK + "gate.temperature", False),
        (BLOCK + "shared_experts.norm.weight", False),
        ("model.layers.1.moe.router.offset", False),
        ("model.layers.1.residual_mlp.w1.weight", False),
    ],
)
def test_a_tensor_that_has_no_place(tmp_path, name, of_the_experts):
    write(tmp_path, plain() | shared_expert() | {name: random(HIDDEN)})
    for experts_only in (False, True)[: 1 + of_the_experts]:
        with raises(ValueError, f"the block has {name}, which Moiety does not know"):
            moiety.load_layer(tmp_path, experts_only=experts_only)
    assert of_the_experts or len(moiety.load_layer(tmp_path, experts_only=True).w1) == E


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({"model_type": "mixtral", "norm_topk_prob": False}, {"renormalize": False}),
        ({"model_type": "deepseek_v2", "norm_topk_prob": True}, {"renormalize": True}),
        ({"scoring_func": "sigmoid", "route_scale": 3}, {"score": "sigmoid", "scale": 3}),
        ({"n_group": 3, "topk_group": 2}, {"groups": 3, "top_groups": 2}),
        ({"n_group": 3, "topk_group": 2, "use_grouped_topk": False}, {"groups": 1}),
        (
            {"model_type": "minimax_m3_vl", "use_routing_bias": False, "swiglu_limit": 5},
            {"activation": moiety.Activation("swiglu", alpha=1.702, beta=1, limit=5)},
        ),
    ],
)
def test_the_config_wins_over_the_family(tmp_path, config, settings):
    layer = moiety.load_layer(write(tmp_path, plain(), **config))
    assert {name: getattr(layer, name) for name in settings} == settings


@pytest.mark.parametrize("installed", [True, False])
def test_a_familys_defaults_need_no_transformers(tmp_path, monkeypatch, installed):
    if not installed:
        monkeypatch.setitem(sys.modules, "transformers", None)
    families.defaults.cache_clear()
    assert moiety.load_layer(write(tmp_path, plain() | BIAS, **DEEPSEEK)).scale == 2.5
    assert moiety.load_layer(write(tmp_path, plain(), **NEW, scoring_func="softmax")).scale == 1


def test_a_new_family_takes_its_defaults_from_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")

    class NewerConfig(transformers.PreTrainedConfig):
        model_type = "newer"

        def __init__(self, **settings):
            super().__init__(
                **{"scoring_func": "sigmoid", "route_scale": 4.0, "hidden_act": "relu"} | settings
            )

    transformers.AutoConfig.register("newer", NewerConfig, exist_ok=True)
    layer = moiety.load_layer(write(tmp_path, plain(), model_type="newer"))
    assert (layer.score, layer.scale, layer.activation.kind) == ("sigmoid", 4, "reglu")


@pytest.mark.parametrize("experts_only", [False, True])
def test_a_new_familys_activation_is_not_guessed(tmp_path, experts_only):
    write(tmp_path, plain(), model_type="new", scoring_func="softmax")
    with raises(ValueError, "cannot tell the activation of the model_type new|pass activation="):
        moiety.load_layer(tmp_path, experts_only=experts_only)
    assert moiety.load_layer(tmp_path, experts_only=experts_only, activation="geglu").activation == "geglu"


def test_an_activation_given_by_name_keeps_the_checkpoints_order_of_rows(tmp_path):
    stacks = {"gate_up_proj": (2 * WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
    tensors = others() | {BLOCK + "gate.bias": random(E)}
    for projection, shape in stacks.items():
        tensors |= per_expert(projection, {"weight": random(E, *shape), "bias": random(E, shape[0])})
    write(tmp_path, tensors, model_type="gpt_oss")
    named, whole = (moiety.load_layer(tmp_path, activation=a) for a in ("geglu", moiety.Activation("geglu")))
    assert named.activation == moiety.Activation("geglu", layout="interleaved")
    assert whole.activation == moiety.Activation("geglu")


def test_a_composed_block_follows_the_router_that_it_was_given(tmp_path):
    write(tmp_path, plain() | BIAS, model_type="kolibri1")
    router, x = random(E, HIDDEN), torch.randn(9, HIDDEN).to(BF16)
    layer = moiety.load_layer(tmp_path, router_weight=router)
    router.data.neg_()
    assert torch.equal(layer(x), layer(x, x.float() @ router.float().T))


def test_where_a_bias_belongs_is_not_guessed(tmp_path):
    write(tmp_path, plain() | BIAS, **NEW)
    with raises(ValueError, "cannot tell how the model_type new uses|e_score_correction_bias"):
        moiety.load_layer(tmp_path, score="sigmoid")
    with raises(ValueError, "cannot tell how the model_type qwen3_moe uses"):
        moiety.load_layer(write(tmp_path, plain() | BIAS))
    layer = moiety.load_layer(write(tmp_path, plain() | BIAS, **NEW, scoring_func="sigmoid"))
    assert layer.selection_bias.tolist() == [0, 0.5, -0.5]

    tensors, config = (
        plain() | {BLOCK + "gate.bias": random(E)},
        NEW | {"scoring_func": "sigmoid"},
    )
    with raises(ValueError, "gate.bias is a selection bias or the logits'"):
        moiety.load_layer(write(tmp_path, tensors, **config))
    layer = moiety.load_layer(write(tmp_path, tensors, **config, topk_method="noaux_tc"))
    assert layer.router_bias is None and torch.equal(
        layer.selection_bias, tensors[BLOCK + "gate.bias"].float()
    )


@every_device
def test_a_bias_on_the_logits(backend, tmp_path):
    tensors, x = plain() | BIAS, torch.randn(50, HIDDEN).to(BF16).to(backend.device)
    write(tmp_path, tensors, model_type="kolibri1", norm_topk_prob=False)
    logits = x.double().cpu() @ tensors[BLOCK + "gate.weight"].double().T
    ids = (logits + BIAS[BLOCK + "gate.e_score_correction_bias"]).topk(2).indices
    routing = {"ids": ids.to(x.device), "weights": logits.gather(1, ids).sigmoid().float().to(x.device)}
    expected = moiety.load_layer(tmp_path, device=backend.device, experts_only=True)(x, **routing)
    assert_layer_close(moiety.load_layer(tmp_path, device=backend.device)(x), expected.double().cpu())


def test_limits_under_bailings_names(tmp_path):
    limits = {"expert_swiglu_limit_list": [0, 4], "share_expert_swiglu_limit_list": [0, 5]}
    write(tmp_path, plain() | BIAS | shared_expert(), **limits, model_type="bailing_hybrid", n_group=1)
    assert moiety.load_layer(tmp_path, experts_only=True).activation == moiety.Activation(
        "swiglu_step", limit=4
    )
    layer = moiety.load_layer(tmp_path)
    assert (layer.activation.limit, layer.expert_activation[:, 2].tolist()) == (5, [4] * E)


@pytest.mark.parametrize("label", [None, "float8_e4m3fn"])
@pytest.mark.parametrize("dtype", [FP16, BF16, torch.float32])
def test_without_a_dtype_no_weight_is_rounded(tmp_path, dtype, label):
    tensors = {name: torch.randn(tensor.shape).to(dtype) for name, tensor in plain().items()}
    layer = moiety.load_layer(write(tmp_path, tensors, torch_dtype=label))
    assert layer.dtype == dtype and torch.equal(layer.w2[1], tensors[BLOCK + "experts.1.down_proj.weight"])


@every_device
def test_a_float32_router_is_not_rounded(backend, tmp_path):
    """Its rows differ by less than bfloat16 can tell."""
    router = random(1, HIDDEN).float() * (1 + 1e-3 * torch.randn(E, HIDDEN))
    gate = {BLOCK + "shared_expert_gate.weight": torch.randn(1, HIDDEN) / 16}
    write(tmp_path, plain() | {BLOCK + "gate.weight": router} | shared_expert() | gate, num_experts_per_tok=1)
    layer, x = moiety.load_layer(tmp_path, device=backend.device), torch.randn(64, HIDDEN).to(BF16)
    assert torch.equal(layer.router_weight.cpu(), router) and layer.shared.gate.dtype == torch.float32

    logits = x.double() @ router.double().T
    best = logits.topk(2).values
    x, logits = (each[best[:, 0] - best[:, 1] > 1e-4].to(backend.device) for each in (x, logits.float()))
    assert_layer_close(layer(x), layer(x, logits).double().cpu())


def test_a_router_that_narrows_exactly_takes_the_layers_dtype(tmp_path):
    write(tmp_path, plain() | {BLOCK + "gate.weight": random(E, HIDDEN).float()})
    assert moiety.load_layer(tmp_path).router_weight.dtype == BF16


@pytest.mark.parametrize("name", ["experts.{projection}.{expert}", "experts.{projection}s.{expert}"])
def test_the_experts_number_after_the_projection(tmp_path, name):
    stacks = {projection: random(E, *shape) for projection, shape in SHAPES.items()}
    tensors = {
        f"{BLOCK}{name.format(projection=projection, expert=expert)}.weight": stack[expert]
        for projection, stack in stacks.items()
        for expert in range(E)
    }
    assert torch.equal(moiety.load_layer(write(tmp_path, others() | tensors)).w2, stacks["down_proj"])


def test_gpt_oss_with_its_gates_and_ups_apart_is_not_interleaved(tmp_path):
    tensors = plain() | {BLOCK + "gate.bias": random(E)}
    for projection, (rows, _) in SHAPES.items():
        tensors |= per_expert(projection, {"bias": random(E, rows)})
    layer = moiety.load_layer(write(tmp_path, tensors, model_type="gpt_oss"))
    assert layer.activation == moiety.Activation("swiglu", alpha=1.702, beta=1, limit=7, layout="gate_up")


def test_a_gate_that_the_family_has_must_be_there(tmp_path):
    with raises(ValueError, "shared_expert_gate.weight is missing"):
        moiety.load_layer(write(tmp_path, plain() | shared_expert(), model_type="qwen3_next"))


LATENT = {"model_type": "kimi_linear", "routed_expert_hidden_size": HIDDEN, "hidden_size": 64}


def latent():
    """Kimi-K3's names."""
    shapes = {"gate": (E, 64), "routed_expert_down_proj": (HIDDEN, 64), "routed_expert_up_proj": (64, HIDDEN)}
    tensors = plain() | BIAS | {f"{BLOCK}{name}.weight": random(*shape) for name, shape in shapes.items()}
    return tensors | {BLOCK + "routed_expert_norm.weight": torch.rand(HIDDEN) + 0.5}


@every_device
def test_a_latent_block_with_a_norm(backend, tmp_path):
    tensors, x = latent(), torch.randn(5, 64)
    write(tmp_path, tensors, **LATENT, latent_moe_use_norm=True, rms_norm_eps=0.5, torch_dtype="float32")
    gate, down, norm, up = (
        tensors[f"{BLOCK}{name}.weight"].float()
        for name in ("gate", "routed_expert_down_proj", "routed_expert_norm", "routed_expert_up_proj")
    )
    ids, weights = moiety.route(x @ gate.T, 2, score="sigmoid", bias=next(iter(BIAS.values())), scale=2.446)
    inner = moiety.load_layer(tmp_path, experts_only=True)(x @ down.T, ids=ids, weights=weights)
    expected = (inner * (inner.square().mean(1, keepdim=True) + 0.5).rsqrt() * norm) @ up.T
    layer = moiety.load_layer(tmp_path, device=backend.device)
    assert (layer(x.to(backend.device)).cpu() - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(
    ("settings", "call", "words"),
    [
        ({"batch_invariant": True}, {}, "batch_invariant cannot hold"),
        ({"max_sms": 4}, {}, "max_sms cannot hold"),
        ({"expert_parallel": (0, 2)}, {}, "would not sum"),
        ({"score": "tanh"}, {}, "score"),
        ({}, {"x": torch.ones(5, 64)}, "x is torch.float32 [5, 64]; expected torch.bfloat16 [T, 64]"),
        ({}, {"logits": torch.ones(5, 4)}, "logits has shape [5, 4]; expected [5, 3]"),
        ({}, {"ids": torch.zeros(5, 2, dtype=torch.int32)}, "expected logits, nothing, or ids and weights"),
        ({}, {"out": torch.ones(2, 5, 64)}, "out has shape"),
    ],
)
def test_what_a_composed_block_refuses(tmp_path, settings, call, words):
    write(tmp_path, latent(), **LATENT, latent_moe_use_norm=True)
    with raises(ValueError, words):
        moiety.load_layer(tmp_path, **settings)(**{"x": random(5, 64)} | call)


def test_bench_takes_experts_that_have_a_norm_each(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Roofline, "measure", lambda machine, dtype: Roofline(1e12, 1e12, dtype))
    write(
        tmp_path,
        plain() | {BLOCK + "experts.post_expert_norm.weight": random(HIDDEN)},
        model_type="muse_spark",
    )
    assert main(["bench", "--checkpoint", str(tmp_path), "--tokens", "2", "--device", "cpu", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["model"]["top_k"] == CONFIG["num_experts_per_tok"]
