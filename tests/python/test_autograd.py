"""The public functions under torch's autograd and autocast."""

import gc
import weakref
from functools import partial

import pytest
import torch
from support import autograd, oracle
from support.arrays import BF16, FP16, FP32, name_of, offsets_of, place, poison
from support.autograd import assert_gradients_match, assert_same_bits, gradients, leaves_of
from support.backends import every_device, native, through_parts
from support.calls import random_gemm, random_ids, random_layer, random_moe, separated, unit_layer
from support.card import half
from support.compare import assert_exact, assert_rows_are, raises
from support.layers import MANY, all_shards, make, tokens_for
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moiety

COUNTS, N, K = (5, 0, 77, 130), 144, 72
ROWS = sum(COUNTS) + 3

assert_gemm_matches = partial(assert_gradients_match, moiety.grouped_gemm, autograd.grouped_gemm)
assert_layer_matches = partial(assert_gradients_match, moiety.fused_moe, oracle.fused_moe)


def gemm(device, n=N, **options):
    """With an empty group, and NaN in the rows past the last offset."""
    call = random_gemm(device, (*COUNTS[:-1], COUNTS[-1] + 3), n, K, **options)
    call["x"][sum(COUNTS) :] = torch.nan
    return call | {"offsets": offsets_of(COUNTS, device)}


def biased_layer(device, **options):
    """Expert 5 has no tokens, and some slots have no expert."""
    call = random_layer(device, random_ids(90, 3, 6) - 1, **options)
    biases = {f"bias{i}": torch.randn(call[f"w{i}"].shape[:2]) / 2 for i in (1, 2)}
    return call | {name: place(bias, call["x"].dtype, device) for name, bias in biases.items()}


def in_parts(**call):
    return through_parts(call)


def poison_the_allocator(device):
    """The next small allocations are likely to reuse this memory."""
    return len([poison((2**size,), torch.uint8, device) for size in range(8, 19) for _ in range(4)])


@pytest.mark.parametrize("dtype", [None, FP16, FP32], ids=name_of)
@every_device
def test_a_plain_gemm(backend, dtype):
    assert_gemm_matches(gemm(backend.device, dtype=dtype))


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
    assert_gemm_matches(gemm(backend.device, 128, dtype=FP32) | terms | {"activation": activation})


@pytest.mark.parametrize("activation", [None, "swiglu"])
@pytest.mark.parametrize(
    "term", ["bias", "row_bias", "row_scale", "alpha", "one alpha", "host alphas", "number"]
)
@every_device
def test_each_term_of_a_gemm(backend, term, activation):
    call = gemm(backend.device) | {"activation": activation}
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
    call = gemm(backend.device, 1120 * oracle.rows_per_column(activation)) | {"activation": activation}
    assert_gemm_matches(call | {"row_scale": torch.randn(ROWS).to(backend.device)})


@pytest.mark.parametrize("activation", [None, "swiglu"])
@every_device
def test_a_float32_result_of_a_16_bit_gemm(backend, activation):
    wide = partial(moiety.grouped_gemm, out_dtype="float32")
    assert_gradients_match(wide, autograd.grouped_gemm, gemm(backend.device) | {"activation": activation})


@pytest.mark.parametrize("order", ["row", "column"])
@pytest.mark.parametrize("form", [lambda w: w, separated], ids=["stacked", "list"])
@every_device
def test_a_weights_gradient_has_its_form_and_major_order(backend, form, order):
    for check, function, call in (
        (assert_gemm_matches, moiety.grouped_gemm, gemm(backend.device)),
        (assert_layer_matches, moiety.fused_moe, biased_layer(backend.device)),
    ):
        names = call.keys() & {"w", "w1", "w2"}
        call |= {name: form(place(call[name], call["x"].dtype, backend.device, order)) for name in names}
        check(call)
        for gradient in gradients(function, call, names=names)[1].values():
            assert (gradient if order == "row" else gradient.mT).is_contiguous()


def test_some_matrices_of_a_list_may_be_frozen():
    call = gemm("cpu")
    w = [matrix.clone().requires_grad_(e == 2) for e, matrix in enumerate(call["w"])]
    moiety.grouped_gemm(**call | {"w": w}).sum().backward()
    assert [matrix.grad is not None for matrix in w] == [False, False, True, False]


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
    call = gemm("cpu")
    assert_gemm_matches(call | {"w": call["w"].to(torch.float8_e4m3fn)}, names=("x",))


