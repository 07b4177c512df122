"""Static scales, fast accumulation, and an FP8 x in a layer object."""

import pytest
import torch
from support import oracle
from support.arrays import BF16, FP16, FP32, integers, offsets_of, powers_of_two
from support.backends import every_device, gemm_kernels
from support.calls import random_layer, random_moe
from support.card import CARD
from support.compare import assert_exact, assert_layer_close, raises
from support.formats import E4M3

import moiety

SIZE, TOKENS = 128, 20  # more than a small batch


def has_fp8(backend):
    return backend.device == "cuda" and CARD.architecture >= 89


def identity_layer(device):
    """Each product passes its rows on, but for how it quantizes them."""
    w = moiety.quantize(448 * torch.eye(SIZE, dtype=BF16)[None].to(device), "fp8")
    return {
        "x": torch.tensor([1.0, 2] * (SIZE // 2), dtype=BF16).repeat(TOKENS, 1).to(device),
        "w1": moiety.QuantizedWeights.from_fp8(torch.eye(SIZE).to(E4M3)[None], torch.ones(1)).to(device),
        "w2": w,
        "ids": torch.zeros(TOKENS, 1, dtype=torch.int32).to(device),
        "weights": torch.full((TOKENS, 1), 1 / 448).to(device),
        "activation": "identity",
    }


def as_object(call, **settings):
    layer = moiety.MoE(
        call["w1"], call["w2"], call["ids"].shape[1], activation=call["activation"], **settings
    )
    return layer, {name: call[name] for name in ("x", "ids", "weights")}


def quantized(tensors, format, names=("w1", "w2")):
    """Twice: with those weights quantized, and with their values."""
    weights = {name: moiety.quantize(tensors[name], format) for name in names}
    return tensors | weights, tensors | {n: w.dequantize().view(tensors[n].shape) for n, w in weights.items()}


@pytest.mark.parametrize("where", ["number", "host", "device"])
@pytest.mark.parametrize("name", ["x_scale", "hidden_scale"])
@pytest.mark.parametrize("tokens", [1, TOKENS])
@every_device
def test_a_static_scale_clips_on_every_device(backend, name, where, tokens):
    call = identity_layer(backend.device)
    call |= {name: call[name][:tokens] for name in ("x", "ids", "weights")}
    value = 1 / 256  # which reaches 1.75
    scale = {"number": value, "host": torch.tensor(value), "device": torch.tensor([value]).to(backend.device)}
    expected = call["x"].clamp(max=1.75)
    assert_exact(backend.fused_moe(**call), call["x"])
    assert_exact(backend.fused_moe(**call, **{name: scale[where]}), expected)
    layer, batch = as_object(call, **{name: scale[where]})
    assert_exact(layer(**batch), expected)
    assert_exact(sum(layer.shard(tensor_parallel=(i, 2))(**batch) for i in range(2)), expected)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("format", ["fp8_channel", "fp8_block"])
@every_device
def test_static_scales_that_fit_a_gated_layer(backend, format, fast):
    call, plain = quantized(random_layer(backend.device, hidden=256, width=144, dtype=BF16), format)
    out = backend.fused_moe(**call, x_scale=1 / 64, hidden_scale=1 / 16, fast_accumulation=fast)
    expected = oracle.fused_moe(**plain).to(out.device)
    assert (out - expected).norm() / expected.norm() < 6e-2


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("columns", [128, 72])
@every_device
def test_a_static_scale_rounds_rows_to_fp8(backend, dtype, columns):
    x = (3 * torch.randn(TOKENS, columns)).to(backend.device, dtype)
    w = moiety.QuantizedWeights.from_fp8(torch.eye(columns).to(E4M3)[None], torch.ones(1)).to(backend.device)
    out = moiety.grouped_gemm(x, w, offsets_of([TOKENS], backend.device), x_scale=1 / 64)
    assert_exact(out, (x.float() * 64).clamp(-448, 448).to(E4M3).to(dtype) / 64)


@pytest.mark.parametrize("name", ["x_scale", "hidden_scale"])
@every_device
def test_a_shared_expert_has_static_scales_of_its_own(backend, name):
    call = identity_layer(backend.device)
    layer, batch = as_object(call, shared=moiety.SharedExpert(call["w1"], call["w1"], **{name: 1 / 256}))
    assert_exact(layer(**batch), call["x"] + call["x"].clamp(max=1.75))


@every_device
def test_fast_accumulation_keeps_small_sums_exact(backend):
    x, w, offsets = (
        integers(200, 256, bound=2),
        integers(2, 64, 256, bound=2),
        offsets_of([130, 70], backend.device),
    )
    call = {"x": x.to(backend.device, E4M3), "w": w.to(backend.device, E4M3), "offsets": offsets}
    expected = oracle.grouped_gemm(x.to(backend.device), w.to(backend.device), offsets)
    assert_exact(backend.grouped_gemm(**call, fast_accumulation=True, out_dtype=FP32), expected)


@pytest.mark.gpu
def test_fast_accumulation_reaches_the_planner():
    if CARD.architecture != 90:
        pytest.skip("needs wgmma")
    call = identity_layer("cuda")
    for fast in (False, True):
        layer, batch = as_object(call, fast_accumulation=fast)
        gemm = call["x"], call["w1"], offsets_of([TOKENS], "cuda")
        for plan in (
            moiety.explain(moiety.grouped_gemm, *gemm, fast_accumulation=fast),
            moiety.explain(moiety.fused_moe, **call, fast_accumulation=fast),
            moiety.explain(layer, **batch),
        ):
            for kernel in gemm_kernels(plan):
                assert fast != any(tactic.refused == "needs fast accumulation" for tactic in kernel.tactics)


@every_device
def test_fast_accumulation_changes_nothing_for_other_weights(backend):
    call = random_layer(backend.device)
    assert_exact(backend.fused_moe(**call, fast_accumulation=True), backend.fused_moe(**call))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@every_device
def test_an_fp8_x_with_a_plain_w2(backend, dtype):
    call, plain = quantized(
        random_layer(backend.device, hidden=144, width=80, dtype=dtype), "fp8_block", ["w1"]
    )
    x = call["x"].to(E4M3)
    assert moiety.fused_moe(**call | {"x": x}).dtype == BF16
    out = backend.fused_moe(**call | {"x": x}, x_scale=0.5, out_dtype=BF16)
    assert_layer_close(out, oracle.fused_moe(**plain | {"x": x.float() / 2}))


@pytest.mark.parametrize("cap", [None, 60_000])
@every_device
def test_a_layer_object_takes_an_fp8_x(backend, cap):
    settings = random_moe(backend.device, hidden=144, width=80, shared_width=96, dtype=BF16)
    del settings["router_weight"], settings["shared"]["gate"]
    call, plain = quantized(settings, "fp8_block", ["w1"])
    shared, plain["shared"] = quantized(settings["shared"], "mxfp4")
    layer = moiety.MoE(
        **call | {"shared": moiety.SharedExpert(**shared)}, x_scale=0.25, max_workspace_bytes=cap
    )
    x, logits = torch.randn(70, 144).to(backend.device, E4M3), torch.randn(70, 6).to(backend.device)
    scale = powers_of_two(70, 1).to(backend.device)
    assert (moiety.explain(layer, x, logits).chunks > 1) == (cap is not None)
    out = layer(x, logits, x_scale=scale)
    assert out.dtype == BF16
    assert_layer_close(out, oracle.moe(x.float() * scale, logits=logits, **plain))
    assert_layer_close(layer(x, logits), oracle.moe(x.float() / 4, logits=logits, **plain))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, "router_weight cannot read|logits, or ids"),
        ({"router_weight": None}, "shared.gate cannot read"),
        ({"router_weight": None, "gate": None}, "shared.w1 cannot read|a quantized shared.w1"),
        ({"w1": torch.zeros(6, 144, 136, dtype=BF16)}, "w1 has dtype bfloat16"),
    ],
)
def test_an_fp8_x_needs_quantized_readers(change, words):
    settings = quantized(random_moe("cpu", dtype=BF16), "fp8")[0] | change
    shared = moiety.SharedExpert(**settings["shared"])
    settings["shared"] = shared._replace(gate=settings.pop("gate", shared.gate))
    logits = torch.zeros(2, 6) if change else None
    with raises(TypeError, f"x has dtype float8_e4m3fn|{words}"):
        moiety.MoE(**settings)(torch.zeros(2, 136).to(E4M3), logits)


