"""The gradients that the public functions give under torch's autograd."""

from functools import partial

import pytest
import torch
from support import autograd, oracle
from support.arrays import FP16, FP32, name_of, offsets_of, place, poison
from support.autograd import (
    COUNTS,
    N,
    assert_gemm_matches,
    assert_gradients_match,
    assert_layer_matches,
    assert_same_bits,
    biased_layer,
    gradients,
    leaves_of,
    ragged_gemm,
)
from support.backends import every_device, through_parts
from support.calls import random_gemm, random_layer, random_moe, separated, unit_layer
from support.card import half
from support.compare import assert_rows_are
from support.layers import MANY, all_shards, make, tokens_for

import moiety
from moiety.compat import grouped_mm

ROWS = sum(COUNTS) + 3


def in_parts(**call):
    return through_parts(call)


def poison_the_allocator(device):
    """The next small allocations are likely to reuse this memory."""
    return len([poison((2**size,), torch.uint8, device) for size in range(8, 19) for _ in range(4)])


@pytest.mark.parametrize("dtype", [None, FP16, FP32], ids=name_of)
@every_device
def test_a_plain_gemm(backend, dtype):
    assert_gemm_matches(ragged_gemm(backend.device, dtype=dtype))


@pytest.mark.parametrize(
    "activation",
    [
        *oracle.UNGATED,
        *oracle.GATED,
        *(oracle.Activation("swiglu", layout=layout) for layout in oracle.LAYOUTS[1:]),
        oracle.Activation("swiglu", 1.702, 1, 1.5),
    ],
    ids=str,
)
@every_device
def test_a_gemm_with_every_term(backend, activation):
    """In float32, where no rounding moves a value across a clamp."""
    terms = {"bias": torch.randn(4, 128), "alpha": torch.rand(4) + 0.5, "row_scale": torch.randn(ROWS)}
    terms = {name: term.to(backend.device) for name, term in terms.items()}
    assert_gemm_matches(ragged_gemm(backend.device, 128, dtype=FP32) | terms | {"activation": activation})


@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize(
    "term", ["bias", "row_bias", "row_scale", "alpha", "one alpha", "host alphas", "number"]
)
@every_device
def test_each_term_of_a_gemm(backend, term, activation):
    call = ragged_gemm(backend.device) | {"activation": activation}
    call |= {
        "bias": {"bias": torch.randn(4, N).to(call["x"])},
        "row_bias": {"row_bias": torch.randn(ROWS, N).to(backend.device)},
        "row_scale": {"row_scale": torch.randn(ROWS).to(call["x"])},
        "alpha": {"alpha": torch.tensor([0, 1, -0.5, 2], device=backend.device)},
        "one alpha": {"alpha": torch.tensor(0.75)},
        "host alphas": {"alpha": torch.rand(4) + 0.5},
        "number": {"alpha": 0.75},
    }[term]
    if "alpha" not in term:
        assert_gemm_matches(call)
        return
    # Alpha's gradient is one sum of signed terms, whose rounding errors do not cancel as the terms do.
    assert_gemm_matches(call, names=("x", "w"))
    assert_gemm_matches(call | {"x": call["x"].float(), "w": call["w"].float()}, names=("alpha",))


@pytest.mark.parametrize(
    "activation", ["gelu", *(oracle.Activation("swiglu", layout=n) for n in oracle.LAYOUTS)], ids=str
)
@every_device
def test_a_wide_activation_is_differentiated_in_strips(backend, activation):
    call = ragged_gemm(backend.device, 1120 * oracle.rows_per_column(activation)) | {"activation": activation}
    assert_gemm_matches(call | {"row_scale": torch.randn(ROWS).to(backend.device)})


@pytest.mark.parametrize("activation", [None, "swiglu"])
@every_device
def test_a_float32_result_of_a_16_bit_gemm(backend, activation):
    wide = partial(moiety.grouped_gemm, out_dtype="float32")
    assert_gradients_match(
        wide, autograd.grouped_gemm, ragged_gemm(backend.device) | {"activation": activation}
    )


