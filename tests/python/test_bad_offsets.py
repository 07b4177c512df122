"""A GPU cannot check offsets, so every operation clamps each into [previous end, rows].

The results must be the CPU's for the clamped offsets. Operands lie amid poison and workspaces are guarded;
under compute-sanitizer, memcheck also sees the bounds of the results that a call allocates.
"""

import pytest
import torch
from support.arrays import BF16, FP32, POISON, Guarded, integers, place, powers_of_two
from support.backends import (
    TACTICS,
    Backend,
    first_of_each_family,
    on,
    tactics_of,
    wgrad_tactics_of,
)
from support.backward_gemms import place_codes
from support.calls import BAD_OFFSETS
from support.card import half
from support.compare import assert_exact
from support.formats import E4M3, E8M0, same_bits
from support.gradients import poisoned_results, run_guarded

import moiety

pytestmark = pytest.mark.gpu

ROWS, N, K = 150, 48, 144
GPU = Backend("cuda")
FAMILIES = first_of_each_family(TACTICS["cuda"])
each_fault = pytest.mark.parametrize(("given", "clamped"), BAD_OFFSETS.values(), ids=BAD_OFFSETS)


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    monkeypatch.delenv("MOIETY_CHECK", raising=False)


def small(*shape, dtype=None):
    return integers(*shape).to(dtype or half("cuda"))


def on_gpu(value):
    if torch.is_tensor(value) and value.ndim > 1:
        order = "column" if value.stride(-1) > 1 else "row"
        return place_codes(value, "cuda") if value.itemsize == 1 else place(value, value.dtype, "cuda", order)
    return value.to("cuda") if isinstance(value, torch.Tensor | moiety.QuantizedWeights) else value


def check(backend, operation, call, given, clamped, **gpu_only):
    expected = operation(**call, offsets=torch.tensor(clamped))
    moved = {name: on_gpu(value) for name, value in (call | {"offsets": torch.tensor(given)}).items()}
    actual = run_guarded(operation, "cuda", **moved | gpu_only, tactic=backend.tactic)
    for result, right in (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    ):
        assert_exact(*(torch.atleast_2d(each).flatten(0, -2) for each in (result.cpu(), right)))


def check_into_guarded_out(backend, operation, call, given, clamped, shape):
    out = Guarded(shape, FP32, "cuda")
    check(backend, operation, call | {"out_dtype": FP32}, given, clamped, out=out.array)
    out.assert_intact("out")


def quantized(format, *shape):
    codes, weights = integers(*shape), moiety.QuantizedWeights
    if format == "fp8":
        return weights.from_fp8(codes.to(E4M3), torch.ones(len(codes)))
    return weights.from_integers(
        codes, torch.ones(*shape[:2], 3, dtype=BF16), bits=4, group_size=shape[2] // 3
    )


def block_scaled(name, columns, offsets, **layout):
    codes, scales = moiety.quantize_mxfp8(small(ROWS, columns), torch.tensor(offsets), **layout)
    return {name: codes, f"{name}_scale": scales.view(E8M0)}


def dglu(experts):
    return {
        "dy": small(ROWS, K),
        "w": small(experts, K, N),
        "preactivation": small(ROWS, 2 * N),
        "activation": "reglu",
        "row_scale": powers_of_two(ROWS),
    }


@pytest.mark.sanitizer
@each_fault
@on(FAMILIES)
def test_a_gemm_with_terms_for_each_row_and_a_preactivation(backend, given, clamped):
    call = {"x": small(ROWS, K), "w": small(len(given), 2 * N, K), "activation": "reglu"}
    call |= {"row_bias": small(ROWS, 2 * N), "row_scale": powers_of_two(ROWS), "return_preactivation": True}
    check_into_guarded_out(backend, moiety.grouped_gemm, call, given, clamped, (ROWS, N))


@pytest.mark.sanitizer
@each_fault
@on(first_of_each_family(tactics_of("cuda", "fp8")))
def test_a_gemm_of_fp8_weights(backend, given, clamped):
    call = {"x": small(ROWS, K), "w": quantized("fp8", len(given), N, K), "x_scale": 1}
    check_into_guarded_out(backend, moiety.grouped_gemm, call, given, clamped, (ROWS, N))


@pytest.mark.sanitizer
@each_fault
@on(first_of_each_family(tactics_of("cuda", "packed")))
def test_a_gemm_of_packed_weights(backend, given, clamped):
    call = {"x": small(ROWS, K), "w": quantized("int4", len(given), N, K)}
    check_into_guarded_out(backend, moiety.grouped_gemm, call, given, clamped, (ROWS, N))


