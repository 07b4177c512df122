"""Weight-only products on the tensor cores, where packed weights are decoded in registers."""

import pytest
import torch
from support import oracle
from support.arrays import BF16, FP16, FP32, integers, name_of, offsets_of, place, powers_of_two
from support.backends import Backend, families, first_of_each_family, on, tactics_of
from support.calls import random_ids, random_layer
from support.card import CARD, half
from support.checkpoints import MAKERS, imported
from support.compare import assert_close, assert_exact, assert_layer_close
from support.formats import E4M3, E8M0, FORMATS, fp4_values, random_bytes, same_bits, spread, swizzled

import moiety

pytestmark = pytest.mark.gpu

TACTICS = [backend for backend in tactics_of("cuda", "packed", choosy=True) if backend.family != "simt"]
FAMILIES = first_of_each_family(TACTICS)
PLAIN_KINDS = ["int4-groups"]  # of 24
PACKED_KINDS = [kind for kind in MAKERS if kind not in PLAIN_KINDS]
EVERY_WIDTH = [0, 1, 8, 9, *range(16, 161, 16), 17, 333]


def exact_weights(format, experts, n, k, group=32):
    """Small codes and powers of two, so that sums of integers are exact."""
    exponents = random_bytes(experts, n, -(-k // group), low=125, high=129)
    scales = torch.exp2(exponents.float() - 127)
    if format == "mxfp4":
        codes = random_bytes(experts, n, k // 2)
        w, values = moiety.QuantizedWeights.from_mxfp4(codes, exponents), fp4_values(codes)
    else:
        bits = int(format[3:])
        values = integers(experts, n, k, bound=7).to(torch.int8)
        w = moiety.QuantizedWeights.from_integers(values, scales.to(BF16), bits=bits, group_size=group)
    return w.to("cuda"), (values * spread(scales, (1, group), (n, k))).cuda()


@pytest.mark.per_card
@pytest.mark.parametrize(("format", "group"), [("int4", 32), ("int4", 128), ("mxfp4", 32), ("int8", 32)])
@on(TACTICS)
def test_every_width_of_tile_is_exact(backend, format, group):
    """N and K end inside a unit, and K takes more stages than any ring has."""
    w, values = exact_weights(format, len(EVERY_WIDTH), 276, 1192, group)
    x = place(integers(sum(EVERY_WIDTH) + 3, 1192), half("cuda"), "cuda")
    x[-3:] = torch.nan
    offsets = offsets_of(EVERY_WIDTH, "cuda")
    out = backend.grouped_gemm(x=x, w=w, offsets=offsets, out_dtype=FP32)
    assert_exact(out, oracle.grouped_gemm(x, values, offsets), offsets)


@pytest.mark.per_card
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name_of)
@pytest.mark.parametrize("kind", PACKED_KINDS)
@on(FAMILIES)
def test_each_weight_is_rounded_once(backend, kind, dtype):
    """The rows of an identity pick the weights out. Added zeros round a second time."""
    if not backend.takes(dtype):
        pytest.skip("the card has no such tensor cores")
    w, values = imported(kind, 72, 264, "cuda")
    x = torch.eye(264).repeat(3, 1).to("cuda", dtype)
    out = backend.grouped_gemm(x=x, w=w, offsets=offsets_of([264] * 3, "cuda"), out_dtype=FP32)
    step = torch.finfo(dtype).eps / 2
    adds_zeros = "int" in kind
    torch.testing.assert_close(
        out.view(3, 264, 72).mT.cpu(),
        values,
        rtol=step * (2 if adds_zeros else 1) * 1.02,
        atol=float(values.abs().max()) * (step**2 * 4 if adds_zeros else 2**-23),
    )


@pytest.mark.per_card
@pytest.mark.parametrize("kind", MAKERS)
def test_packing_loses_no_bit_and_little_room(kind, tmp_path):
    on_host, values = imported(kind, 136, 1064)
    w = on_host.to("cuda")
    assert same_bits(w.dequantize(), values)
    assert w.nbytes < 1.15 * on_host.nbytes
    w.save(tmp_path / "packed")
    on_host.save(tmp_path / "plain")
    assert (tmp_path / "packed").read_bytes() == (tmp_path / "plain").read_bytes()
    call = {"x": torch.zeros(99, 1064, dtype=FP16).cuda(), "w": w, "offsets": offsets_of([33] * 3, "cuda")}
    assert (families(moiety.grouped_gemm, **call) == {"simt"}) == (kind in PLAIN_KINDS)


@pytest.mark.parametrize("layout", oracle.LAYOUTS)
@on(FAMILIES)
def test_the_whole_epilogue(backend, layout):
    w, values = exact_weights("int4", 3, 320, 136)
    terms = {"bias": integers(3, 320), "alpha": powers_of_two(3), "row_scale": powers_of_two(136)}
    call = {name: term.float().cuda() for name, term in terms.items()} | {
        "x": place(integers(136, 136), half("cuda"), "cuda"),
        "offsets": offsets_of([131, 0, 5], "cuda"),
        "activation": oracle.Activation("reglu", layout=layout),
    }
    call["row_scale"] /= 1024
    assert_close(backend.grouped_gemm(**call, w=w), oracle.grouped_gemm(**call, w=values))


@pytest.mark.parametrize("size", [2.0**-40, 2.0**20])
@pytest.mark.parametrize("format", ["int4", "mxfp4", "mxfp8", "nvfp4"])
def test_weights_beyond_the_range_of_float16(format, size):
    w = moiety.quantize((torch.randn(1, 64, 256) * size).cuda(), format)
    for dtype in (FP16, half("cuda")):
        call = {"x": torch.randn(40, 256).to("cuda", dtype), "offsets": offsets_of([40], "cuda")}
        out = Backend("cuda").grouped_gemm(**call, w=w, out_dtype=FP32)
        expected = oracle.grouped_gemm(**call, w=w.dequantize())
        assert (out - expected).norm() < torch.finfo(dtype).eps / 2 * expected.norm()


@pytest.mark.per_card
@pytest.mark.parametrize("swizzles", [False, True])
def test_block_scaled_rows_reach_the_tensor_cores(swizzles):
    """The groups fill more than one of the windows in which a row finds its swizzled scales."""
    counts = [130, 0, *torch.randint(4, (40,)).tolist()]
    w, values = exact_weights("int4", len(counts), 24, 160)
    x, scales = integers(sum(counts), 160).float(), random_bytes(sum(counts), 5, low=126, high=129)
    given = torch.cat([swizzled(part) for part in scales.split(counts)]) if swizzles else scales
    call = {"x": x.to(E4M3).cuda(), "w": w, "offsets": offsets_of(counts, "cuda"), "x_scale": given.cuda()}
    assert families(moiety.grouped_gemm, **call) <= set(CARD.families(BF16)[:-1] or ["simt"])
    x_values = (x * spread(torch.exp2(scales.float() - 127), (1, 32), x.shape)).cuda()
    expected = oracle.grouped_gemm(x_values, values, call["offsets"])
    assert_exact(Backend("cuda").grouped_gemm(**call, out_dtype=FP32), expected)


def quantized_layer(format, tokens, **shape):
    """The call with quantized weights, and with their values."""
    call = random_layer("cuda", random_ids(tokens, 3, 7), **shape)
    weights = {name: moiety.quantize(call[name], format) for name in ("w1", "w2")}
    return call | weights, call | {name: w.dequantize() for name, w in weights.items()}


@pytest.mark.per_card
@on(TACTICS)
def test_the_layer_in_every_tactic(backend):
    call, plain = quantized_layer("int4", 700, hidden=328, width=200)
    assert_layer_close(backend.fused_moe(**call), oracle.fused_moe(**plain))


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_a_batch_invariant_layer(format):
    call, _ = quantized_layer(format, 700, hidden=328, width=200)
    few = call | {name: call[name][:2] for name in ("x", "ids", "weights")}
    outs = [moiety.fused_moe(**each, batch_invariant=True) for each in (few, call)]
    assert_exact(outs[0], outs[1][:2])


SMALL_BATCH = Backend("cuda", "small_batch", "mma")
needs_small_batch = pytest.mark.skipif(CARD is None or CARD.architecture < 80, reason="needs SM80")


@needs_small_batch
@pytest.mark.per_card
@pytest.mark.parametrize("format", FORMATS)
def test_a_small_batch_in_every_format(format):
    """FP8 weights too take x as it is. The widths end inside a stage, and are more than the SMs have rows."""
    for tokens, hidden, width in [(1, 2320, 400), (3, 144, 1168), (8, 272, 48)]:
        call, plain = quantized_layer(format, tokens, hidden=hidden, width=width)
        biases = {"bias1": torch.randn(6, 2 * width).cuda(), "bias2": torch.randn(6, hidden).cuda() / 4}
        assert_layer_close(SMALL_BATCH.fused_moe(**call, **biases), oracle.fused_moe(**plain, **biases))


@needs_small_batch
@pytest.mark.parametrize("format", ["fp8_block", "mxfp4"])
@pytest.mark.parametrize(
    "activation",
    [*(oracle.Activation("swiglu", layout=layout) for layout in oracle.LAYOUTS), "gelu"],
    ids=str,
)
def test_a_small_batch_in_every_layout(format, activation):
    call, plain = quantized_layer(format, 2, hidden=272, width=160, activation=activation)
    assert_layer_close(SMALL_BATCH.fused_moe(**call), oracle.fused_moe(**plain))


@needs_small_batch
@pytest.mark.per_card
@pytest.mark.parametrize("kind", PACKED_KINDS)
def test_a_small_batch_from_every_checkpoint(kind):
    """On one SM a warp has more pieces than lanes. On all, strips of w2 lie across two rows of scales."""
    (w1, values1), (w2, values2) = imported(kind, 544, 1040, "cuda"), imported(kind, 1040, 272, "cuda")
    call = {
        "x": torch.randn(3, 1040).to("cuda", BF16),
        "ids": torch.tensor([[0, 1], [2, 0], [1, 2]]).cuda(),
        "weights": torch.rand(3, 2).cuda(),
    }
    expected = oracle.fused_moe(**call, w1=values1.cuda(), w2=values2.cuda())
    for cap in (1, None):
        assert_layer_close(SMALL_BATCH.fused_moe(**call, w1=w1, w2=w2, max_sms=cap), expected)


@needs_small_batch
@pytest.mark.per_card
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16, E8M0], ids=name_of)
def test_scales_of_whole_rows_in_every_dtype(dtype):
    def weights(n, k):
        codes, scales = (
            integers(3, n, k, bound=7).float(),
            torch.exp2(-torch.randint(3, 8, (3, n, 1)).float()),
        )
        w = moiety.QuantizedWeights.from_fp8(codes.to(E4M3), scales.to(dtype))
        return w.to("cuda"), (codes * scales).cuda()

    (w1, values1), (w2, values2) = weights(544, 272), weights(272, 272)
    call = {
        "x": torch.randn(3, 272).to("cuda", BF16),
        "ids": torch.tensor([[0, 1], [2, 0], [1, 2]]).cuda(),
        "weights": torch.rand(3, 2).cuda(),
    }
    expected = oracle.fused_moe(**call, w1=values1, w2=values2)
    assert_layer_close(SMALL_BATCH.fused_moe(**call, w1=w1, w2=w2), expected)

    x, offsets = integers(200, 272, bound=1).to("cuda", BF16) * 448, offsets_of([150, 9, 41], "cuda")
    out = moiety.grouped_gemm(x, w1, offsets, out_dtype=FP32)
    assert_exact(out, oracle.grouped_gemm(x, values1, offsets), offsets)