@pytest.mark.parametrize("order", ["row", "column"])
@pytest.mark.parametrize("form", [lambda w: w, separated], ids=["stacked", "list"])
@every_device
def test_a_weights_gradient_has_its_form_and_major_order(backend, form, order):
    for check, function, call in (
        (assert_gemm_matches, moiety.grouped_gemm, ragged_gemm(backend.device)),
        (assert_layer_matches, moiety.fused_moe, biased_layer(backend.device)),
    ):
        names = call.keys() & {"w", "w1", "w2"}
        call |= {name: form(place(call[name], call["x"].dtype, backend.device, order)) for name in names}
        check(call)
        for gradient in gradients(function, call, names=names)[1].values():
            assert (gradient if order == "row" else gradient.mT).is_contiguous()


@pytest.mark.parametrize("format", ["fp8", "fp8_block", "int4", "mxfp4"])
@every_device
def test_gradients_pass_through_frozen_quantized_weights(backend, format):
    """The oracle rounds nothing to FP8, as a card that has it does in the forward pass."""
    limit = 0.1 if "fp8" in format and backend.device == "cuda" else None
    call = random_gemm(backend.device, COUNTS, 256, 128) | {"activation": "swiglu", "alpha": 0.5}
    assert_gemm_matches(call | {"w": moiety.quantize(call["w"], format)}, limit=limit)
    call = biased_layer(backend.device, hidden=128, width=128)
    call |= {name: moiety.quantize(call[name], format) for name in ("w1", "w2")}
    assert_layer_matches(call, limit=limit)


def test_gradients_pass_through_a_frozen_fp8_tensor():
    call = ragged_gemm("cpu")
    assert_gemm_matches(call | {"w": call["w"].to(torch.float8_e4m3fn)}, names=("x",))


@pytest.mark.parametrize("dtype", [None, FP16, FP32], ids=name_of)
@every_device
def test_a_layer(backend, dtype):
    assert_layer_matches(biased_layer(backend.device, dtype=dtype))


@pytest.mark.parametrize(
    "option", ["weight_on_input", "first_expert", "expert_map", "expert_activation", "ungated"]
)
@every_device
def test_each_option_of_a_layer_reaches_its_backward_pass(backend, option):
    call = biased_layer(backend.device, dtype=FP32, activation="gelu" if option == "ungated" else "swiglu")
    values = {
        "weight_on_input": True,
        "first_expert": 2,
        "expert_map": torch.tensor([3, -1, 0, 5, 1, 2], device=backend.device),
        "expert_activation": (torch.rand(6, 3) + 1).to(backend.device),
    }
    assert_layer_matches(call | {name: value for name, value in values.items() if name == option})


@every_device
def test_the_layer_in_parts(backend):
    assert_gradients_match(in_parts, oracle.fused_moe, biased_layer(backend.device))


@every_device
def test_combine_sums_the_gradients_of_a_repeated_row(backend):
    call = {"y": torch.randn(7, 24), "rows": torch.randint(-1, 9, (20, 3)), "weights": torch.randn(20, 3)}
    call["y"][0], call["rows"][call["rows"] == 0] = torch.nan, -5  # a row that nothing reads
    call = {name: value.to(backend.device) for name, value in call.items()}
    assert_gradients_match(moiety.combine, oracle.combine, call)


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@every_device
def test_route(backend, score, renormalize):
    settings = {"score": score, "renormalize": renormalize, "groups": 4, "top_groups": 2, "scale": 2.5}
    settings["bias"] = (torch.randn(24) / 8).to(backend.device)
    assert_gradients_match(
        lambda logits: moiety.route(logits, 3, **settings).weights,
        lambda logits: oracle.route(logits, 3, **settings)[1],
        {"logits": torch.randn(33, 24).to(backend.device)},
    )


