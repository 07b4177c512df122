"""Steps of a sorted layer that run at the same time on a GPU. Under an SM cap they do not."""

from functools import partial

import pytest
import torch
from support import oracle
from support.backends import on, tactics_of
from support.calls import random_ids, random_layer
from support.card import CARD, half
from support.compare import assert_exact, relative_error

import moiety

pytestmark = pytest.mark.gpu


def wgmma_tactics(codes=None):
    return [backend for backend in tactics_of("cuda", codes) if backend.family in ("wgmma", None)]


def quantized(call, format):
    return call | {name: moiety.quantize(call[name], format) for name in ("w1", "w2") if format}


def ids_below(experts):
    ids = random_ids(700, 4, 96).cuda()
    return ids.where(ids < experts, -1)


def check_against_a_cap(backend, format, share=1, width=976, **options):
    """With many experts the down GEMM finds its first groups long finished; with about a wave of tiles, only
    just. The calls share a workspace, so reading too early gives the last call's values.
    """
    normal = partial(torch.randn, dtype=half("cuda"), device="cuda")
    call = {
        "x": normal(700, 2048),
        "w1": normal(96, 2 * width, 2048) / 45,
        "w2": normal(96, 2048, width) / 31,
    }
    call = quantized(call, format) | {"ids": ids_below(96), "weights": normal(700, 4)} | options
    room = int(share * backend.explain(moiety.fused_moe, call).workspace_bytes)
    call |= {"tactic": backend.tactic, "workspace": torch.empty(room, dtype=torch.uint8, device="cuda")}
    calls = [call | {"x": torch.randn_like(call["x"]), "ids": ids_below(n)} for n in (96, 3, 9, 17, 18, 40)]

    def outputs(**cap):
        results = [moiety.fused_moe(**each, **cap) for each in calls]
        return torch.cat([result[0] if isinstance(result, tuple) else result for result in results])

    expected, graph = outputs(max_sms=64), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # in which the launches follow each other with no gap
        out = outputs()
    for _ in range(10):
        graph.replay()
        assert_exact(out, expected)


@pytest.mark.parametrize("options", [{}, {"share": 0.6}, {"return_preactivation": True}], ids=str)
@on(wgmma_tactics())
def test_the_down_gemm_starts_before_the_up_gemm_has_ended(backend, options):
    check_against_a_cap(backend, None, **options)


@on(wgmma_tactics("packed"))
def test_also_with_packed_weights(backend):
    check_against_a_cap(backend, "int4")


@on([backend for backend in wgmma_tactics("fp8") if "256x128" in str(backend)])
@pytest.mark.parametrize("width", [976, 1024], ids=["tokens on N", "tokens on M"])
def test_also_with_fp8_weights_and_their_scales(backend, width):
    check_against_a_cap(backend, "fp8_block", width=width)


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
    first = moiety.explain(moiety.fused_moe, **call, batch_invariant=True).kernels[0]
    assert first.step == ("recode and sort" if CARD.has_fp8 else "sort")
    out = moiety.fused_moe(**call, batch_invariant=True).cpu()
    assert relative_error(out, expected) < 0.027 * 5**0.5
    assert_exact(moiety.fused_moe(**call, batch_invariant=True, max_sms=1).cpu(), out)
