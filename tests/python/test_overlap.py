"""Steps of a sorted layer that run at the same time on a GPU. Under an SM cap they do not."""

import pytest
import torch
from support import oracle
from support.backends import on, tactics_of
from support.calls import random_ids, random_layer
from support.compare import assert_exact, relative_error

import moiety

pytestmark = pytest.mark.gpu


def quantized(call, format):
    return call | {name: moiety.quantize(call[name], format) for name in ("w1", "w2") if format}


def check_against_a_cap(backend, format):
    """The up GEMM takes several waves, so the down GEMM finds its first groups finished and its last not.

    The calls share a workspace and differ in x and ids, so reading too early gives the last call's values.
    """
    call = quantized(random_layer("cuda", random_ids(700, 4, 96), 96, hidden=512, width=1024), format)
    room = backend.explain(moiety.fused_moe, call).workspace_bytes
    call |= {"tactic": backend.tactic, "workspace": torch.empty(room, dtype=torch.uint8, device="cuda")}
    calls = [
        call | {"x": torch.randn_like(call["x"]), "ids": random_ids(700, 4, experts).cuda()}
        for experts in (96, 96, 40, 96, 3, 96)
    ]
    expected = [moiety.fused_moe(**each, max_sms=64) for each in calls]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # in which the launches follow each other with no gap
        outs = [moiety.fused_moe(**each) for each in calls]
    for _ in range(10):
        graph.replay()
        assert_exact(torch.cat(outs), torch.cat(expected))


@on(tactics_of("cuda"))
def test_the_down_gemm_starts_before_the_up_gemm_has_ended(backend):
    check_against_a_cap(backend, None)


@on(tactics_of("cuda", "packed"))
def test_also_with_packed_weights(backend):
    check_against_a_cap(backend, "int4")


@on([backend for backend in tactics_of("cuda", "fp8") if "144" not in str(backend)])
def test_also_with_fp8_weights_and_their_scales(backend):
    check_against_a_cap(backend, "fp8_block")


@pytest.mark.per_card
@pytest.mark.sanitizer
@pytest.mark.parametrize("format", ["fp8_block", "fp8_channel"])
@pytest.mark.parametrize("tokens", [9, 3100])
def test_x_is_quantized_beside_the_sort(tokens, format):
    """Over 12,288 slots the sort takes two launches. With one SM, the same block does both jobs."""
    plain = random_layer("cpu", random_ids(tokens, 4, 7), hidden=656, width=48)
    call = quantized(plain, format)
    expected = oracle.fused_moe(**call | {name: call[name].dequantize() for name in ("w1", "w2")})
    call = {name: value.to("cuda") for name, value in call.items() if name != "activation"}
    out = moiety.fused_moe(**call, batch_invariant=True).cpu()
    assert relative_error(out, expected) < 0.027 * 5**0.5
    assert_exact(moiety.fused_moe(**call, batch_invariant=True, max_sms=1).cpu(), out)