@pytest.mark.parametrize("shards", [(1, 1), (2, 2)], ids=str)
@every_device
def test_a_layer_object_and_its_shards(backend, shards):
    settings = random_moe(backend.device, dtype=FP32) | {"scale": 2.0}
    settings |= {
        "bias2": torch.randn(6, 136).to(backend.device),
        "router_bias": torch.randn(6).to(backend.device),
    }
    settings["shared"]["bias2"] = torch.randn(136).to(backend.device)

    def summed(x, **settings):
        return sum(shard(x) for shard in all_shards(make(settings), *shards))

    assert_gradients_match(summed, oracle.moe, {"x": tokens_for(settings, MANY)} | settings)


@pytest.mark.parametrize("order", ["column", "odd", "expanded"])
@every_device
def test_an_incoming_gradient_may_have_any_strides(backend, order):
    logits = {"logits": torch.randn(9, 8).to(backend.device)}
    for function, call in (
        (moiety.grouped_gemm, ragged_gemm(backend.device)),
        (partial(moiety.grouped_gemm, activation="swiglu"), ragged_gemm(backend.device)),
        (moiety.fused_moe, biased_layer(backend.device)),
        (in_parts, biased_layer(backend.device)),
        (lambda logits: moiety.route(logits, 3).weights, logits),
    ):
        out = function(**call)
        row = torch.randn(out.shape[1]).to(out).expand(out.shape)
        dout = row if order == "expanded" else place(torch.randn(out.shape), out.dtype, out.device, order)
        assert_same_bits(gradients(function, call, dout), gradients(function, call, dout.contiguous()))


@every_device
def test_an_incoming_gradient_may_be_zeros_with_no_memory(backend):
    """As that of `sgn` is."""
    layer, gemm = biased_layer(backend.device), random_gemm(backend.device, COUNTS, 32, 32)
    for function, call in (
        (moiety.grouped_gemm, gemm),
        (lambda x, w, offsets: grouped_mm(x, w.mT, offs=offsets), gemm),
        (moiety.fused_moe, layer),
        (in_parts, layer),
        (lambda x: moiety.permute(x, layer["ids"], 6).x, {"x": layer["x"]}),
        (lambda logits: moiety.route(logits, 3).weights, {"logits": torch.randn(9, 8).to(backend.device)}),
    ):
        call, leaves = leaves_of(call)
        found = torch.autograd.grad(function(**call).sgn().sum(), list(leaves.values()))
        assert not any(gradient.any() for gradient in found)


@every_device
def test_an_expert_with_no_tokens_has_a_zero_gradient(backend):
    ones = partial(torch.ones, dtype=half(backend.device), device=backend.device)
    x, w = ones(48, 64), ones(4, 128, 64).requires_grad_()
    for onto, expected in ((None, [16, 0, 32, 0]), (3 * ones(w.shape), [19, 3, 35, 3])):
        w.grad = onto
        poison_the_allocator(backend.device)
        moiety.grouped_gemm(x, w, offsets_of([16, 0, 32, 0], backend.device)).sum().backward()
        assert_rows_are(w.grad.flatten(1), expected)


@every_device
def test_no_tokens_give_gradients_of_zeros(backend):
    empty = random_gemm(backend.device, (0, 0, 0, 0), 128, 64)
    layer = biased_layer(backend.device)
    layer |= {name: layer[name][:0] for name in ("x", "ids", "weights")}
    for function, call in (
        (moiety.grouped_gemm, empty),
        (partial(moiety.grouped_gemm, activation="swiglu"), empty | {"alpha": torch.ones(4)}),
        (moiety.fused_moe, layer),
        (in_parts, layer),
        (lambda logits: moiety.route(logits, 2).weights, {"logits": empty["x"]}),
    ):
        poison_the_allocator(backend.device)
        out, found = gradients(function, call)
        assert len(out) == 0
        assert_same_bits(found, {name: torch.zeros_like(leaf) for name, leaf in leaves_of(call)[1].items()})


