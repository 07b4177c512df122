"""A small pass through every kernel, for compute-sanitizer. docs/testing.md has the commands.

The oracle runs on the CPU here, so that few of torch's kernels are instrumented. The GEMM kernels are ones
that the rest of the suite compiles.
"""

import pytest
import torch
from support import oracle
from support.arrays import BF16, FP32, integers, offsets_of, place, sparse_integers
from support.backends import Backend, every_device, every_family, every_tactic, on, tactics_of
from support.calls import (
    ids_with_counts,
    integer_gemm,
    integer_layer,
    random_ids,
    random_layer,
    random_moe,
    separated,
)
from support.card import half
from support.compare import assert_exact, assert_layer_close
from support.gradients import backward, expected_gradients

import moiety

pytestmark = pytest.mark.sanitizer
COUNTS = [3, 0, 41]


def on_host(call):
    return {name: value.cpu() if torch.is_tensor(value) else value for name, value in call.items()}


@every_tactic
def test_a_layer_with_gather_and_staged_stores(backend):
    """Twelve steps of K wrap the longest ring of stages."""
    call = integer_layer(backend.device, ids_with_counts(COUNTS, 3), len(COUNTS), hidden=712, width=24)
    assert_exact(backend.fused_moe(**call).cpu(), oracle.fused_moe(**on_host(call)))


@every_tactic
def test_a_gemm_with_separate_weights_and_direct_stores(backend):
    call = integer_gemm(backend.device, COUNTS, n=75, k=70)
    call["row_bias"] = place(integers(len(call["x"]), 75), BF16, backend.device)
    expected = oracle.grouped_gemm(**on_host(call))
    onto = integers(*expected.shape)
    out = backend.grouped_gemm(**call | {"w": separated(call["w"])}, out_dtype=FP32, onto=onto)
    assert_exact(out.cpu(), expected + onto, call["offsets"].cpu())


@every_tactic
def test_a_gemm_whose_blocks_take_a_second_tile(backend):
    call = integer_gemm(backend.device, [1] * 20, n=8, k=8)
    assert_exact(
        backend.grouped_gemm(**call, max_sms=8).cpu(),
        oracle.grouped_gemm(**on_host(call)),
        call["offsets"].cpu(),
    )


@every_family
def test_the_backward_pass_of_a_layer(backend):
    call = integer_layer(backend.device, ids_with_counts(COUNTS, 3), len(COUNTS), hidden=264, width=24)
    dout = place(sparse_integers(*call["x"].shape), call["x"].dtype, backend.device)
    gradients = backward(backend, call, dout)
    for name, expected in expected_gradients(on_host(call), dout.cpu()).items():
        assert_exact(getattr(gradients, name).cpu().flatten(), expected.flatten())


@every_device
def test_a_wgrad_whose_long_group_is_cut(backend):
    dy, x = (integers(2100, 8).to(half(backend.device)) for _ in range(2))
    offsets = offsets_of([5, 2095], backend.device)
    out = moiety.grouped_wgrad(dy.to(backend.device), x.to(backend.device), offsets, out_dtype=FP32)
    assert_exact(out[1].cpu(), dy[5:].double().T @ x[5:].double())


def check_quantized_layer(backend, format, counts):
    """K takes more stages than any ring has. FP8 may round x and the activations, by 2.7% each."""
    call = random_layer("cpu", ids_with_counts(counts, 3), len(counts), hidden=1168, width=48)
    quantized = {name: moiety.quantize(call[name], format) for name in ("w1", "w2")}
    expected = oracle.fused_moe(**call | {name: w.dequantize() for name, w in quantized.items()})
    moved = {name: value.to("cuda") for name, value in (call | quantized).items() if name != "activation"}
    out = backend.fused_moe(**moved).cpu()
    assert (out - expected).norm() < (0.027 * 5**0.5 if "fp8" in format else 5e-3) * expected.norm()


@on(tactics_of("cuda", "packed", choosy=True))
def test_a_layer_of_packed_weights(backend):
    check_quantized_layer(backend, "mxfp4", COUNTS)


@on([backend for backend in tactics_of("cuda", "fp8") if "144" not in str(backend)])
def test_a_layer_of_fp8_weights(backend):
    check_quantized_layer(backend, "fp8_block", [3, 0, 141])


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8_block", "int4"])
def test_a_small_batch_of_quantized_weights(format):
    check_quantized_layer(Backend("cuda"), format, [2, 1, 3])


@pytest.mark.parametrize(("tokens", "hidden"), [(5, 7), (1100, 8), (3100, 8)])
@every_device
def test_sort_spread_and_combine(backend, tokens, hidden):
    """Over 12,288 slots, the sort takes two launches."""
    x, ids, weights = integers(tokens, hidden).to(BF16), random_ids(tokens, 4, 42) - 1, torch.ones(tokens, 4)
    permuted = moiety.permute(x.to(backend.device), ids.to(backend.device), 40)
    y, _, rows = expected = oracle.permute(x, ids, 40)
    for array, right in zip(permuted, expected, strict=True):
        assert_exact(array.cpu(), right)
    out = moiety.combine(permuted.x, permuted.rows, weights.to(backend.device))
    assert_exact(out.cpu(), oracle.combine(y, rows, weights))


@pytest.mark.parametrize(("experts", "groups"), [(6, 3), (255, 51)])
@every_device
def test_route_with_warps_that_take_a_second_token(backend, experts, groups):
    logits, bias = torch.randn(9, experts), torch.randn(experts)
    settings = {"top_k": 4, "groups": groups, "top_groups": 2}
    ids, weights = moiety.route(
        logits.to(backend.device), bias=bias.to(backend.device), **settings, max_sms=1
    )
    expected = oracle.route(logits, bias=bias, **settings)
    assert_exact(ids.cpu(), expected[0])
    torch.testing.assert_close(weights.cpu(), expected[1].float())


@pytest.mark.parametrize("tokens", [3, 70])
@every_device
def test_a_layer_object_with_its_router_and_a_gated_shared_expert(backend, tokens):
    settings = random_moe(backend.device)
    shared = settings.pop("shared")
    x = torch.randn(tokens, 136).to(settings["w1"].dtype)
    out = moiety.MoE(**settings, shared=moiety.SharedExpert(**shared))(x.to(backend.device))
    assert_layer_close(out.cpu(), oracle.moe(x, **on_host(settings), shared=on_host(shared)))
