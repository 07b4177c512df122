"""The public functions under torch's autocast."""

import torch
from support.arrays import BF16, FP32, offsets_of
from support.autograd import assert_same_bits, biased_layer, gradients, leaves_of, ragged_gemm
from support.backends import every_device
from support.card import half
from support.compare import assert_rows_are

import moiety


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
    call, leaves = leaves_of(ragged_gemm("cpu", dtype=FP32))
    out = moiety.grouped_gemm(**call)
    expected = torch.autograd.grad(out, list(leaves.values()), out, retain_graph=True)
    with torch.autocast("cpu", BF16):
        assert_same_bits(torch.autograd.grad(out, list(leaves.values()), out), expected)