@pytest.mark.parametrize("activation", [None, "relu"])
@every_device
def test_rows_past_the_last_offset_reach_no_gradient(backend, activation):
    rows = torch.ones(64, 64, dtype=half(backend.device), device=backend.device)
    call = {"x": rows, "w": rows.repeat(2, 1, 1), "offsets": offsets_of([16, 24], backend.device)}
    rows[40:] = torch.nan
    for _ in range(2):
        poison_the_allocator(backend.device)
        out, found = gradients(partial(moiety.grouped_gemm, activation=activation), call, rows)
        dx, dw = found.values()
        for result in (out, dx):
            assert_rows_are(result, [64] * 40 + [0] * 24)
        assert_rows_are(dw.flatten(1), [16, 24])


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=name_of)
@every_device
def test_a_skipped_slot_has_a_zero_gradient(backend, dtype, mapped):
    call = unit_layer(backend.device, torch.tensor([[0, -1], [-1, -1], [3, 4]], dtype=dtype))
    call["expert_map"] = torch.tensor([0, 1, 2, 3, -1], device=backend.device) if mapped else None
    poison_the_allocator(backend.device)
    _, found = gradients(moiety.fused_moe, call, torch.ones(3, 128), ["x", "weights"])
    dx, d_weights = found.values()
    assert not dx[1].any()
    assert_rows_are((d_weights.view(6, 1) / 128).to(dx.dtype), [0.7311, 0, 0, 0, 2.9242, 0])


@every_device
def test_a_clamped_gate_and_up_have_no_gradient(backend):
    """Each token's x is its own gate and up."""
    identity = torch.eye(2, dtype=half(backend.device), device=backend.device)[None]
    x = torch.tensor([[20, 20], [2, 20], [20, 2]]).to(identity)
    clamped = moiety.Activation("swiglu", limit=10)
    ids = torch.zeros(3, 1, dtype=torch.int32, device=backend.device)
    for function in (
        lambda x: moiety.grouped_gemm(x, identity, offsets_of([3], backend.device), activation=clamped),
        lambda x: moiety.fused_moe(x, identity, identity[..., :1], ids, ids + 1.0, activation=clamped),
    ):
        [dx] = gradients(lambda x, f=function: f(x)[:, :1], {"x": x}, torch.ones(3, 1))[1].values()
        assert_rows_are(dx.view(6, 1), [0, 0, 10.908, 0, 0, 9.9995])


@pytest.mark.parametrize(("kind", "limit"), [("swiglu", 7.0), ("swiglu", 3.3), ("swiglu_step", 2.0)])
@every_device
def test_rounding_moves_no_preactivation_across_a_clamp(backend, kind, limit):
    """Many values lie near the bound. Those on its wrong side would put the error at 3e-2."""
    call = random_layer(backend.device, activation=oracle.Activation(kind, limit=limit))
    call["x"] = call["x"] * 0.6 * limit
    assert_layer_matches(call)


def test_a_wide_bias_gets_a_gradient_beyond_the_range_of_x():
    x, w, bias = torch.ones(3, 8, dtype=FP16), torch.ones(1, 4, 8, dtype=FP16), torch.zeros(1, 4)
    out = moiety.grouped_gemm(x, w, offsets_of([3], "cpu"), bias=bias.requires_grad_(), out_dtype=FP32)
    out.backward(torch.full_like(out, 1e5))
    assert bias.grad.tolist() == [[3e5] * 4]


@pytest.mark.parametrize("activation", [None, "relu"])
def test_with_no_experts_a_row_bias_has_a_gradient_of_zero(activation):
    row_bias, offsets = torch.ones(3, 4, requires_grad=True), torch.zeros(0, dtype=torch.int32)
    out = moiety.grouped_gemm(
        torch.ones(3, 8), torch.ones(0, 4, 8), offsets, row_bias=row_bias, activation=activation
    )
    out.sum().backward()
    assert not row_bias.grad.any()
