"""What a call records and keeps for torch's autograd, also under checkpointing and in CUDA graphs."""

import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from support.autograd import (
    COUNTS,
    assert_layer_matches,
    assert_same_bits,
    biased_layer,
    gradients,
    leaves_of,
    ragged_gemm,
)
from support.backends import every_device, native, through_parts
from support.calls import random_gemm, random_layer, random_moe
from support.compare import assert_exact
from support.layers import MANY, make, tokens_for
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import moiety


def test_some_matrices_of_a_list_may_be_frozen():
    call = ragged_gemm("cpu")
    w = [matrix.clone().requires_grad_(e == 2) for e, matrix in enumerate(call["w"])]
    moiety.grouped_gemm(**call | {"w": w}).sum().backward()
    assert [matrix.grad is not None for matrix in w] == [False, False, True, False]


def test_a_selection_bias_has_no_gradient():
    bias = torch.zeros(8, requires_grad=True)
    routing = moiety.route(torch.randn(3, 8), 2, bias=bias)
    routing.weights.sum().backward()
    assert bias.grad is None
    assert not routing.ids.requires_grad


@pytest.mark.parametrize("name", ["x", "w1", "w2", "weights", "bias1", "bias2"])
def test_only_the_gradients_that_are_needed_are_computed(name, monkeypatch):
    backward, asked = moiety.fused_moe_backward, []
    monkeypatch.setattr(
        moiety._backward, "fused_moe_backward", lambda *a, **k: asked.append(k["needs"]) or backward(*a, **k)
    )
    assert_layer_matches(biased_layer("cpu"), names=[name])
    assert asked == [[name]]


def test_a_layer_object_follows_weights_that_are_unfrozen_later():
    settings = random_moe("cpu")
    layer = make(settings)
    settings["w1"].requires_grad_()
    layer(tokens_for(settings, 9)).sum().backward()
    assert settings["w1"].grad.any()


@every_device
def test_a_layer_keeps_only_its_inputs_and_the_preactivation(backend):
    call, _ = leaves_of(biased_layer(backend.device))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        moiety.fused_moe(**call)
    [preactivation] = (t for t in kept if not any(t is value for value in call.values()))
    assert (preactivation.shape, preactivation.dtype) == ((270, 144), call["x"].dtype)


def test_quantized_weights_live_as_long_as_a_graph_needs_them():
    call, leaves = leaves_of(random_gemm("cpu", COUNTS, 32, 32), ["x"])
    with torch.inference_mode():
        w = moiety.quantize(call.pop("w"), "int8")
    out, held = moiety.grouped_gemm(**call, w=w), weakref.ref(w._arrays[0])
    del w
    gc.collect()
    out.sum().backward()
    assert all(leaf.grad.any() for leaf in leaves.values())
    assert held() is None


def test_quantized_weights_outlive_a_hook_that_saves_copies():
    call, leaves = leaves_of(random_gemm("cpu", COUNTS, 32, 32), ["x"])
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        out = moiety.grouped_gemm(**call | {"w": moiety.quantize(call["w"], "int8")})
    for retained in (True, False):
        gc.collect()
        assert torch.autograd.grad(out.sum(), list(leaves.values()), retain_graph=retained)[0].any()


@pytest.mark.parametrize("recomputed", [False, True])
def test_quantized_weights_are_not_wrapped_again(recomputed):
    call, _ = leaves_of(random_layer("cpu"), ["x"])
    call |= {name: moiety.quantize(call[name], "int8") for name in ("w1", "w2")}
    layer = partial(checkpoint, moiety.fused_moe, use_reentrant=False) if recomputed else moiety.fused_moe
    with mock.patch.object(moiety.QuantizedWeights, "__init__", side_effect=AssertionError):
        layer(**call).sum().backward()
    assert call["x"].grad.any()


def test_the_backward_pass_reads_the_quantized_weights_that_a_hook_saved():
    call, _ = leaves_of(random_gemm("cpu", COUNTS, 32, 32), ["x"])
    w, other = moiety.quantize(call["w"], "int8"), moiety.quantize(-call.pop("w"), "int8")
    [expected] = torch.autograd.grad(moiety.grouped_gemm(**call, w=w).sum(), call["x"])
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        out = moiety.grouped_gemm(**call, w=w)
    w.copy_(other)
    assert_same_bits(torch.autograd.grad(out.sum(), call["x"])[0], expected)


def test_a_whole_layer_saves_no_placeholders():
    settings, kept = random_moe("cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        make(settings)(tokens_for(settings, 9).requires_grad_())
    assert kept and all(t.numel() for t in kept)


def test_a_call_may_lie_inside_a_transform_of_other_tensors():
    call, _ = leaves_of(random_layer("cpu"))
    out, scales = moiety.fused_moe(**call), torch.tensor([1.0, 2.0]).to(call["x"])
    scaled = torch.vmap(lambda scale: moiety.fused_moe(**call) * scale)(scales)
    assert_same_bits(scaled, out * scales[:, None, None])


def test_a_vectorized_jacobian():
    jacobian = partial(
        torch.autograd.functional.jacobian, lambda logits: moiety.route(logits, 2).weights, torch.randn(3, 8)
    )
    assert_same_bits(jacobian(vectorize=True), jacobian())


def test_what_is_returned_for_a_backward_pass_by_hand_is_detached():
    call, _ = leaves_of(ragged_gemm("cpu"))
    out, preactivation = moiety.grouped_gemm(**call, activation="swiglu", return_preactivation=True)
    assert out.requires_grad
    assert not preactivation.requires_grad
    assert_exact(preactivation, moiety.grouped_gemm(**call).detach())
    out, preactivation = moiety.fused_moe(
        **native(leaves_of(random_layer("cpu"))[0]), return_preactivation=True
    )
    assert out.requires_grad
    assert not preactivation.requires_grad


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
