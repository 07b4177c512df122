"""The layer's backward pass through frozen, quantized weights."""

import pytest
import torch
from support.arrays import integers, place
from support.backends import Backend, every_device
from support.calls import random_ids, random_layer
from support.card import half
from support.formats import FORMATS
from support.gradients import (
    assert_gradient_close,
    backward,
    backward_steps,
    check_gradients,
    dequantizing_tactic,
    expected_gradients,
    forward,
    random_like,
    with_biases,
)

import moiety


def quantized(call, form):
    """The call with quantized weights, and their values."""
    weights = {name: moiety.quantize(call[name], form) for name in ("w1", "w2")}
    return call | weights, {name: w.dequantize() for name, w in weights.items()}


@pytest.mark.parametrize("form", FORMATS)
def test_gradients_flow_through_every_format(form):
    call, values = quantized(with_biases(random_layer("cpu", hidden=256, width=160)), form)
    check_gradients(Backend("cpu"), call, values=values)


@pytest.mark.per_card
@every_device
@pytest.mark.parametrize("form", ["int4", "mxfp4"])
def test_gradients_flow_through_packed_weights(backend, form):
    call, values = quantized(random_layer(backend.device, hidden=264, width=200), form)
    check_gradients(backend, call, values=values)
    steps = ["sort", "dequantize", "dglu", "d_weights", "dequantize", "dx", "combine"]
    assert backward_steps(call, tactic=dequantizing_tactic(backend.device)) == steps


@every_device
def test_gradients_flow_through_fp8_weights(backend):
    """A card with FP8 quantizes x in the forward pass, which changes none of these values."""
    call = random_layer(backend.device, hidden=256, width=128)
    call["x"] = place(integers(90, 256), half(backend.device), backend.device)
    frozen, values = quantized(call, "fp8_block")
    check_gradients(backend, frozen, values=values)

    codes = {name: call[name].to(torch.float8_e4m3fn) for name in ("w1", "w2")}
    check_gradients(backend, call | codes, values=codes)
    check_gradients(
        backend, call | {name: [matrix.clone() for matrix in w] for name, w in codes.items()}, values=codes
    )


@every_device
def test_one_quantized_weight_beside_a_trained_one(backend):
    call = random_layer(backend.device, hidden=264, width=200)
    frozen, values = quantized(call, "int4")
    for name in ("w1", "w2"):
        check_gradients(backend, call | {name: frozen[name]}, values={name: values[name]})


@pytest.mark.slow
@every_device
def test_large_quantized_weights_are_dequantized_a_few_experts_at_a_time(backend):
    """w1 would take 140 MiB in 16 bits, and w2 70 MiB. Their 35 experts repeat four."""
    few = random_layer(backend.device, random_ids(40, 2, 36), 4, hidden=1024, width=1024)
    few["expert_activation"] = (2 * torch.rand(4, 3) + torch.tensor([0.5, 0, 20])).to(backend.device)
    frozen, values = quantized(few, "int4")
    repeated = [e % 4 for e in range(35)]
    call = few | {name: frozen[name][repeated] for name in ("w1", "w2", "expert_activation")}
    dout = random_like(call["x"])
    tactic = dequantizing_tactic(backend.device)
    gradients = backward(backend, call, dout, tactic)
    expected = expected_gradients(
        few | values | {"ids": torch.where(call["ids"] < 35, call["ids"] % 4, -1)}, dout
    )
    for name in ("x", "weights"):
        assert_gradient_close(getattr(gradients, name), expected[name], name)
    _, z = forward(backend, call)
    plan = moiety.explain(moiety.fused_moe_backward, dout, **call, preactivation=z, tactic=tactic)
    assert plan.workspace_bytes < 65 << 20
