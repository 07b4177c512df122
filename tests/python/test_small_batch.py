"""The two-launch layer for up to 8 tokens."""

import pytest
import torch
from support import oracle
from support.arrays import BF16, FP32, place
from support.backends import Backend, gemm_kernels
from support.calls import integer_layer, random_ids, random_layer, separated, unit_layer
from support.card import CARD
from support.compare import assert_exact, assert_layer_close, assert_rows_are

import moiety

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.per_card,
    pytest.mark.skipif(CARD is not None and CARD.architecture < 80, reason="needs cp.async"),
]

SMALL = Backend("cuda", "small_batch", "mma")

SHAPES = {  # E, top-k, H, I
    "tiny": (3, 2, 8, 8),
    "partial-stages": (6, 3, 136, 72),
    "one-expert": (1, 1, 264, 520),
    "long-up": (4, 2, 4104, 16),
    "long-down": (4, 2, 16, 4104),
    "several-strips-a-block": (5, 2, 4424, 40),
    "two-warps-of-slots": (20, 8, 136, 136),
}


def exact_layer(ids, *shape, **options):
    call = integer_layer("cuda", ids, *shape, **options)
    call["x"][:, 1000:] *= torch.rand_like(call["x"][:, 1000:]) < 0.02  # or long rows' sums would be rounded
    return call | {name: call[name].contiguous() for name in ("w1", "w2")}


def check_exact(call, **output):
    assert_exact(SMALL.fused_moe(**call, **output), oracle.fused_moe(**call))


@pytest.mark.parametrize("shape", SHAPES)
def test_matches_the_oracle_at_every_token_count(shape):
    experts, top_k, hidden, width = SHAPES[shape]
    ids = random_ids(8, top_k, experts)
    exact, rounded = (
        exact_layer(ids, experts, hidden, width),
        random_layer("cuda", ids, experts, hidden, width),
    )
    expected = oracle.fused_moe(**exact), oracle.fused_moe(**rounded)
    for tokens in range(9):

        def first(call, tokens=tokens):
            return call | {name: call[name][:tokens] for name in ("x", "ids", "weights")}

        assert_exact(SMALL.fused_moe(**first(exact)), expected[0][:tokens])
        if tokens and hidden > 16:  # fewer columns are too few to average the roundings
            assert_layer_close(SMALL.fused_moe(**first(rounded)), expected[1][:tokens])


@pytest.mark.sanitizer
@pytest.mark.parametrize("cap", [1, 3, None])
def test_runs_that_wrap_the_ring_and_split_units(cap):
    call = exact_layer(random_ids(5, 3, 5) - 1, 4, 712, 24) | {"max_sms": cap}
    host = {name: value.cpu() if torch.is_tensor(value) else value for name, value in call.items()}
    del host["max_sms"]
    assert_exact(SMALL.fused_moe(**call).cpu(), oracle.fused_moe(**host))


@pytest.mark.parametrize("layout", ["up_gate", "interleaved", "interleaved32"])
def test_gate_layouts(layout):
    check_exact(exact_layer(random_ids(3, 2, 4), 4, activation=oracle.Activation("reglu", layout=layout)))


def test_an_ungated_activation():
    call = random_layer("cuda", random_ids(3, 2, 4), 4, width=88, activation="relu2")
    assert_layer_close(SMALL.fused_moe(**call), oracle.fused_moe(**call))


def test_separate_weights_and_any_output():
    call = exact_layer(random_ids(4, 3, 6))
    check_exact(call | {name: separated(call[name]) for name in ("w1", "w2")})
    check_exact(call, out_dtype=FP32, out_order="odd")
    expected = oracle.fused_moe(**call)
    assert_exact(moiety.fused_moe(**call, out=call["x"], tactic=SMALL.tactic), expected)


@pytest.mark.skipif(CARD is not None and not CARD.has_fp8, reason="needs FP8")
def test_separate_fp8_weights():
    call = exact_layer(random_ids(4, 3, 6), 6, 144, 80)
    order = [3, 0, 5, 1, 4, 2]
    pools = {name: call[name][order].to(torch.float8_e4m3fn) for name in ("w1", "w2")}
    narrow = {name: [pool[order.index(expert)] for expert in range(6)] for name, pool in pools.items()}
    assert_exact(SMALL.fused_moe(**call | narrow), oracle.fused_moe(**call))


def test_any_ids_and_routing_weights():
    call = exact_layer(random_ids(7, 4, 12).long() - 2)
    call["weights"] = place(call["weights"], BF16, "cuda", "column")
    check_exact(call)
    check_exact(call | {"first_expert": 3})
    check_exact(call | {"expert_map": torch.tensor([5, -1, 0, 0, 3, 6, 2, -7], device="cuda")})


def test_absent_and_duplicate_slots():
    for ids, rows in [
        ([[0, -1], [-1, -1], [3, 4]], [0.3655, 0, 1.4621]),
        ([[-1, -1], [9, -1]], [0, 0]),
        ([[2, 2], [2, 2], [1, 2]], [2.1932, 2.1932, 1.8276]),
    ]:
        assert_rows_are(SMALL.fused_moe(**unit_layer("cuda", torch.tensor(ids))), rows)
    assert_rows_are(SMALL.fused_moe(**unit_layer("cuda", torch.zeros(2, 0, dtype=torch.int32))), [0, 0])


def test_nan_reaches_no_other_token_and_no_skipped_slot():
    call = random_layer("cuda", random_ids(8, 3, 6))
    call["ids"][2, 1] = -1
    clean = SMALL.fused_moe(**call)
    call["x"][0, 5], call["x"][4], call["weights"][7, 1] = torch.nan, torch.inf, torch.nan
    call["weights"][2, 1] = torch.nan
    out, spoiled = SMALL.fused_moe(**call), [0, 4, 7]
    assert out[spoiled].isnan().all()
    out[spoiled] = clean[spoiled]
    assert_exact(out, clean)


def test_the_same_call_gives_the_same_bits():
    call = random_layer("cuda", random_ids(8, 8, 16), experts=16, hidden=512, width=512)
    first = SMALL.fused_moe(**call)
    for _ in range(100):
        assert_exact(moiety.fused_moe(**call, tactic=SMALL.tactic), first)


def test_the_planner_chooses_it_for_small_layers_that_it_can_run():
    def steps(call):
        return [(kernel.step, kernel.tactic) for kernel in moiety.explain(moiety.fused_moe, **call).kernels]

    assert steps(random_layer("cuda", random_ids(8, 2, 6))) == [("up", SMALL.tactic), ("down", SMALL.tactic)]
    for call, reason in [
        (random_layer("cuda", random_ids(9, 2, 6)), "at most 8 tokens"),
        (random_layer("cuda", random_ids(8, 64, 6)), "slots"),
        (random_layer("cuda", random_ids(1, 2, 6), width=83), "16-byte boundaries"),
        (integer_layer("cuda", random_ids(1, 2, 6)), "contiguous rows"),
    ]:
        assert SMALL.tactic not in [
            kernel.tactic for kernel in gemm_kernels(moiety.explain(moiety.fused_moe, **call))
        ]
        with pytest.raises(ValueError, match=reason):
            moiety.fused_moe(**call, tactic=SMALL.tactic)
    with pytest.raises(ValueError, match="for both GEMMs or for neither"):
        moiety.fused_moe(**random_layer("cuda", random_ids(1, 2, 6)), tactic=(SMALL.tactic, "simt_128x16"))