def test_quantized_weights_live_as_long_as_a_graph_needs_them():
    call, leaves = leaves_of(random_gemm("cpu", COUNTS, 32, 32), ["x"])
    with torch.inference_mode():
        w = moiety.quantize(call.pop("w"), "int8")
    out, held = moiety.grouped_gemm(**call, w=w), weakref.ref(moiety._torch.tickets.redeem(w._ticket[0]))
    del w
    gc.collect()
    out.sum().backward()
    assert all(leaf.grad.any() for leaf in leaves.values())
    assert held() is None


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


@pytest.mark.parametrize("name", ["x", "w1", "w2", "weights", "bias1", "bias2"])
def test_only_the_gradients_that_are_needed_are_computed(name, monkeypatch):
    backward, asked = moiety.fused_moe_backward, []
    monkeypatch.setattr(
        moiety, "fused_moe_backward", lambda *a, **k: asked.append(k["needs"]) or backward(*a, **k)
    )
    assert_layer_matches(biased_layer("cpu"), names=[name])
    assert asked == [[name]]


@every_device
def test_a_layer_keeps_only_its_inputs_and_the_preactivation(backend):
    call, _ = leaves_of(biased_layer(backend.device))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        moiety.fused_moe(**call)
    [preactivation] = (t for t in kept if not any(t is value for value in call.values()))
    assert (preactivation.shape, preactivation.dtype) == ((270, 144), call["x"].dtype)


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


def test_a_selection_bias_has_no_gradient():
    bias = torch.zeros(8, requires_grad=True)
    routing = moiety.route(torch.randn(3, 8), 2, bias=bias)
    routing.weights.sum().backward()
    assert bias.grad is None
    assert not routing.ids.requires_grad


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


def test_a_layer_object_checks_its_call_under_autograd():
    settings = random_moe("cpu")
    layer, x = make(settings), tokens_for(settings, 3).requires_grad_()
    with raises(ValueError, "MoE|logits"):
        layer(x, torch.randn(3, 7))
    with torch.no_grad():
        assert not layer(x).requires_grad


@pytest.mark.parametrize("order", ["column", "odd", "expanded"])
@every_device
def test_an_incoming_gradient_may_have_any_strides(backend, order):
    logits = {"logits": torch.randn(9, 8).to(backend.device)}
    for function, call in (
        (moiety.grouped_gemm, gemm(backend.device)),
        (partial(moiety.grouped_gemm, activation="swiglu"), gemm(backend.device)),
        (moiety.fused_moe, biased_layer(backend.device)),
        (in_parts, biased_layer(backend.device)),
        (lambda logits: moiety.route(logits, 3).weights, logits),
    ):
        out = function(**call)
        row = torch.randn(out.shape[1]).to(out).expand(out.shape)
        dout = row if order == "expanded" else place(torch.randn(out.shape), out.dtype, out.device, order)
        assert_same_bits(gradients(function, call, dout), gradients(function, call, dout.contiguous()))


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


@every_device
def test_autocast_casts_x_and_gives_it_a_gradient_of_its_own_dtype(backend):
    dtype = half(backend.device)
    x = torch.ones(6, 32, device=backend.device, requires_grad=True)
    operands = x, x.new_ones(2, 16, 32, dtype=dtype), offsets_of([1, 5], backend.device)
    with torch.autocast(backend.device, dtype):
        y = moiety.grouped_gemm(*operands)
        with torch.no_grad():
            assert_same_bits(moiety.grouped_gemm(*operands), y)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype) == (dtype, FP32)
    assert_rows_are(y.detach(), [32] * 6)
    assert_rows_are(x.grad, [16] * 6)


@every_device
def test_autocast_runs_a_float32_layer_in_16_bits(backend):
    dtype, call = half(backend.device), biased_layer(backend.device, dtype=FP32)
    call["w2"] = list(call["w2"].contiguous())
    cast = {"x": call["x"].to(dtype), "w1": call["w1"].to(dtype), "w2": [w.to(dtype) for w in call["w2"]]}
    expected_out, expected = gradients(moiety.fused_moe, call | cast)
    with torch.autocast(backend.device, dtype):
        actual = gradients(moiety.fused_moe, call)
    assert_same_bits(actual, (expected_out, {name: value.float() for name, value in expected.items()}))


def test_autocast_does_not_reach_into_a_backward_pass():
    call, leaves = leaves_of(gemm("cpu", dtype=FP32))
    out = moiety.grouped_gemm(**call)
    expected = torch.autograd.grad(out, list(leaves.values()), out, retain_graph=True)
    with torch.autocast("cpu", BF16):
        assert_same_bits(torch.autograd.grad(out, list(leaves.values()), out), expected)


def routed(x, router, w1, w2):
    ids, weights = moiety.route(x @ router.T, 3)
    return moiety.fused_moe(x, w1, w2, ids, weights)


