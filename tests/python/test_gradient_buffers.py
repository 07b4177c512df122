"""The weights' gradients, added straight to buffers of the trainer's own."""

import pytest
import torch
from support.arrays import BF16, FP32, Guarded
from support.backends import every_device
from support.calls import ids_with_counts, random_layer
from support.compare import raises
from support.gradients import assert_gradient_close, expected_gradients, random_like, run_guarded
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import moiety
import moiety.nn

WEIGHTS = ("w1", "w2")


def layer_with_an_idle_expert(device):
    return random_layer(device, ids_with_counts([70, 0, 30], 2), experts=3)


def buffers_for(call):
    return {f"{name}_grad": torch.zeros_like(call[name], dtype=FP32) for name in WEIGHTS}


@every_device
def test_they_are_added_without_being_rounded(backend):
    call = layer_with_an_idle_expert(backend.device)
    dout = random_like(call["x"])
    call_back = call | {"dout": dout, "preactivation": moiety.fused_moe(**call, return_preactivation=True)[1]}
    frames = {name: Guarded(call[name].shape, FP32, backend.device) for name in WEIGHTS}
    buffers = {f"{name}_grad": frame.array.fill_(1024) for name, frame in frames.items()}
    for _ in range(2):
        gradients = run_guarded(moiety.fused_moe_backward, backend.device, **call_back, **buffers)
    expected = expected_gradients(call, dout)
    for name, frame in frames.items():
        assert getattr(gradients, name) is buffers[f"{name}_grad"]
        assert_gradient_close(frame.array - 1024, 2 * expected[name], name)
        frame.assert_intact(name)
    assert gradients.x.equal(moiety.fused_moe_backward(**call_back).x)


def test_one_that_is_not_needed_is_left_alone():
    call = layer_with_an_idle_expert("cpu")
    _, z = moiety.fused_moe(**call, return_preactivation=True)
    buffers = buffers_for(call)
    assert moiety.fused_moe_backward(call["x"], **call, preactivation=z, **buffers, needs=["w2"]).w1 is None
    assert [bool(buffer.any()) for buffer in buffers.values()] == [False, True]
    with raises(ValueError, "w1_grad has shape"):
        moiety.fused_moe_backward(call["x"], **call, preactivation=z, w1_grad=buffers["w2_grad"])


class Watching(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("way", ["eager", "watched", "compiled", "checkpointed"])
def test_autograd_adds_micro_batches_in_any_order(way):
    call = layer_with_an_idle_expert("cpu")
    buffers, douts = buffers_for(call), [random_like(call["x"]) for _ in range(2)]
    leaves = {name: call[name].detach().requires_grad_() for name in ("x", *WEIGHTS)}

    def forward():
        return moiety.fused_moe(**call | leaves, **buffers)

    ways = {
        "compiled": torch.compile(forward, backend="aot_eager"),
        "checkpointed": lambda: checkpoint(forward, use_reentrant=False),
    }
    with Watching() if way == "watched" else torch.enable_grad():
        outs = [ways.get(way, forward)() for _ in douts]
        for out, dout in zip(outs, douts, strict=True):
            out.backward(dout)
    expected = expected_gradients(call, douts[0].double() + douts[1])
    assert_gradient_close(leaves["x"].grad, expected["x"])
    for name in WEIGHTS:
        assert leaves[name].grad is None
        assert_gradient_close(buffers[f"{name}_grad"], expected[name], name)


@pytest.mark.parametrize("recomputed", [False, True])
def test_a_pass_adds_only_the_gradients_that_it_asks_for(recomputed):
    call = layer_with_an_idle_expert("cpu")
    buffers = buffers_for(call)
    leaves = {name: call[name].detach().requires_grad_() for name in ("x", *WEIGHTS)}

    def forward():
        return moiety.fused_moe(**call | leaves, **buffers).sum()

    loss = checkpoint(forward, use_reentrant=False) if recomputed else forward()
    torch.autograd.grad(loss, leaves["x"], retain_graph=True)
    assert [bool(buffer.any()) for buffer in buffers.values()] == [False, False]
    loss.backward(inputs=[leaves["w2"]], retain_graph=True)
    assert [bool(buffer.any()) for buffer in buffers.values()] == [False, True]
    once = buffers["w2_grad"].clone()
    assert torch.autograd.grad(loss, leaves["w1"], allow_unused=True) == (None,)
    assert buffers["w1_grad"].any()
    assert buffers["w2_grad"].equal(once)


def test_a_module_adds_only_the_gradient_that_has_a_buffer():
    layer = moiety.nn.MoE(32, 16, 4, 2, shared_intermediate=16, dtype=BF16)
    x = torch.randn(20, 32, dtype=BF16)
    layer(x).sum().backward()
    expected = {name: parameter.grad for name, parameter in layer.named_parameters()}
    layer.zero_grad()
    layer.w2_grad = torch.zeros_like(layer.w2, dtype=FP32)
    layer(x).sum().backward()
    assert layer.w2.grad is None
    assert layer.w2_grad.to(BF16).equal(expected.pop("w2"))
    for name, gradient in expected.items():
        assert getattr(layer, name).grad.equal(gradient), name
