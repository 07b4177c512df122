"""Every tactic of the grouped GEMM, exactly, on shapes aimed at its tiles, pipeline and scheduler."""

import pytest
import torch
from support import oracle
from support.arrays import FP16, FP32, integers, place, powers_of_two
from support.backends import every_gpu_tactic, every_tactic
from support.calls import BAD_OFFSETS, integer_gemm, random_gemm, separated
from support.card import half
from support.compare import assert_close, assert_exact, assert_rows_are

pytestmark = pytest.mark.per_card

# Between them: both input types, both weight orders with and without a gate, every epilogue term, and
# outputs that are staged through shared memory (16-bit and aligned) or stored directly.
VARIANTS = {
    "plain": {},
    "columns-scaled": {"dtype": FP16, "order": "column", "terms": ["alpha", "bias", "row_scale"]},
    "accumulated": {"out_dtype": FP32, "terms": ["row_bias"], "accumulate": True},
    "gated": {"activation": "reglu", "terms": ["bias", "row_scale"]},
    "gated-columns-direct": {
        "order": "column",
        "activation": oracle.Activation("reglu", layout="interleaved"),
        "terms": ["alpha", "row_bias"],
        "out_order": "odd",
    },
}


def every_size(largest):
    """0 to `largest` in a scattered order, so that groups start at every alignment."""
    return sorted(range(largest + 1), key=lambda size: size * 7919 % (largest + 1))


def scattered(groups, counts):
    return [counts.get(group, 0) for group in range(groups)]


# Counts, N and K. Only an output with a multiple of 8 columns is staged, so the first two are always direct.
SHAPES = {
    "one-element": ([1], 2, 1),
    "ragged": ([5, 0, 77, 130], 203, 61),
    "whole-tiles": ([256, 128, 64, 208], 512, 128),
    "small-groups": (every_size(40), 272, 67),
    "one-long-group": ([3, 2701, 0, 41], 272, 72),
    "long-k": ([9, 140], 144, 4168),  # the ring of stages wraps many times within a tile
    "mostly-empty": (scattered(4096, {31: 2, 32: 70, 33: 1, 64: 9, 2000: 300, 4095: 5}), 16, 16),
}
GPU_SHAPES = {
    # Each multiple of 8 tokens has an instruction of its own, and a pair of blocks takes a double tile.
    "every-size": (every_size(520), 272, 72),
    "several-bands": ([3, 5501, 0, 41], 528, 136),  # tiles are ordered in bands of about 2,500 tokens
    "many-tiles": ([group * 37 % 50 for group in range(80)], 2064, 136),  # over 700 even at the widest tile
}


def check(
    backend,
    shape,
    dtype=None,
    order="row",
    activation=None,
    terms=(),
    accumulate=False,
    lists=False,
    **output,
):
    (counts, n, k), device = shape, backend.device
    n -= n % oracle.rows_per_column(activation)
    dtype = dtype or half(device)
    call = integer_gemm(device, counts, n, k, dtype, order, tail=13) | {"activation": activation}
    groups, rows = len(counts), len(call["x"])
    make = {
        "alpha": lambda: powers_of_two(groups).to(device),
        "bias": lambda: place(integers(groups, n, bound=5), dtype, device),
        "row_bias": lambda: place(integers(rows, n, bound=5), dtype, device),
        "row_scale": lambda: powers_of_two(rows).to(device),
    }
    call |= {term: make[term]() for term in terms}
    expected = oracle.grouped_gemm(**call)
    if accumulate:
        output["onto"] = integers(*expected.shape, bound=9).to(device)
        expected += output["onto"]
    if lists:
        call["w"] = separated(call["w"])
    assert_exact(backend.grouped_gemm(**call, **output), expected, call["offsets"])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("variant", VARIANTS)
@every_tactic
def test_integers_are_exact(backend, variant, shape):
    check(backend, SHAPES[shape], **VARIANTS[variant])


@pytest.mark.parametrize("shape", GPU_SHAPES)
@pytest.mark.parametrize("variant", VARIANTS)
@every_gpu_tactic
def test_integers_are_exact_across_a_whole_gpu(backend, variant, shape):
    check(backend, GPU_SHAPES[shape], **VARIANTS[variant])


@pytest.mark.parametrize("variant", VARIANTS)
@every_tactic
def test_separate_weights_are_exact(backend, variant):
    check(backend, ([40, 0, 300, 7, 129], 272, 100), lists=True, **VARIANTS[variant])


@every_gpu_tactic
def test_alternate_gates_are_paired_in_a_staged_output(backend):
    activation = oracle.Activation("reglu", layout="interleaved")
    check(backend, ([40, 0, 150, 7], 272, 72), activation=activation, terms=["bias", "row_scale"])


@every_tactic
def test_rows_past_the_last_offset_are_zero_every_time(backend):
    x = torch.ones(64, 64, dtype=half(backend.device), device=backend.device)
    w, offsets = x.new_ones(2, 64, 64), torch.tensor([16, 40], device=backend.device)
    x[40:] = torch.nan
    for _ in range(2):
        assert_rows_are(backend.grouped_gemm(x=x, w=w, offsets=offsets), [64] * 40 + [0] * 24)


@pytest.mark.parametrize("rows", [0, 300])
@every_tactic
def test_all_groups_may_be_empty(backend, rows):
    out = backend.grouped_gemm(**integer_gemm(backend.device, [0, 0, 0, 0], n=128, k=64, tail=rows))
    assert_exact(out, torch.zeros(rows, 128))


@every_tactic
def test_nan_stays_in_its_row_and_its_expert(backend):
    call = integer_gemm(backend.device, [9, 70, 33, 130], n=100, k=61)
    expected = oracle.grouped_gemm(**call)
    call["x"][8, 60], call["x"][200, 0], call["w"][2] = torch.nan, torch.nan, torch.nan
    out = backend.grouped_gemm(**call)
    for spoiled in (8, 200, slice(79, 112)):
        assert out[spoiled].isnan().all()
        out[spoiled], expected[spoiled] = 0, 0
    assert_exact(out, expected, call["offsets"])


@every_tactic
def test_random_swiglu_is_accurate_in_every_strip_and_repeats_its_bits(backend):
    call = random_gemm(backend.device) | {"activation": "swiglu"}
    out = backend.grouped_gemm(**call)
    assert_close(out, oracle.grouped_gemm(**call), call["offsets"])
    for _ in range(3):
        assert_exact(backend.grouped_gemm(**call), out, call["offsets"])


@pytest.mark.sanitizer
@pytest.mark.parametrize(("given", "clamped"), BAD_OFFSETS.values(), ids=BAD_OFFSETS)
@every_gpu_tactic
def test_bad_offsets_are_clamped_on_a_gpu(backend, given, clamped):
    call = integer_gemm(backend.device, [150] + [0] * (len(given) - 1), tail=0)
    out = backend.grouped_gemm(**call | {"offsets": torch.tensor(given, device=backend.device)})
    clamped = torch.tensor(clamped)
    assert_exact(out, oracle.grouped_gemm(**call | {"offsets": clamped}), clamped)