def routed_call(device):
    settings = random_moe(device)
    return {"x": tokens_for(settings, MANY), "router": settings["router_weight"]} | {
        name: settings[name] for name in ("w1", "w2")
    }


def save_the_layer(context, operator, *arguments, **options):
    is_layer = str(operator) == "moiety.fused_moe.default"
    return CheckpointPolicy.MUST_SAVE if is_layer else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, save_the_layer)},
    ],
    ids=["reentrant", "non-reentrant", "selective"],
)
@every_device
def test_activation_checkpointing_gives_the_same_gradients(backend, options):
    call = routed_call(backend.device)
    _, expected = gradients(routed, call, torch.ones(call["x"].shape))
    call, leaves = leaves_of(call)
    checkpoint(routed, *call.values(), **options).sum().backward()
    assert_same_bits({name: leaf.grad for name, leaf in leaves.items()}, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("composed", [False, True])
@pytest.mark.usefixtures("collects_graphs")
def test_both_passes_replay_as_cuda_graphs(composed):
    def parts(x, router, w1, w2):
        ids, weights = moiety.route(x @ router.T, 3)
        call = {"x": x, "w1": w1, "w2": w2, "ids": ids, "weights": weights, "activation": "swiglu"}
        return through_parts(call | {"bias1": None, "bias2": None})

    function = parts if composed else routed
    graphed = torch.cuda.make_graphed_callables(function, tuple(leaves_of(routed_call("cuda"))[0].values()))
    for _ in range(2):
        call = routed_call("cuda")
        assert_same_bits(gradients(lambda **call: graphed(*call.values()), call), gradients(function, call))


def test_what_has_no_derivative_runs_forward_and_says_why_backward():
    call, _ = leaves_of(random_gemm("cpu", COUNTS, 32, 32))
    layer, _ = leaves_of(random_layer("cpu"))
    fp8 = {"x": call["x"].detach().to(torch.float8_e4m3fn), "w": moiety.quantize(call["w"].detach(), "fp8")}
    zeros = partial(torch.zeros, sum(COUNTS), 32, dtype=BF16)
    for function, given, reason in (
        (moiety.grouped_gemm, call | {"out": zeros()}, "out is given"),
        (moiety.grouped_gemm, call | {"out": zeros(), "accumulate": True}, "accumulate is set"),
        (moiety.grouped_gemm, call | {"offsets": call["offsets"].numpy()}, "offsets is not a torch tensor"),
        (moiety.grouped_gemm, call | fp8 | {"row_bias": zeros(requires_grad=True)}, "x is quantized"),
        (moiety.fused_moe, layer | {"out": torch.empty(90, 136)}, "out is given"),
        (
            moiety.fused_moe,
            layer | {"expert_activation": torch.ones(6, 3).requires_grad_()},
            "expert_activation",
        ),
    ):
        out = function(**given)
        with raises(NotImplementedError, f"moiety.{function.__name__} has no backward pass when {reason}"):
            out.sum().backward()


def test_double_backward_is_refused():
    for name, function, call in (
        ("grouped_gemm", moiety.grouped_gemm, gemm("cpu")),
        ("fused_moe", moiety.fused_moe, random_layer("cpu")),
        ("route", lambda logits: moiety.route(logits, 2).weights, {"logits": torch.randn(3, 8)}),
    ):
        call, leaves = leaves_of(call)
        first, *_ = torch.autograd.grad(function(**call).sum(), list(leaves.values()), create_graph=True)
        with raises(NotImplementedError, f"moiety.{name} has no double backward"):
            first.sum().backward()


@pytest.mark.parametrize(
    "change",
    [
        {"max_sms": "all"},
        {"activation": 3},
        {"activation": "nope"},
        {"w1": None},
        {"tactic": (1, 2, 3)},
        {"bias1": 1},
    ],
    ids=str,
)
def test_bad_input_has_the_same_error_under_autograd(change):
    call = random_layer("cpu") | change
    with pytest.raises((TypeError, ValueError)) as plain:
        moiety.fused_moe(**call)
    with raises(plain.type, str(plain.value)):
        moiety.fused_moe(**leaves_of(call)[0])


def test_what_is_returned_for_a_backward_pass_by_hand_is_detached():
    call, _ = leaves_of(gemm("cpu"))
    out, preactivation = moiety.grouped_gemm(**call, activation="swiglu", return_preactivation=True)
    assert out.requires_grad
    assert not preactivation.requires_grad
    assert_exact(preactivation, moiety.grouped_gemm(**call).detach())
    out, preactivation = moiety.fused_moe(
        **native(leaves_of(random_layer("cpu"))[0]), return_preactivation=True
    )
    assert out.requires_grad
    assert not preactivation.requires_grad
