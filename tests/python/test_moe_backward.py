"""The layer's backward pass. On a GPU most tests share the kernels of two layers: a BF16 SwiGLU one, and an
FP16 ReGLU one with biases and column-major weights.
"""

import itertools

import numpy as np
import pytest
import torch
from support import oracle
from support.arrays import BF16, FP16, FP32, place, sparse_integers
from support.backends import Backend, every_device, every_family, keep_busy
from support.calls import ids_with_counts, integer_layer, random_ids, random_layer, separated, unit_layer
from support.compare import assert_exact, raises
from support.formats import same_bits
from support.gradients import (
    NAMES,
    backward,
    backward_steps,
    check_gradients,
    expected_gradients,
    forward,
    random_like,
    run_guarded,
    with_biases,
)

import moiety

CPU = Backend("cpu")


def sparse_like(x):
    return place(sparse_integers(*x.shape), x.dtype, x.device)


def check_exact(backend, call, dout=None, needs=NAMES):
    """For an `integer_layer`."""
    dout = sparse_like(call["x"]) if dout is None else dout
    gradients = backward(backend, call, dout, needs=needs)
    assert_all_exact(gradients, call, dout, needs)
    return gradients


def assert_all_exact(gradients, call, dout, needs=NAMES):
    for name, expected in expected_gradients(call, dout).items():
        actual = getattr(gradients, name)
        if name in needs:
            assert actual.shape == expected.shape, name
            assert_exact(actual.flatten(0, -2), expected.flatten(0, -2))
        else:
            assert actual is None, name


@pytest.mark.per_card
@every_family
def test_integer_gradients_are_exact(backend):
    check_exact(backend, integer_layer(backend.device, ids_with_counts([1, 0, 127, 129, 300, 17], 3)))


@pytest.mark.per_card
@every_family
def test_random_gradients_are_close_and_repeat_their_bits(backend):
    call = random_layer(backend.device, random_ids(700, 4, 6), hidden=264, width=200)
    dout = random_like(call["x"])
    first = check_gradients(backend, call, dout)
    for _ in range(3):
        assert all(map(same_bits, backward(backend, call, dout)[:4], first[:4]))


@every_device
def test_many_slots_with_one_very_popular_expert(backend):
    """Enough for a sort in two launches, and for sums of many pieces."""
    call = integer_layer(backend.device, ids_with_counts([3, 12500, 0, 129, 1, 256], 4), hidden=72, width=40)
    call["ids"][::50, 1] = -1
    check_exact(backend, call)


@every_device
def test_more_experts_than_a_warp_has_lanes(backend):
    check_exact(backend, integer_layer(backend.device, random_ids(150, 8, 100), 100, hidden=40, width=24))


@every_family
def test_separate_weights_get_one_stacked_gradient(backend):
    call = integer_layer(backend.device)
    gradients = check_exact(backend, call | {name: separated(call[name]) for name in ("w1", "w2")})
    assert gradients.w1.mT.is_contiguous()
    assert gradients.w2.mT.is_contiguous()


@every_device
def test_the_tables_of_separate_weights_are_uploaded(backend):
    call = integer_layer(backend.device)
    call["w2"] = separated(call["w2"])
    assert backward_steps(call, needs=("x",)) == ["sort", "upload", "dglu", "dx", "combine"]


@pytest.mark.parametrize("orders", list(itertools.product(["row", "column", "odd"], repeat=2)), ids="-".join)
def test_a_weight_gradient_has_its_operands_major_order(orders):
    call = integer_layer("cpu")
    call |= {
        name: place(call[name], FP16, "cpu", order) for name, order in zip(("w1", "w2"), orders, strict=True)
    }
    gradients = check_exact(CPU, call)
    for gradient, order in zip((gradients.w1, gradients.w2), orders, strict=True):
        assert (gradient.mT if order == "column" else gradient).is_contiguous()


