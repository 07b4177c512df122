"""The layer's workspace, and working in chunks under a cap."""

from functools import partial

import pytest
import torch
from support import oracle
from support.arrays import BF16, Guarded
from support.backends import every_device, every_family, every_tactic
from support.calls import integer_layer, random_ids, random_moe, separated
from support.card import CARD
from support.compare import assert_exact

import moiety


def layer_and_size(device):
    call = integer_layer(device, random_ids(1001, 3, 7))  # one id in seven is skipped
    whole = moiety.explain(moiety.fused_moe, **call)
    assert whole.chunks == 1
    return call, whole.workspace_bytes


@every_device
def test_qwen3_30b_a3b_at_8192_tokens_needs_under_400_mib(backend):
    def empty(*shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device=backend.device)

    # The experts overlap in memory, which spares the test a gigabyte.
    w1, w2 = (empty(2**22).as_strided((128, n, k), (8, k, 1)) for n, k in [(1536, 2048), (2048, 768)])
    routing = empty(8192, 8, dtype=torch.int32), empty(8192, 8, dtype=torch.float32)
    explanation = moiety.explain(moiety.fused_moe, empty(8192, 2048), w1, w2, *routing)
    assert explanation.workspace_bytes < 400 * 2**20
    assert explanation.chunks == 1


@pytest.mark.gpu
@pytest.mark.skipif(CARD is None or CARD.architecture != 90, reason="needs an up GEMM that writes FP8")
def test_a_rank_of_deepseek_v3_at_8192_tokens_needs_under_400_mib():
    def fp8(n, k):
        codes = torch.empty(32, n, k, dtype=torch.float8_e4m3fn, device="cuda")
        scales = torch.ones(32, n // 128, k // 128, device="cuda")
        return moiety.QuantizedWeights.from_fp8(codes, scales, copy=False)

    x, weights = torch.empty(8192, 7168, dtype=BF16, device="cuda"), torch.empty(8192, 8, device="cuda")
    explanation = moiety.explain(
        moiety.fused_moe, x, fp8(4096, 7168), fp8(7168, 2048), weights.int(), weights
    )
    assert explanation.workspace_bytes < 400 * 2**20
    assert explanation.chunks == 1


@pytest.mark.slow
@every_family
def test_outputs_that_outgrow_the_workspace_are_taken_in_slabs_of_columns(backend):
    """A slot takes memory whether or not it is this rank's. On the CPU nearly none is."""
    tokens, top_k, hidden = 1400, 64, 2824
    call = integer_layer(backend.device, random_ids(tokens, top_k, 6), hidden=hidden, width=8)
    call["x"][:, 200:] = 0  # or the sums would be rounded
    call["ids"][:, 2 if backend.device == "cpu" else top_k :] = -1
    explanation = backend.explain(moiety.fused_moe, call)
    assert (explanation.chunks, tokens * top_k * hidden * 2 > explanation.workspace_bytes) == (1, True)
    out = moiety.fused_moe(**call, tactic=backend.tactic)
    assert_exact(out, moiety.fused_moe(**call, tactic=backend.tactic, max_workspace_bytes=2**25))
    last = {name: call[name][-50:] for name in ("x", "ids", "weights")}
    assert_exact(out[-50:], oracle.fused_moe(**call | last))


@pytest.mark.parametrize("share", [0.99, 0.3, 0.02])
@every_tactic
def test_a_cap_is_honoured_by_working_in_chunks(backend, share):
    call, size = layer_and_size(backend.device)
    capped = call | {"max_workspace_bytes": int(size * share)}
    explanation = backend.explain(moiety.fused_moe, capped)
    assert explanation.workspace_bytes <= size * share
    assert explanation.chunks > 1
    assert_exact(backend.fused_moe(**capped), oracle.fused_moe(**call))


@pytest.mark.parametrize("share", [0.25, 2])
@every_device
def test_a_callers_workspace_is_the_cap(backend, share):
    call, size = layer_and_size(backend.device)
    call |= {name: separated(call[name]) for name in ("w1", "w2")}
    workspace = Guarded((1, int(size * share)), torch.uint8, backend.device, "odd")
    chunks = moiety.explain(moiety.fused_moe, **call, workspace=workspace.array[0]).chunks
    assert (chunks > 1) == (share < 1)
    assert_exact(moiety.fused_moe(**call, workspace=workspace.array[0]), oracle.fused_moe(**call))
    assert (workspace.array != 0xFF).any()
    workspace.assert_intact("the workspace")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 4000])
def test_the_workspace_that_fp8_weights_ask_for_holds_the_whole_batch(tokens):
    """Where the up GEMM quantizes its output, that is less than other tactics would need."""
    settings = random_moe("cuda", hidden=256, width=256)
    w1, w2 = (moiety.quantize(settings[name], "fp8_block") for name in ("w1", "w2"))
    x = torch.zeros(tokens, 256, dtype=settings["w1"].dtype).cuda()
    routing = random_ids(tokens, 3, 6).cuda(), torch.ones(tokens, 3).cuda()

    def explain_block(**options):
        return moiety.explain(moiety.MoE(w1, w2, 3, router_weight=settings["router_weight"], **options), x)

    for explain in (explain_block, partial(moiety.explain, moiety.fused_moe, x, w1, w2, *routing)):
        needed = explain(batch_invariant=True).workspace_bytes
        capped = explain(batch_invariant=True, max_workspace_bytes=needed)
        assert (capped.chunks, capped.workspace_bytes) == (1, needed)


@pytest.mark.parametrize("share", [0.2, 2])
@every_device
def test_the_output_may_replace_x(backend, share):
    call, size = layer_and_size(backend.device)
    expected = oracle.fused_moe(**call)
    moiety.fused_moe(**call, out=call["x"], max_workspace_bytes=int(size * share))
    assert_exact(call["x"], expected)


@pytest.mark.gpu
def test_a_call_allocates_no_more_than_its_cap_and_its_output():
    call, size = layer_and_size("cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = moiety.fused_moe(**call, max_workspace_bytes=size // 8)
    rounding = 2 * 512  # torch's allocator rounds each block up
    assert torch.cuda.max_memory_allocated() - before <= size // 8 + out.nbytes + rounding
