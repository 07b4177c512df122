"""4-bit weights that Hopper decodes to FP8, under `precision="fp8"`."""

import pytest
import torch
from support import oracle
from support.arrays import BF16, FP16, FP32, integers, offsets_of, powers_of_two
from support.backends import Backend, dtypes, gemm_kernels, on, tactics_of
from support.calls import ids_with_counts, random_ids, random_layer, random_moe
from support.card import CARD
from support.compare import assert_exact
from support.formats import E4M3, E5M2, e8m0_values, fp4_values, fp8_of_rows, random_bytes, spread

import moiety

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not CARD or CARD.architecture != 90, reason="needs Hopper")]
every_format = pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
TACTICS = [b for b in tactics_of("cuda", "packed") if b.family == "wgmma"]
NARROW = Backend("cuda", "wgmma_128x32", "wgmma")
WIDE = "wgmma_256x160"  # a named tactic takes FP8 rows even where they gain nothing
FP8 = "float8_e4m3fn"
SUMS_ERROR = 5e-3  # of sums that keep 14 bits along 2,048 columns, and are then carried in bfloat16
ROW_ERROR = 0.027  # of rounding to e4m3


def integer_weights(codes, scales):
    """Symmetric INT4 in groups of 128, and its values."""
    w = moiety.QuantizedWeights.from_compressed_tensors(codes.to(torch.int8), scales, bits=4, group_size=128)
    return w.cuda(), codes * spread(scales.double(), (1, 128), codes.shape)


def mxfp4_weights(exponents):
    codes = random_bytes(*exponents.shape[:2], exponents.shape[2] * 16)
    values = fp4_values(codes).double()
    w = moiety.QuantizedWeights.from_mxfp4(codes, exponents.to(torch.uint8))
    return w.cuda(), values * spread(e8m0_values(exponents).double(), (1, 32), values.shape)


def nvfp4_weights(codes, scales):
    """With the values that decoding rounds them to. A row's scales must start large, or stay small."""
    w = moiety.QuantizedWeights.from_nvfp4(codes, scales.to(E4M3), torch.ones(len(codes)))
    values = fp4_values(codes)
    values = values * spread(scales.to(E4M3).float(), (1, 16), values.shape)
    factors = torch.where(scales[..., :8].abs().amax(2, keepdim=True) >= 2, 6, 6 / 128)
    return w.cuda(), (values / factors).to(E4M3).double() * factors