def test_a_calls_x_scale_is_for_an_fp8_x():
    layer, batch = as_object(identity_layer("cpu"))
    with raises(ValueError, "x_scale is given, but x has dtype bfloat16|the layer's settings"):
        layer(**batch, x_scale=1.0)


@pytest.mark.parametrize("name", ["x_scale", "hidden_scale"])
@pytest.mark.parametrize("value", [0, -1, 1e-40, torch.inf, torch.nan])
def test_a_static_scale_must_be_positive_and_finite(name, value):
    call = identity_layer("cpu")
    with raises(ValueError, f"{name} is |expected a positive, finite"):
        moiety.fused_moe(**call, **{name: value})
    with raises(ValueError, f"{name} is |expected a positive, finite"):
        as_object(call, **{name: torch.tensor([value], dtype=FP32)})


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"hidden_scale": torch.ones(2)}, ValueError, "hidden_scale has shape [2]; expected one value"),
        ({"hidden_scale": torch.ones(1).int()}, TypeError, "hidden_scale has dtype int32"),
        ({"hidden_scale": "1"}, TypeError, "hidden_scale must be a number or an array"),
        ({"w2": torch.ones(1, SIZE, SIZE, dtype=BF16)}, ValueError, "hidden_scale is given, but w2 is not"),
        ({"w2": moiety.quantize(torch.ones(SIZE, SIZE), "mxfp8")}, ValueError, "w2 is not|fp8_block"),
    ],
)
def test_a_bad_hidden_scale(change, error, words):
    call = identity_layer("cpu") | {"hidden_scale": 1.0} | change
    with raises(error, words):
        moiety.fused_moe(**call)
    with raises(error, words):
        as_object(call, hidden_scale=call["hidden_scale"])


def test_a_shard_keeps_the_settings():
    w = torch.ones(2, 64, 64).to(E4M3)
    settings = {"x_scale": 0.5, "hidden_scale": torch.ones(1), "fast_accumulation": True}
    shard = moiety.MoE(w, w, 1, activation="relu", **settings).shard(
        expert_parallel=(1, 2), place=torch.clone
    )
    assert (shard.x_scale, shard.hidden_scale, shard.fast_accumulation) == tuple(settings.values())
    assert shard.hidden_scale is not settings["hidden_scale"]