@every_device
@pytest.mark.parametrize("layout", ["column", "odd", "one row", "one value", "float32", "float32 columns"])
def test_dout_and_x_may_have_any_strides(backend, layout):
    call = integer_layer(backend.device)
    dout = sparse_like(call["x"])
    dout = {
        "column": place(dout, FP16, backend.device, "column"),
        "odd": place(dout, FP16, backend.device, "odd"),
        "one row": dout[:1].expand_as(dout),
        "one value": dout.new_ones(()).expand_as(dout),
        "float32": dout.float(),
        "float32 columns": place(dout, FP32, backend.device, "column"),
    }[layout]
    _, z = moiety.fused_moe(**call, return_preactivation=True)
    strided = call | {"x": place(call["x"], FP16, backend.device, "odd"), "dout": dout, "preactivation": z}
    assert_all_exact(run_guarded(moiety.fused_moe_backward, backend.device, **strided), call, dout)

    kernels = {kernel.step: kernel for kernel in moiety.explain(moiety.fused_moe_backward, **strided).kernels}
    assert {"copy x", "convert dout" if dout.dtype == FP32 else "copy dout"} <= set(kernels)
    usual = moiety.explain(moiety.fused_moe_backward, call["x"], **call, preactivation=z).kernels
    assert all(kernels[kernel.step].family == kernel.family for kernel in usual)


@every_device
def test_ids_and_weights_may_have_any_strides_and_dtypes(backend):
    call = integer_layer(backend.device)
    call["ids"] = call["ids"].long().T.contiguous().T
    call["weights"] = place(call["weights"], BF16, backend.device, "column")
    call |= {name: place(call[name], FP32, backend.device, "odd") for name in ("bias1", "bias2")}
    check_exact(backend, call)


@every_device
@pytest.mark.parametrize("order", ["row", "odd"])
def test_weight_on_input(backend, order):
    call = integer_layer(backend.device) | {"weight_on_input": True}
    call["ids"][::7, 1] = -1
    check_exact(backend, call | {"x": place(call["x"], FP16, backend.device, order)})


@every_device
def test_parameters_for_each_expert(backend):
    parameters = torch.rand(6, 3) + torch.tensor([0.5, 0, 20])
    check_gradients(
        backend, random_layer(backend.device) | {"expert_activation": parameters.to(backend.device)}
    )


@pytest.mark.parametrize(
    "activation",
    [
        *oracle.UNGATED,
        *oracle.GATED,
        *(oracle.Activation("swiglu", 1.702, 1, 0.8, layout) for layout in oracle.LAYOUTS),
        oracle.Activation("swiglu_step", limit=0.6),
        oracle.Activation("situ", 1.5, 2),
    ],
    ids=str,
)
@pytest.mark.parametrize("weight_on_input", [False, True])
def test_every_activation(activation, weight_on_input):
    call = with_biases(random_layer("cpu", activation=activation, dtype=FP32))
    check_gradients(CPU, call | {"weight_on_input": weight_on_input})


@every_device
@pytest.mark.parametrize(
    "activation", ["relu2", oracle.Activation("swiglu", 1.702, 1, layout="interleaved")], ids=str
)
def test_an_ungated_and_an_interleaved_layer(backend, activation):
    check_gradients(backend, with_biases(random_layer(backend.device, activation=activation)))


@every_device
def test_float32_with_odd_widths(backend):
    check_gradients(backend, with_biases(random_layer(backend.device, hidden=141, width=83, dtype=FP32)))


@every_device
@pytest.mark.parametrize(("hidden", "width"), [(141, 83), (1, 1), (8, 0), (0, 8)])
def test_odd_and_empty_widths(backend, hidden, width):
    check_exact(backend, integer_layer(backend.device, hidden=hidden, width=width))


@every_device
def test_no_choices_and_no_experts(backend):
    check_exact(backend, integer_layer(backend.device, random_ids(5, 0, 6)))
    check_exact(backend, integer_layer(backend.device, random_ids(5, 3, 6), experts=0))


@every_device
def test_a_rank_of_an_expert_parallel_layer(backend):
    call = integer_layer(backend.device, random_ids(90, 3, 16))
    check_exact(backend, call | {"first_expert": 5})
    expert_map = torch.tensor([-1, 4, -1, 0, 5, -1, -1, 2, 1, -1, 3, -1], device=backend.device)
    check_exact(backend, call | {"expert_map": expert_map})


@every_family
def test_fault_2_no_tokens_give_gradients_of_zeros(backend):
    call = integer_layer(backend.device, random_ids(0, 3, 6))
    out, z = forward(backend, call)
    assert out.shape == (0, 136)
    assert z.shape == (0, call["w1"].shape[1])
    gradients = check_exact(backend, call)
    assert gradients.w1.shape == call["w1"].shape
    assert not any(gradient.any() for gradient in gradients)


