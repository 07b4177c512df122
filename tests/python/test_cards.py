"""Each card runs the family that suits it, within its shared memory and within a cap on SMs."""

from pathlib import Path

import pytest
import torch
from support import oracle, process
from support.arrays import BF16, FP16, FP32, name_of
from support.backends import TACTICS, every_device, every_gpu_tactic, families, gemm_kernels
from support.calls import integer_gemm, integer_layer, random_gemm, random_ids, random_layer, separated
from support.card import CARD, half
from support.compare import assert_close, assert_exact, assert_layer_close

import moiety


@pytest.mark.gpu
@pytest.mark.per_card
def test_every_family_that_the_card_can_run_is_tested():
    assert {backend.family for backend in TACTICS["cuda"]} == set(CARD.families(half("cuda")))


@pytest.mark.gpu
@pytest.mark.per_card
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=name_of)
def test_large_calls_run_on_the_cards_fastest_family(dtype):
    fastest = {CARD.families(dtype)[0]}
    gemm = random_gemm("cuda", [2000, 2100, 1900, 2192], n=1024, k=1024, dtype=dtype)
    assert families(moiety.grouped_gemm, **gemm) == fastest
    assert_close(moiety.grouped_gemm(**gemm), oracle.grouped_gemm(**gemm), gemm["offsets"])
    layer = random_layer("cuda", random_ids(4096, 2, 4), 4, hidden=1024, width=1024, dtype=dtype)
    assert families(moiety.fused_moe, **layer) == fastest
    assert_layer_close(moiety.fused_moe(**layer), oracle.fused_moe(**layer))


@pytest.mark.gpu
@pytest.mark.per_card
@every_gpu_tactic
def test_a_whole_card_has_room_for_every_tactics_clusters(backend):
    call = random_gemm("cuda", dtype=half("cuda"))
    [kernel] = gemm_kernels(moiety.explain(moiety.grouped_gemm, **call, tactic=backend.tactic))
    assert kernel.tactic == backend.tactic


@pytest.mark.gpu
@pytest.mark.per_card
def test_small_aligned_calls_run_on_tensor_cores():
    """Where there are two such families, either may win. Forced tactics skip when refused; this does not."""
    fast = set(CARD.families(half("cuda"))[:-1]) or {"simt"}
    gemms = [integer_gemm("cuda", n=203, k=61), integer_gemm("cuda", dtype=FP16, order="column")]
    for call in [*gemms, *(call | {"w": separated(call["w"])} for call in gemms)]:
        assert families(moiety.grouped_gemm, **call) <= fast
    for call in (integer_layer("cuda"), random_layer("cuda", width=83)):
        assert families(moiety.fused_moe, **call) <= fast


@pytest.mark.gpu
@pytest.mark.per_card
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=name_of)
def test_offered_tactics_fit_and_refused_ones_say_why_and_cannot_be_forced(dtype):
    call = integer_gemm("cuda", dtype=dtype)
    [kernel] = gemm_kernels(moiety.explain(moiety.grouped_gemm, **call))
    offered = [tactic for tactic in kernel.tactics if not tactic.refused]
    assert {tactic.family for tactic in offered} == set(CARD.families(dtype))
    assert all(tactic.shared_bytes <= CARD.shared_per_block for tactic in offered)
    for tactic in set(kernel.tactics) - set(offered):
        with pytest.raises(ValueError, match=tactic.name) as error:
            moiety.grouped_gemm(**call, tactic=tactic.name)
        assert tactic.refused in str(error.value)


@pytest.mark.gpu
@pytest.mark.slow
def test_a_layer_fits_the_shared_memory_of_an_l40s():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("an older card cannot emulate an L40S")
    program = f"""
        import sys
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import moiety
        from support import calls, compare, oracle
        for width in (512, 1024):
            call = calls.random_layer("cuda", calls.random_ids(1024, 2, 8), 8, hidden=1024, width=width)
            kernels = moiety.explain(moiety.fused_moe, **call).kernels
            assert all(kernel.shared_bytes <= 101_376 for kernel in kernels), kernels
            compare.assert_layer_close(moiety.fused_moe(**call), oracle.fused_moe(**call))
            print(call["x"].dtype, *(kernel.family for kernel in kernels if kernel.step in ("up", "down")))
    """
    assert process.run(program, MOIETY_EMULATE="L40S").splitlines() == ["torch.bfloat16 mma mma"] * 2


def capped(operation, cap, **call):
    """The result under the cap, which the plan must respect."""
    plan = moiety.explain(operation, **call, max_sms=cap)
    if plan.device != "CPU":
        assert all(0 < kernel.blocks <= cap for kernel in plan.kernels), plan
    return operation(**call, max_sms=cap)


@pytest.mark.per_card
@every_gpu_tactic
def test_a_cap_on_sms_changes_no_bit(backend):
    gemm = random_gemm("cuda", [700, 0, 1300, 41], n=1040) | {"activation": "swiglu"}
    layer = random_layer("cuda", random_ids(1500, 3, 6))
    cluster = 8 if backend.tactic.endswith("_split") else 2
    for operation, call in [(moiety.grouped_gemm, gemm), (moiety.fused_moe, layer)]:
        whole = operation(**call, tactic=backend.tactic)
        for cap in (cluster, 3 * cluster + 1):
            assert_exact(capped(operation, cap, **call, tactic=backend.tactic), whole)


@pytest.mark.per_card
@pytest.mark.parametrize("cap", [1, 5, 2**40])
@every_device
def test_every_operation_takes_a_cap_on_sms(backend, cap):
    call = integer_layer(backend.device, random_ids(4200, 3, 7))
    assert_exact(capped(moiety.fused_moe, cap, **call), oracle.fused_moe(**call))
    slots = {"x": call["x"], "ids": call["ids"], "num_experts": 6}
    permuted = capped(moiety.permute, cap, **slots)
    for array, expected in zip(permuted, oracle.permute(**slots), strict=True):
        assert_exact(array, expected)
    rows = {"y": permuted.x, "rows": permuted.rows, "weights": call["weights"]}
    assert_exact(capped(moiety.combine, cap, **rows), oracle.combine(**rows))
    gemm = integer_gemm(backend.device)
    assert_exact(capped(moiety.grouped_gemm, cap, **gemm), oracle.grouped_gemm(**gemm))


@pytest.mark.parametrize(("cap", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError)])
def test_a_cap_on_sms_is_a_positive_integer(cap, error):
    with pytest.raises(error, match="fused_moe: max_sms must be"):
        moiety.fused_moe(**integer_layer("cpu"), max_sms=cap)
