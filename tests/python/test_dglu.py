"""The backward GEMM that has the activation's derivative in its epilogue."""

import numpy as np
import pytest
import torch
from support import backward_gemms as expected
from support import oracle
from support.arrays import BF16, FP16, FP32, integers, offsets_of, place, powers_of_two
from support.backends import FAMILIES, every_device, every_family, every_gpu_tactic, every_tactic, on
from support.backward_gemms import COUNTS, TAIL, block_scaled, place_codes, with_nan_tail
from support.calls import separated
from support.card import half
from support.compare import assert_close, assert_exact, assert_rows_are, raises
from support.formats import E4M3, FORMATS, same_bits
from support.gradients import dequantizing_tactic, run_guarded, run_on
from support.oracle import Activation

import moiety


def dglu(backend, call):
    return run_on(backend, moiety.grouped_dglu, call)


def integer_dglu(device, counts=COUNTS, hidden=72, width=136, activation="reglu", dtype=None, order="row"):
    """ReGLU keeps every value exact in FP32."""
    dtype, offsets, rows = dtype or half(device), offsets_of(counts, device), sum(counts) + TAIL
    z = integers(rows, width * oracle.rows_per_column(activation), bound=3)
    return {
        "dy": with_nan_tail(integers(rows, hidden), offsets, dtype, device),
        "w": place(integers(len(counts), hidden, width), dtype, device, order),
        "offsets": offsets,
        "preactivation": with_nan_tail(z, offsets, dtype, device),
        "activation": activation,
        "row_scale": powers_of_two(rows).masked_fill(torch.arange(rows) >= sum(counts), torch.nan).to(device),
    }


def random_dglu(device, activation, dtype=None):
    """Preactivations reach past every default clamp."""
    call = integer_dglu(device, [1, 127, 0, 200], activation=activation, dtype=dtype)
    for name, scale in [("dy", 1), ("w", 0.1), ("preactivation", 4)]:
        values = call[name] if name == "w" else call[name][:-TAIL]
        values.copy_(scale * torch.randn(values.shape))
    return call


def assert_gradients(results, reference):
    """Exactly, for `reference`: the call with plain operands."""
    dz, d_row_scale = expected.grouped_dglu(**reference)
    offsets = reference["offsets"]
    assert (results.d_row_scale.dtype, results.d_bias.dtype) == (FP32, FP32)
    assert_exact(results.d_preactivation, dz, offsets)
    assert_exact(results.d_row_scale[:, None], d_row_scale[:, None], offsets)
    assert_exact(results.d_bias, expected.group_sums(dz.to(results.d_preactivation.dtype), offsets))


def check(backend, call, **changes):
    assert_gradients(dglu(backend, call | changes), call)


def check_close(backend, call):
    results = dglu(backend, call)
    dz, d_row_scale = expected.grouped_dglu(**call)
    assert_close(results.d_preactivation, dz, call["offsets"])
    assert_close(results.d_row_scale[None], d_row_scale[None])
    assert_close(results.d_bias, expected.group_sums(results.d_preactivation, call["offsets"]))
    return results


# Counts, H and I. A result whose rows are not whole vectors takes another kernel.
ALIGNED_SHAPES = {
    "ragged": (COUNTS, 72, 136),
    "whole-tiles": ([256, 128, 64], 128, 256),
    "one-popular": ([3, 0, 20_000, 17, 1], 24, 40),
    "long-h": ([9, 140], 1352, 24),
    "wide": ([2, 70], 16, 2088),
}
ODD_SHAPES = {"one-element": ([1], 8, 1), "odd": (COUNTS, 72, 203)}


@pytest.mark.per_card
@pytest.mark.parametrize("shape", ALIGNED_SHAPES)
@every_tactic
def test_integers_are_exact(backend, shape):
    check(backend, integer_dglu(backend.device, *ALIGNED_SHAPES[shape]))