@every_family
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("mapped", [False, True])
def test_fault_6_a_skipped_slot_has_a_gradient_of_exactly_0(backend, dtype, mapped):
    call = unit_layer(backend.device, torch.tensor([[0, -1], [-1, -1], [3, 4]], dtype=dtype))
    if mapped:
        call["expert_map"] = torch.tensor([0, 1, 2, 3, -1], device=backend.device)
    dout = torch.ones_like(call["x"])
    dout[1] = torch.nan
    call["x"][1] = call["weights"][1] = torch.nan
    gradients = backward(backend, call, dout)
    expected = torch.tensor([[1, 0], [0, 0], [4, 0]]) * 128 * 0.73106
    torch.testing.assert_close(gradients.weights.cpu(), expected, rtol=1e-2, atol=0)
    assert not gradients.x[1].any()
    for gradient in (gradients.w1, gradients.w2):
        assert gradient.isfinite().all()
        assert not gradient[1:3].any()


@every_family
def test_fault_12_a_clamped_gate_or_up_passes_no_gradient(backend):
    call = unit_layer(backend.device, torch.tensor([[0], [1]]))
    call["w1"] *= 20
    call["w1"][1, :128] *= -1
    call["activation"] = oracle.Activation("swiglu", limit=10)
    gradients = backward(backend, call, torch.ones_like(call["x"]))
    assert gradients.weights[0].item() == pytest.approx(128 * 99.995, rel=1e-2)
    assert gradients.w2[0].float().mean().item() == pytest.approx(99.995 / 2, rel=1e-2)
    assert not gradients.x[0].any()
    assert not gradients.w1[0].any()
    assert not gradients.w1[1, 128:].any()
    slope = 10 * -19 * np.exp(-20)  # the gate is capped from above only
    tiny = torch.finfo(call["x"].dtype).smallest_normal
    assert gradients.w1[1, :128].float().mean().item() == pytest.approx(slope, rel=2e-2, abs=tiny)


@every_family
def test_nan_in_one_token_reaches_no_other_token_or_expert(backend):
    call = integer_layer(backend.device)
    call["ids"][40] = 2
    dout = sparse_like(call["x"])
    clean = backward(backend, call, dout)
    call["x"][40] = dout[40] = torch.nan
    for name, actual, expected in zip(NAMES, backward(backend, call, dout), clean, strict=True):
        others = torch.arange(len(actual)) != (40 if name in ("x", "weights") else 2)
        assert same_bits(actual[others], expected[others]), name


NEEDED_STEPS = {
    (): [],
    ("x",): ["sort", "dglu", "dx", "combine"],
    ("w1",): ["sort", "dglu", "d_w1"],
    ("w2",): ["sort", "activate", "d_w2"],
    ("weights",): ["sort", "dglu", "d_weights"],
    ("bias1",): ["sort", "dglu", "d_bias1"],
    ("bias2",): ["sort", "d_bias2"],
    NAMES: ["sort", "dglu", "d_weights", "d_bias2", "d_w2", "d_bias1", "d_w1", "dx", "combine"],
}


@every_device
@pytest.mark.parametrize("needs", NEEDED_STEPS, ids="+".join)
def test_only_what_is_needed_is_computed(backend, needs):
    call = integer_layer(backend.device)
    assert backward_steps(call, needs=needs) == NEEDED_STEPS[needs]
    check_exact(backend, call, needs=needs)


@pytest.mark.parametrize("weight_on_input", [False, True])
def test_every_choice_of_gradients(weight_on_input):
    call = integer_layer("cpu", random_ids(9, 2, 4), 3, hidden=24, width=8)
    for mask in itertools.product([False, True], repeat=len(NAMES)):
        check_exact(
            CPU, call | {"weight_on_input": weight_on_input}, needs=set(itertools.compress(NAMES, mask))
        )


@every_device
def test_a_usual_layer_takes_seven_steps_and_shares_their_workspace(backend):
    call = random_layer(backend.device, random_ids(512, 8, 6), hidden=256, width=128)
    assert backward_steps(call) == ["sort", "dglu", "d_weights", "d_w2", "d_w1", "dx", "combine"]
    _, z = moiety.fused_moe(**call, return_preactivation=True)
    assert z.nbytes == 4096 * 256 * 2
    explanation = moiety.explain(
        moiety.fused_moe_backward, call["x"], **call, preactivation=z, needs=("x", "weights")
    )
    assert explanation.workspace_bytes <= 4096 * ((256 + 256) * 2 + 12) + 1024