@pytest.mark.sanitizer
@each_fault
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_a_gemm_of_rows_with_swizzled_scales(format, given, clamped):
    """A pass of its own finds each row's scales, or with FP8 weights the simt family does."""
    call = block_scaled("x", K, clamped, swizzled=True) | {"w": quantized(format, len(given), N, K)}
    check_into_guarded_out(GPU, moiety.grouped_gemm, call, given, clamped, (ROWS, N))


@pytest.mark.sanitizer
@each_fault
@on(FAMILIES)
def test_dglu(backend, given, clamped):
    check(backend, moiety.grouped_dglu, dglu(len(given)), given, clamped)


@pytest.mark.sanitizer
@each_fault
def test_dglu_of_a_block_scaled_gradient_and_quantized_weights(given, clamped):
    call = dglu(len(given)) | block_scaled("dy", K, clamped, swizzled=True)
    check(GPU, moiety.grouped_dglu, call | {"w": quantized("int4", len(given), K, N)}, given, clamped)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("given", "clamped"),
    [([-3, -1, 4], [0, 0, 4]), ([2, 2**40, 3], [2, 6, 6]), ([1, 4, 2], [1, 4, 4])],
    ids=str,
)
def test_dglu_whose_weights_are_dequantized_in_two_turns(given, clamped):
    """Each expert is 32 MiB in 16 bits. The second turn starts where the first two groups end."""
    call = {"dy": small(6, 4096), "w": integers(1, 4096, 4096).to(E4M3).expand(3, -1, -1)}
    call |= {"preactivation": small(6, 8192), "activation": "reglu"}
    check(GPU, moiety.grouped_dglu, call, given, clamped)


@pytest.mark.sanitizer
@each_fault
@on(first_of_each_family(wgrad_tactics_of("cuda")))
def test_wgrad(backend, given, clamped):
    """x is column-major, and so is copied first."""
    call = {"dy": small(ROWS, N), "x": small(K, ROWS).T}
    check_into_guarded_out(backend, moiety.grouped_wgrad, call, given, clamped, (len(given), N, K))


FLAT_LAYOUTS = [{"swizzled": True}, {"columnwise": True}, {"columnwise": True, "swizzled": True}]


@pytest.mark.sanitizer
@each_fault
@pytest.mark.parametrize("layout", FLAT_LAYOUTS, ids="+".join)
def test_wgrad_of_block_scaled_operands(layout, given, clamped):
    call = block_scaled("dy", N, clamped, **layout) | block_scaled("x", K, clamped, **layout) | layout
    check_into_guarded_out(GPU, moiety.grouped_wgrad, call, given, clamped, (len(given), N, K))


@pytest.mark.sanitizer
@each_fault
@pytest.mark.parametrize("layout", [{}, *FLAT_LAYOUTS], ids=lambda layout: "+".join(layout) or "plain")
def test_quantize_mxfp8(layout, given, clamped):
    """Rows of whole blocks take another path than the others."""
    for columns in (160, 75):
        x = torch.randn(ROWS, columns).to(BF16)
        with poisoned_results():
            actual = moiety.quantize_mxfp8(on_gpu(x), torch.tensor(given).cuda(), **layout)
        assert all(map(same_bits, actual, moiety.quantize_mxfp8(x, torch.tensor(clamped), **layout)))


@pytest.mark.sanitizer
@pytest.mark.parametrize("use", ["packed gemm", "fp8 gemm", "dglu", "wgrad", "columnwise wgrad"])
def test_flat_scales_are_not_read_past_their_end(use):
    """NaN follows them. They suffice for one group, but there are four, each with its own padding."""
    layout = {"columnwise": True} if "columnwise" in use else {"swizzled": True}
    operation, name, call = {
        "packed gemm": (moiety.grouped_gemm, "x", {"w": quantized("int4", 4, N, K)}),
        "fp8 gemm": (moiety.grouped_gemm, "x", {"w": quantized("fp8", 4, N, K)}),
        "dglu": (moiety.grouped_dglu, "dy", dglu(4) | {"w": small(4, K, N, dtype=BF16)}),
    }.get(use, (moiety.grouped_wgrad, "dy", {"x": small(ROWS, N, dtype=BF16)} | layout))
    codes, scales = moiety.quantize_mxfp8(small(ROWS, K), **layout)
    followed = torch.nn.functional.pad(scales, (0, 4 * len(scales)), value=POISON).cuda().view(E8M0)
    call = {key: on_gpu(value) for key, value in (call | {name: codes}).items()}
    call |= {f"{name}_scale": followed[: len(scales)], "offsets": torch.tensor([1, 2, 3, ROWS]).cuda()}
    results = run_guarded(operation, "cuda", **call)
    for result in results if isinstance(results, tuple) else [results]:
        assert result.cpu().isfinite().all() and result.cpu().any()