def exact_weights(format, *shape):
    """Their products with small integers have sums that 14 bits hold."""
    experts, n, k = shape
    if format == "int4":
        scales = torch.tensor([1, -1, 2, 0.5, 0])[torch.randint(5, (experts, n, -(-k // 128)))]
        return integer_weights(torch.randint(-8, 8, shape), scales.to(BF16))
    if format == "mxfp4":
        return mxfp4_weights(torch.randint(126, 129, (experts, n, k // 32)))
    scales = torch.tensor([6.0, 12, -6])[torch.randint(3, (experts, n, k // 16))]
    return nvfp4_weights(random_bytes(experts, n, k // 2), scales)


def product(x, w, counts, backend=NARROW, **call):
    usual = {"x": x, "w": w, "offsets": offsets_of(counts, "cpu"), "precision": "fp8", "out_dtype": FP32}
    call = usual | call | {"tactic": backend.tactic}
    call = {name: value.cuda() if torch.is_tensor(value) else value for name, value in call.items()}
    [kernel] = gemm_kernels(moiety.explain(moiety.grouped_gemm, **call))
    assert kernel.dtype.startswith("float8")
    return moiety.grouped_gemm(**call).cpu()


def errors(out, expected, axis=None):
    return (out - expected).norm(dim=axis) / expected.norm(dim=axis)


@every_format
@on(TACTICS)
def test_products_are_exact(backend, format):
    counts = [3, 0, 171, 40]
    w, values = exact_weights(format, len(counts), 136, 352)
    x, scales = integers(sum(counts), 352), powers_of_two(sum(counts), 1).abs().float()
    out = product(x.to(E4M3), w, counts, backend, x_scale=scales, out_dtype=BF16)
    offsets = offsets_of(counts, "cpu")
    assert_exact(out, oracle.grouped_gemm(x * scales, values, offsets), offsets)


@every_format
@pytest.mark.parametrize(("tactic", "dtype"), [("wgmma_128x32", E5M2), ("wgmma_256x96", E4M3)])
def test_rows_that_come_in_blocks_keep_their_codes(format, tactic, dtype):
    counts = [110, 7]
    w, values = exact_weights(format, len(counts), 72, 384)
    x, scales = integers(sum(counts), 384), powers_of_two(sum(counts), 3).abs().float()
    out = product(x.to(dtype), w, counts, Backend("cuda", tactic), x_scale=scales)
    rows, offsets = x * spread(scales, (1, 128), x.shape), offsets_of(counts, "cpu")
    assert_exact(out, oracle.grouped_gemm(rows, values, offsets), offsets)


@pytest.mark.parametrize(("dtype", "k"), [(BF16, 4480), (FP16, 2176)])
def test_long_rows_are_quantized_by_their_peaks_and_summed_in_chains(dtype, k):
    scales = (torch.rand(1, 24, k // 128) + 0.5).to(BF16)
    w, values = integer_weights(torch.randint(-8, 8, (1, 24, k)), scales)
    x = (torch.randn(20, k) * torch.rand(20, 1)).to(dtype)
    x[torch.arange(20), torch.arange(20) * (k // 20)] = 28  # for a scale that is a power of two
    assert errors(product(x, w, [20]), fp8_of_rows(x) @ values[0].T, 1).max() < SUMS_ERROR


def test_a_long_sum_of_positive_terms_stays_within_the_error_of_fp8():
    w, values = integer_weights(torch.randint(8, (1, 8, 14336)), torch.ones(1, 8, 112, dtype=BF16))
    x = torch.rand(2, 14336).to(BF16)
    assert errors(product(x, w, [2]), x.double() @ values[0].T) < ROW_ERROR


def check_each_weight_row(w, values):
    x = torch.randn(24, values.shape[2]).to(E4M3)
    assert errors(product(x, w, [24], x_scale=1.0), x.double() @ values[0].T, 0).max() < SUMS_ERROR


def test_mxfp4_scales_may_span_more_than_fp8_does():
    exponents = torch.randint(-3, 4, (1, 32, 24)) + torch.randint(70, 170, (1, 32, 1))
    exponents[0, :8] += torch.arange(24) // 2  # they outgrow their row's top again and again
    exponents[0, 8:16, 13] += 20
    exponents[0, 16:24, :9] = 0
    check_each_weight_row(*mxfp4_weights(exponents))


def test_int4_scales_may_vanish_or_leap():
    scales = (torch.rand(1, 16, 6) + 0.5) * 2.0 ** torch.randint(-40, 40, (1, 16, 1))
    scales[0, :4, 0] = scales[0, 2:6, 3] = 0
    scales[0, 6:9, 2] *= 2.0**-110
    scales[0, 9:12, 4] *= 2.0**20
    check_each_weight_row(*integer_weights(torch.randint(-8, 8, (1, 16, 768)), scales.to(BF16)))


def test_nvfp4_weights_are_rounded_to_fp8_whatever_their_scales():
    scales = torch.rand(1, 16, 24) + 1
    scales *= torch.tensor([2.0**-8, 2.0**-5, 0.5, 200]).repeat(4)[:, None]
    check_each_weight_row(*nvfp4_weights(random_bytes(1, 16, 192), scales))


def test_nvfp4_scales_may_outgrow_the_first_table():
    scales = torch.tensor([0.75] * 8 + [6] * 8 + [1.5] * 8).expand(1, 8, 24).contiguous()
    codes = random_bytes(1, 8, 192)
    w, _ = nvfp4_weights(codes, scales)
    check_each_weight_row(w, (fp4_values(codes) * spread(scales, (1, 16), (8, 384))).double())


@every_format
def test_what_is_not_finite_reaches_its_own_outputs_only(format):
    x = torch.randn(4, 256).to(BF16)
    x[1, 200] = torch.nan
    if format == "int4":
        scales = torch.ones(1, 16, 2, dtype=BF16)
        scales[0, 5, 0] = torch.nan
        w, _ = integer_weights(torch.randint(-8, 8, (1, 16, 256)), scales)
    elif format == "mxfp4":
        exponents = torch.full((1, 16, 8), 127)
        exponents[0, 5, 2] = 255
        w, _ = mxfp4_weights(exponents)
    else:
        scales = torch.full((1, 16, 16), 6.0)
        scales[0, 5, 3] = torch.nan
        w, _ = nvfp4_weights(random_bytes(1, 16, 128), scales)
    spoilt = (torch.arange(4) == 1)[:, None] | (torch.arange(16) == 5)
    assert torch.equal(product(x, w, [4]).isfinite(), ~spoilt)


def quantized(call, format, **options):
    """The call on the GPU, and with dequantized weights for the oracle."""
    weights = {name: moiety.quantize(call[name], format, **options) for name in ("w1", "w2")}
    moved = {name: v.to("cuda") if hasattr(v, "to") else v for name, v in (call | weights).items()}
    return moved, call | {name: w.dequantize().view(call[name].shape) for name, w in weights.items()}


def assert_near(out, expected, format):
    """x is rounded for both the gate and the up, and so are NVFP4's weights."""
    assert errors(out.cpu(), expected) < ROW_ERROR * (7 if format == "nvfp4" else 4) ** 0.5


@every_format
@pytest.mark.parametrize(("down", "dtype"), [(WIDE, FP8), (None, "bfloat16")])
def test_a_layer(format, down, dtype):
    call, plain = quantized(random_layer("cpu", ids_with_counts([170, 0, 90], 2), 3, 384, 128), format)
    call |= {"precision": "fp8", "tactic": (WIDE, down)}
    assert dtypes(moiety.fused_moe, **call) == [FP8, dtype]
    assert_near(moiety.fused_moe(**call), oracle.fused_moe(**plain), format)


@pytest.mark.parametrize(
    ("tokens", "options", "dtype"),
    [
        (200, {}, FP8),
        (30, {}, "bfloat16"),
        (200, {"group_size": 32}, "bfloat16"),
        (200, {"zero_points": True}, "bfloat16"),
    ],
)
def test_what_gains_nothing_stays_weight_only(tokens, options, dtype):
    call, _ = quantized(random_layer("cpu", random_ids(tokens, 3, 3), 3, 384, 1024), "int4", **options)
    assert dtypes(moiety.fused_moe, **call, precision="fp8") == [dtype, "bfloat16"]


def test_an_fp8_x_is_not_widened():
    call, plain = quantized(random_layer("cpu", random_ids(20, 2, 3), 3, 256, 128), "mxfp4")
    codes, scales = plain["x"].to(E4M3), torch.rand(20, 2) + 0.5
    call |= {"x": codes.cuda(), "x_scale": scales.cuda()}
    assert dtypes(moiety.fused_moe, **call, precision="fp8") == [FP8, "bfloat16"]
    expected = oracle.fused_moe(**plain | {"x": codes.float() * spread(scales, (1, 128), codes.shape)})
    assert errors(moiety.fused_moe(**call, precision="fp8").cpu(), expected) < 2 * SUMS_ERROR


def test_batched_rows():
    call, plain = quantized(random_layer("cpu", random_ids(300, 1, 3), 3, 256, 128), "mxfp4")
    counts = torch.tensor([100, 0, 61], dtype=torch.int32)
    given = {"x": call["x"].view(3, 100, -1), "w1": call["w1"], "w2": call["w2"], "counts": counts.cuda()}
    given |= {"precision": "fp8", "tactic": WIDE}
    assert dtypes(moiety.batched_moe, **given) == [FP8, FP8]
    expected = oracle.batched_moe(plain["x"].view(3, 100, -1), counts, w1=plain["w1"], w2=plain["w2"])
    assert_near(moiety.batched_moe(**given), expected, "mxfp4")


@pytest.mark.parametrize(
    ("tokens", "shared_width", "invariant", "expected"),
    [
        (64, 3072, False, ["bfloat16", "bfloat16"]),  # alone, it would quantize x
        (100, 256, False, [FP8, "bfloat16"]),  # and this one would not
        (40, 384, True, [FP8, FP8]),
    ],
)
def test_a_shared_expert_joins_the_routed_ones_either_way(tokens, shared_width, invariant, expected):
    settings = random_moe("cpu", hidden=384, width=1024, shared_width=shared_width)
    shared, plain_shared = quantized(settings.pop("shared"), "int4")
    moved, plain = quantized(settings, "int4")
    layer = moiety.MoE(
        **moved, shared=moiety.SharedExpert(**shared), precision="fp8", batch_invariant=invariant
    )
    x = torch.randn(tokens, 384).to(BF16)
    kernels = moiety.explain(layer, x.cuda()).kernels
    assert [kernel.dtype for kernel in kernels if kernel.step.endswith(("up", "down"))] == expected
    assert_near(layer(x.cuda()), oracle.moe(x, **plain, shared=plain_shared), "int4")


def test_a_token_has_the_same_bits_in_any_batch():
    call, _ = quantized(random_layer("cpu", random_ids(150, 2, 2), 2, 2304, 128), "int4")
    options = {"precision": "fp8", "batch_invariant": True}
    first = call | {name: call[name][:1] for name in ("x", "ids", "weights")}
    assert dtypes(moiety.fused_moe, **first, **options) == [FP8, FP8]
    assert torch.equal(moiety.fused_moe(**first, **options), moiety.fused_moe(**call, **options)[:1])