@every_device
def test_under_an_sm_cap(backend):
    call = integer_layer(backend.device, random_ids(400, 3, 6))
    dout = sparse_like(call["x"])
    assert_all_exact(backward(backend, call, dout, max_sms=3), call, dout)
    _, z = forward(backend, call)
    explanation = moiety.explain(moiety.fused_moe_backward, dout, **call, preactivation=z, max_sms=3)
    assert all((kernel.blocks or 0) <= 3 for kernel in explanation.kernels)


@pytest.mark.gpu
@pytest.mark.per_card
def test_both_passes_in_a_graph_follow_new_routing():
    call = integer_layer("cuda", random_ids(900, 3, 6))
    call["w2"] = separated(call["w2"])
    dout = sparse_like(call["x"])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, z = moiety.fused_moe(**call, return_preactivation=True)
        gradients = moiety.fused_moe_backward(dout, **call, preactivation=z)
    for experts in (7, 1, 6):
        call["ids"].copy_(random_ids(900, 3, experts))
        graph.replay()
        assert_all_exact(gradients, call, dout)


@pytest.mark.gpu
def test_the_backward_pass_is_queued_on_the_current_stream():
    call = integer_layer("cuda")
    dout, later = sparse_like(call["x"]), sparse_like(call["x"])
    _, z = moiety.fused_moe(**call, return_preactivation=True)
    moiety.fused_moe_backward(dout, **call, preactivation=z)  # compiling would give the stream time to drain
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        gradients = moiety.fused_moe_backward(dout.copy_(later), **call, preactivation=z)
    torch.cuda.synchronize()
    assert_all_exact(gradients, call, later)


@pytest.mark.parametrize("library", ["numpy", "jax.numpy"])
def test_other_array_libraries(library):
    module = pytest.importorskip(library)
    placement = {"device": pytest.importorskip("jax").devices("cpu")[0]} if library != "numpy" else {}
    call = integer_layer("cpu")
    dout = sparse_like(call["x"])
    theirs = {
        name: module.asarray(value.numpy(), **placement) if torch.is_tensor(value) else value
        for name, value in (call | {"dout": dout}).items()
    }
    their_dout = theirs.pop("dout")
    theirs["w2"] = call["w2"].numpy()  # column-major whatever the library
    _, z = moiety.fused_moe(**theirs, return_preactivation=True)
    gradients = moiety.fused_moe_backward(their_dout, **theirs, preactivation=z, needs=NAMES[:-1])
    assert all(type(gradient) is type(their_dout) for gradient in gradients[:-1])
    ours = moiety.MoeGradients(*(None if g is None else torch.from_numpy(np.array(g)) for g in gradients))
    assert_all_exact(ours, call, dout, NAMES[:-1])


def test_bad_arguments_are_refused_by_name():
    call = random_layer("cpu")
    _, z = moiety.fused_moe(**call, return_preactivation=True)
    for error, words, changes in [
        (ValueError, "dout has shape [89, 136]|[90, 136]", {"dout": call["x"][1:]}),
        (TypeError, "dout|int32", {"dout": call["x"].int()}),
        (TypeError, "preactivation|None", {"preactivation": None}),
        (ValueError, "preactivation has shape [269, 144]|[270, 144]", {"preactivation": z[1:]}),
        (TypeError, "preactivation|float32|bfloat16", {"preactivation": z.float()}),
        (ValueError, "needs must be|'ids'", {"needs": ("x", "ids")}),
        (TypeError, "needs must be a collection|str", {"needs": "x"}),
        (ValueError, "tactic must be a name or a triple", {"tactic": (None, None)}),
        (ValueError, "dx_tactic|'none' is unknown", {"tactic": (None, "none", None)}),
        (ValueError, "wgrad_tactic|'none' is unknown", {"tactic": (None, None, "none")}),
        (ValueError, "the workspace has 8 bytes", {"workspace": torch.empty(8, dtype=torch.uint8)}),
    ]:
        with raises(error, f"fused_moe_backward|{words}"):
            moiety.fused_moe_backward(**call | {"dout": call["x"], "preactivation": z} | changes)

    frozen = call | {name: moiety.quantize(call[name], "fp8") for name in ("w1", "w2")}
    with raises(TypeError, "x of a call that saves for a backward pass|float8_e4m3fn"):
        moiety.fused_moe(**frozen | {"x": call["x"].to(torch.float8_e4m3fn)}, return_preactivation=True)