@pytest.mark.per_card
@pytest.mark.parametrize("shape", ODD_SHAPES)
@every_tactic
def test_odd_widths_of_column_major_weights_with_every_factor(backend, shape):
    activation = Activation("reglu", layout="interleaved32")
    dtype = BF16 if backend.device == "cpu" else FP16  # each is what all of its tactics take
    call = integer_dglu(backend.device, *ODD_SHAPES[shape], activation, dtype, "column")
    call["preactivation"] = place(call["preactivation"], call["dy"].dtype, backend.device, "odd")
    check(
        backend, call | {name: powers_of_two(len(call["w"])).to(backend.device) for name in ("alpha", "beta")}
    )


# Each gate layout is met by two kinds at least.
ACTIVATIONS = [
    *map(Activation, oracle.UNGATED),
    Activation("swiglu"),
    Activation("swiglu", limit=3),
    Activation("swiglu", 1.702, 1, 7, "interleaved"),
    Activation("swiglu_step", layout="up_gate"),
    Activation("swiglu_step", limit=2, layout="up_gate"),
    Activation("situ", layout="interleaved32"),
    Activation("situ", 2, 3, layout="interleaved32"),
    Activation("geglu", layout="interleaved"),
    Activation("geglu_tanh", layout="up_gate"),
    Activation("reglu"),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@on([backend for backend in FAMILIES if backend.family != "simt"] or FAMILIES)
def test_every_activation(backend, activation):
    check_close(backend, random_dglu(backend.device, activation))


@pytest.mark.parametrize("layout", oracle.LAYOUTS)
@every_device
def test_float32_in_every_layout(backend, layout):
    call = random_dglu(backend.device, Activation("swiglu", 1.702, 1, 7, layout), FP32)
    del call["row_scale"]
    assert all(map(same_bits, check_close(backend, call), dglu(backend, call)))


@every_family
def test_the_clamps_stop_the_gradient_past_their_bounds_only(backend):
    z = torch.tensor([[20, 20], [-20, 20], [10, 10], [10, -10], [5, -20], [20, 5]]).repeat_interleave(8, 1)
    call = {
        "dy": place(torch.ones(6, 8), half(backend.device), backend.device),
        "w": place(torch.ones(1, 8, 8) / 8, half(backend.device), backend.device),
        "offsets": offsets_of([6], backend.device),
        "preactivation": place(z, half(backend.device), backend.device),
        "activation": Activation("swiglu", limit=10),
        "row_scale": torch.ones(6, device=backend.device),
    }
    results = dglu(backend, call)
    gate, up = results.d_preactivation.chunk(2, 1)
    assert_rows_are(gate, [0, -3.916e-7, 10.004, -10.004, -10.265, 0])
    assert_rows_are(up, [0, 0, 9.9995, 9.9995, 0, 9.9995])
    assert_rows_are(results.d_row_scale[:2, None] / 8, [99.995, -4.1223e-7])


@pytest.mark.parametrize("form", ["number", "one", "host", "device", "mixed"])
@every_device
def test_alpha_and_beta_in_every_form(backend, form):
    def factor(form):
        values = powers_of_two(2 * len(COUNTS))
        forms = {"number": -0.5, "one": values[:1].to(backend.device), "host": values.to(BF16)[::2]}
        return forms.get(form, values.to(backend.device)[::2])

    alpha, beta = map(factor, ("device", "host") if form == "mixed" else (form, form))
    check(backend, integer_dglu(backend.device) | {"alpha": alpha, "beta": beta})


@every_family
def test_separate_weights(backend):
    call = integer_dglu(backend.device)
    check(backend, call, w=separated(call["w"]))


@pytest.mark.parametrize("order", ["column", "odd", "broadcast"])
@every_family
def test_an_incoming_gradient_with_any_strides_takes_the_same_kernels(backend, order):
    call = integer_dglu(backend.device)
    dy = call["dy"]
    call["dy"] = (
        dy.new_ones(()).expand(dy.shape) if order == "broadcast" else place(dy, dy.dtype, dy.device, order)
    )
    check(backend, call)


@pytest.mark.parametrize("order", ["row", "column"])
@every_device
def test_a_preactivation_of_another_dtype(backend, order):
    call = integer_dglu(backend.device)
    check(backend, call, preactivation=place(call["preactivation"], FP32, backend.device, order))


@every_family
def test_nan_in_one_row_reaches_no_other(backend):
    call = integer_dglu(backend.device)
    clean = dglu(backend, call)
    call["dy"][20] = call["preactivation"][20] = torch.nan
    others = [torch.arange(len(result)) != spoilt for result, spoilt in zip(clean, (20, 20, 3), strict=True)]
    for result, before, kept in zip(dglu(backend, call), clean, others, strict=True):
        assert same_bits(result.cpu()[kept], before.cpu()[kept])
        assert result.cpu()[~kept].isnan().any()


@pytest.mark.parametrize(
    ("rows", "experts", "hidden", "width"),
    [(0, 4, 64, 64), (9, 4, 64, 64), (9, 0, 64, 64), (9, 4, 0, 64), (9, 4, 64, 0)],
)
@every_device
def test_nothing_to_sum_gives_zeros(backend, rows, experts, hidden, width):
    def ones(*shape):
        return torch.ones(shape, dtype=half(backend.device), device=backend.device)

    call = {
        "dy": ones(rows, hidden),
        "w": ones(experts, hidden, width),
        "offsets": torch.full((experts,), 0 if hidden and width else rows, device=backend.device),
        "preactivation": ones(rows, 2 * width),
        "row_scale": ones(rows).float(),
    }
    shapes = [(rows, 2 * width), (rows,), (experts, 2 * width)]
    assert [(result.shape, bool(result.any())) for result in dglu(backend, call)] == [
        (s, False) for s in shapes
    ]


@pytest.mark.parametrize("format", FORMATS)
@every_device
def test_quantized_weights_count_as_their_values(backend, format):
    call = integer_dglu(backend.device, hidden=72, width=256)
    w = moiety.quantize(torch.randn(call["w"].shape), format)
    call["w"] = w.dequantize().to(backend.device, call["dy"].dtype)
    quantized = dglu(backend, call | {"w": w.to(backend.device)})
    assert_close(quantized.d_preactivation, expected.grouped_dglu(**call)[0], call["offsets"])


@every_device
def test_fp8_tensors_as_weights(backend):
    call = integer_dglu(backend.device)
    w = call["w"].to(E4M3)
    check(backend, call, w=w)
    check(backend, call, w=[matrix.T.contiguous().T for matrix in w])


@pytest.mark.slow
@every_device
def test_weights_that_are_dequantized_in_several_turns(backend):
    """Each expert is 32 MiB in 16 bits."""
    call = integer_dglu(backend.device, [3, 0, 2], 4096, 8)
    call["dy"][:5, 64:] = 0
    w = integers(3, 64, 4096).to(backend.device)
    reference = call | {
        "dy": call["dy"][:, :64],
        "w": w,
        "preactivation": place(integers(5 + TAIL, 8192), call["dy"].dtype, backend.device),
        "alpha": powers_of_two(3),
        "beta": powers_of_two(3).to(backend.device),
    }
    codes = w.to(E4M3).view(torch.uint8).repeat(1, 64, 1).view(E4M3)
    changes = {"dy": call["dy"], "w": codes, "tactic": dequantizing_tactic(backend.device)}
    assert_gradients(run_guarded(moiety.grouped_dglu, backend.device, **reference | changes), reference)


@pytest.mark.parametrize("swizzled", [False, True], ids=["plain", "swizzled"])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"])
@every_device
def test_a_block_scaled_gradient(backend, format, swizzled):
    call = integer_dglu(backend.device, hidden=168, dtype=BF16)
    codes, scales, values = block_scaled(format, COUNTS, 168, TAIL, swizzled=swizzled)
    call["dy"] = values.to(backend.device)
    scaled = {"dy": place_codes(codes, backend.device), "dy_scale": scales.to(backend.device)}
    check(backend, call, **scaled)
    check(backend, call, **scaled, w=moiety.quantize(call["w"].cpu(), "mxfp8").to(backend.device))


@every_gpu_tactic
def test_a_captured_call_follows_new_offsets(backend):
    call = integer_dglu("cuda", [1500] * 4, width=520) | {"max_sms": 8}
    assert all((kernel.blocks or 0) <= 8 for kernel in backend.explain(moiety.grouped_dglu, call).kernels)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = moiety.grouped_dglu(**call, tactic=backend.tactic)
    del call["max_sms"]
    for counts in ([1500] * 4, [0, 5999, 0, 1], [7, 0, 300, 40]):
        call["offsets"].copy_(offsets_of(counts, "cuda"))
        graph.replay()
        assert_gradients(results, call)


def test_numpy_in_gives_numpy_out():
    call = integer_dglu("cpu", dtype=FP16)
    results = moiety.grouped_dglu(**{k: v.numpy() if torch.is_tensor(v) else v for k, v in call.items()})
    assert {type(result) for result in results} == {np.ndarray}
    assert_gradients(moiety.DgluGradients(*map(torch.from_numpy, results)), call)


@every_device
def test_the_backward_gemms_together_match_autograd(backend):
    offsets = offsets_of([40, 0, 100], backend.device)
    shapes = [(140, 72), (3, 80, 72), (3, 72, 40), (140,), (140, 72)]
    x, w1, w2, p, dy = ((torch.randn(shape) / 3).to(backend.device, half(backend.device)) for shape in shapes)
    p = p.float()

    hidden, z = moiety.grouped_gemm(
        x, w1, offsets, activation="swiglu", row_scale=p, return_preactivation=True
    )
    dz, dp, _ = moiety.grouped_dglu(dy, w2, offsets, z, row_scale=p)
    dx = moiety.grouped_gemm(dz, w1.mT, offsets)
    gradients = dx, moiety.grouped_wgrad(dz, x, offsets), moiety.grouped_wgrad(dy, hidden, offsets), dp

    x, w1, w2, p = inputs = [each.double().requires_grad_() for each in (x, w1, w2, p)]
    y = oracle.grouped_gemm(
        p[:, None] * oracle.grouped_gemm(x, w1, offsets, activation="swiglu"), w2, offsets
    )
    for actual, wanted in zip(gradients, torch.autograd.grad(y, inputs, dy.double()), strict=True):
        assert (actual - wanted).norm() < 5e-3 * wanted.norm()


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


REFUSALS = [
    (
        ValueError,
        "w has shape [2, 16, 64], but dy has shape [6, 64]|expected [E, 64, I]",
        {"w": zeros(2, 16, 64)},
    ),
    (TypeError, "w has dtype float16; expected bfloat16, like dy", {"w": zeros(2, 64, 16, dtype=FP16)}),
    (ValueError, "preactivation has shape [6, 16]|expected [6, 32]", {"preactivation": zeros(6, 16)}),
    (ValueError, "preactivation has shape [6, 32]|expected [6, 16]", {"activation": "gelu"}),
    (ValueError, "row_scale has shape [5]|expected [6]", {"row_scale": zeros(5)}),
    (ValueError, "beta has 3 values|expected 1 or 2", {"beta": zeros(3)}),
    (ValueError, "offsets[1] is 1, but offsets[0] is 2", {"offsets": torch.tensor([2, 1])}),
    (ValueError, "dy_scale is given, but dy has dtype bfloat16", {"dy_scale": 2}),
    (
        TypeError,
        "w has dtype float32, but dy is quantized",
        {"dy": zeros(6, 64, dtype=E4M3), "w": zeros(2, 64, 16, dtype=FP32)},
    ),
    (
        ValueError,
        "dy_scale has shape [512]; expected at least [1024]",
        {"dy": zeros(6, 64, dtype=E4M3), "dy_scale": zeros(512, dtype=torch.uint8)},
    ),
]


@pytest.mark.parametrize(("error", "words", "change"), REFUSALS, ids=[words for _, words, _ in REFUSALS])
def test_refusals(error, words, change):
    call = {
        "dy": zeros(6, 64),
        "w": zeros(2, 64, 16),
        "offsets": torch.tensor([2, 6]),
        "preactivation": zeros(6, 32),
    }
    with raises(error, f"grouped_dglu|{words}"):
        moiety.grouped_dglu(**call | change)
