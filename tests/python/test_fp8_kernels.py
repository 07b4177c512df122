"""FP8 products on the tensor cores, and the quantizing of the rows that they take."""

import pytest
import torch
from support import oracle
from support.arrays import BF16, FP16, FP32, integers, name_of, offsets_of, place, powers_of_two
from support.backends import Backend, families, first_of_each_family, gemm_kernels, on, tactics_of
from support.calls import random_ids, random_layer
from support.card import CARD
from support.compare import assert_close, assert_exact, relative_error
from support.formats import E4M3, E5M2, E8M0, blocks_in, fp8_of_rows, spread
from support.gradients import run_guarded

import moiety

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.per_card,
    pytest.mark.skipif(CARD is not None and not CARD.has_fp8, reason="needs FP8"),
]

TACTICS = [backend for backend in tactics_of("cuda", "fp8") if backend.family != "simt"]
FAMILIES = first_of_each_family(TACTICS)
EVERY_WIDTH = [0, 1, *range(16, 145, 16), 17, 333]
GPU = Backend("cuda")


def exact_weights(experts, n, k, block, dtype=E4M3, scale_dtype=FP32):
    """Small codes and powers of two, so that sums of integers are exact, even in the tensor cores."""
    rows, columns = block[0] or n, block[1] or k
    codes = integers(experts, n, k, bound=3).float()
    scales = powers_of_two(experts, blocks_in(n, rows), blocks_in(k, columns)).float().abs()
    w = moiety.QuantizedWeights.from_fp8(codes.to(dtype), scales.to(scale_dtype), block=(rows, columns))
    return w.to("cuda"), (codes * spread(scales, (rows, columns), (n, k))).cuda()


def exact_rows(rows, k, block, dtype=E4M3):
    """Codes, their scales and their values. A block of 0 is a whole row."""
    codes, scales = (
        integers(rows, k, bound=3).float(),
        powers_of_two(rows, blocks_in(k, block or k)).float().abs(),
    )
    values = codes * spread(scales, (1, block or k), (rows, k))
    return codes.to(dtype).cuda(), scales.cuda(), values.cuda()


def steps(operation, **call):
    return [kernel.step for kernel in moiety.explain(operation, **call).kernels if kernel.step != "upload"]


@pytest.mark.parametrize("scaling", ["blocks", "rows", "fast rows"])
@on(TACTICS)
def test_every_width_of_tile_is_exact(backend, scaling):
    """N and K end inside a block, and K takes more stages than any ring has."""
    if scaling != "fast rows" and "144" in backend.tactic:
        pytest.skip("it needs fast accumulation")
    block = 128 * (scaling == "blocks")
    w, values = exact_weights(len(EVERY_WIDTH), 280, 1424, (block or 1, block))
    x, scales, x_values = exact_rows(sum(EVERY_WIDTH) + 3, 1424, block)
    scales[-3:] = torch.nan
    offsets = offsets_of(EVERY_WIDTH, "cuda")
    call = {"x": x, "w": w, "offsets": offsets, "x_scale": scales}
    if "fast" in scaling:
        call["fast_accumulation"] = True
    assert steps(moiety.grouped_gemm, **call) == ["gemm"]
    assert_exact(
        backend.grouped_gemm(**call, out_dtype=BF16), oracle.grouped_gemm(x_values, values, offsets), offsets
    )


@pytest.mark.parametrize("w_dtype", [E4M3, E5M2], ids=name_of)
@pytest.mark.parametrize("x_dtype", [E4M3, E5M2], ids=name_of)
@on(FAMILIES)
def test_plain_tensors_in_all_four_pairs(backend, x_dtype, w_dtype):
    x, w = (integers(*shape, bound=4).float().cuda() for shape in [(139, 144), (3, 40, 144)])
    call = {"offsets": offsets_of([131, 0, 5], "cuda"), "alpha": torch.tensor([0.5]).cuda()}
    narrow = w.to(w_dtype)
    for weights in (narrow, list(narrow)):
        out = backend.grouped_gemm(x=x.to(x_dtype), w=weights, x_scale=4, **call, out_dtype=FP16)
        assert_exact(out, oracle.grouped_gemm(4 * x, w, **call))


@pytest.mark.parametrize(
    ("block", "scale_dtype"), [((0, 0), FP32), ((1, 0), BF16), ((128, 128), E8M0), ((32, 128), FP32)], ids=str
)
@on(FAMILIES)
def test_every_pairing_of_scales(backend, block, scale_dtype):
    w, values = exact_weights(3, 384, 272, block, scale_dtype=scale_dtype)
    call = {"offsets": offsets_of([131, 0, 5], "cuda"), "activation": "reglu"}
    x, by_block, blocks = exact_rows(136, 272, 128)
    by_row = by_block[:, 1]
    for scale, x_values, recodes in [
        (by_block.T.contiguous().T, blocks, False),
        (by_block.to(E8M0), blocks, True),
        (by_row, x.float() * by_row[:, None], False),
        (by_row[:1], x.float() * by_row[0], False),
    ]:
        assert ("recode" in steps(moiety.grouped_gemm, x=x, w=w, x_scale=scale, **call)) == recodes
        out = backend.grouped_gemm(x=x, w=w, x_scale=scale, **call, out_dtype=FP32)
        assert_close(out, oracle.grouped_gemm(x_values, values, **call))


@on(FAMILIES)
def test_long_positive_sums_do_not_drift(backend):
    """The tensor cores truncate. Left to them, sums of this length would be several percent short."""
    x, w = (torch.rand(shape).add(1).to(E4M3).cuda() for shape in [(32, 32768), (1, 64, 32768)])
    offsets = offsets_of([32], "cuda")
    out = backend.grouped_gemm(x=x, w=w, offsets=offsets, out_dtype=FP32)
    assert relative_error(out, oracle.grouped_gemm(x.float(), w.float(), offsets)) < 2**-10


@pytest.mark.parametrize(("dtype", "order"), [(BF16, "row"), (FP16, "column")], ids=str)
@pytest.mark.parametrize("block", [128, None])
def test_16_bit_rows_are_quantized_as_the_weights_are_scaled(block, dtype, order):
    """An identity shows their values. A tie may fall either way: the kernel multiplies by 1 / scale."""
    k = 656
    scale = torch.ones(blocks_in(k, 128), blocks_in(k, 128)) if block else torch.ones(1)
    w = moiety.QuantizedWeights.from_fp8(torch.eye(k).to(E4M3), scale).to("cuda")
    x = torch.randn(70, k) * torch.logspace(-3, 0, k)
    x[1], x[2] = 0, x[2] * (1e-37 if dtype == BF16 else 1e-5)
    call = {"x": place(x, dtype, "cuda", order), "w": w, "offsets": offsets_of([70], "cuda")}
    assert steps(moiety.grouped_gemm, **call) == ["recode", "gemm"]
    out, expected = GPU.grouped_gemm(**call, out_dtype=FP32).double(), fp8_of_rows(call["x"], block)
    assert torch.isclose(out, expected, rtol=1e-6, atol=0).double().mean() > 0.99
    assert ((out - call["x"]).abs() <= (expected - call["x"]).abs() + 1e-6 * expected.abs()).all()


def fp8_layer(format, tokens, hidden=400, width=208, **options):
    """The call with quantized weights, and with their values."""
    call = random_layer("cuda", random_ids(tokens, 3, 7), hidden=hidden, width=width, **options)
    weights = {name: moiety.quantize(call[name], format) for name in ("w1", "w2")}
    return call | weights, call | {name: w.dequantize() for name, w in weights.items()}


def by_parts(call, tactic):
    x, offsets, rows = moiety.permute(call["x"], call["ids"], call["w1"].shape[0])
    hidden = moiety.grouped_gemm(x, call["w1"], offsets, activation=call["activation"], tactic=tactic)
    return moiety.combine(
        moiety.grouped_gemm(hidden, call["w2"], offsets, tactic=tactic), rows, call["weights"]
    )


@on([backend for backend in TACTICS if "144" not in str(backend)])
def test_the_layer_has_the_bits_of_its_parts(backend):
    """There, a pass of its own quantizes the activations. A width ends inside or after a consumer's part."""
    for width in (208, 192, 256):
        call, _ = fp8_layer("fp8_block", 700, width=width)
        fused = "requantize" not in steps(moiety.fused_moe, **call, tactic=backend.tactic)
        assert fused == backend.tactic.startswith(("wgmma_256", "tcgen05_256x128"))
        assert_exact(backend.fused_moe(**call), by_parts(call, backend.tactic))


@pytest.mark.parametrize(("layout", "limit"), [("gate_up", None), ("up_gate", 0.7)])
@on([backend for backend in TACTICS if "wgmma_256x128" in str(backend)])
def test_an_epilogue_that_quantizes_also_saves(backend, layout, limit):
    """The width ends after one consumer's part. Skipped slots leave rows that must be zeroed."""
    call, _ = fp8_layer("fp8_block", 200, width=192)
    call |= {"activation": moiety.Activation("swiglu", limit=limit, layout=layout), "ids": call["ids"] - 1}
    saving = call | {"tactic": backend.tactic, "return_preactivation": True}
    assert "requantize" not in steps(moiety.fused_moe, **saving)
    out, z = run_guarded(moiety.fused_moe, "cuda", **saving)
    assert_exact(out, backend.fused_moe(**call))

    x, offsets, _ = moiety.permute(call["x"], call["ids"], 6)
    _, expected = moiety.grouped_gemm(
        x,
        call["w1"],
        offsets,
        activation=call["activation"],
        tactic=backend.tactic,
        return_preactivation=True,
    )
    assert z.equal(expected)
    assert not z[offsets[-1] :].any()


@pytest.mark.parametrize("layout", oracle.LAYOUTS[1:])
def test_requantizing_in_every_layout(layout):
    call, _ = fp8_layer("fp8_block", 300, width=320)
    call["activation"] = moiety.Activation("swiglu", layout=layout)
    tactic = gemm_kernels(moiety.explain(moiety.fused_moe, **call))[0].tactic
    assert_exact(GPU.fused_moe(**call), by_parts(call, tactic))


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize("format", ["fp8", "fp8_channel", "fp8_block"])
def test_the_layer_is_as_close_as_e4m3_allows(format, activation):
    """Rounding to e4m3 moves a value by 2.7%. x's error counts twice over, and the activations' once."""
    call, plain = fp8_layer(format, 90, activation=activation)
    call["x"][5] = 0
    for options in ({}, {"max_workspace_bytes": 100_000}):
        out = GPU.fused_moe(**call, **options)
        assert relative_error(out, oracle.fused_moe(**plain)) < 0.027 * 5**0.5
        assert not out[5].any()


def test_the_rows_of_skipped_slots_are_not_requantized():
    """Otherwise a shard of the experts would pay for every other shard's slots."""
    call, _ = fp8_layer("fp8_block", 700, activation="relu2")
    call["ids"][1:] = -1
    explanation = moiety.explain(moiety.fused_moe, **call)
    assert "requantize" in [kernel.step for kernel in explanation.kernels]
    workspace = torch.full((explanation.workspace_bytes,), 0x55, dtype=torch.uint8, device="cuda")
    moiety.fused_moe(**call, workspace=workspace)
    quantized_x, all_rows = call["x"].numel(), call["ids"].numel() * 208
    assert (workspace != 0x55).sum() < quantized_x + all_rows / 2


def test_nan_reaches_no_other_token_and_a_token_does_not_depend_on_its_batch():
    call, _ = fp8_layer("fp8_block", 300)
    call["ids"] %= 6
    clean = moiety.fused_moe(**call, batch_invariant=True)
    few = call | {name: call[name][:2] for name in ("x", "ids", "weights")}
    assert_exact(moiety.fused_moe(**few, batch_invariant=True), clean[:2])
    call["x"][3, 7], call["x"][9, 399] = torch.nan, torch.inf
    out = moiety.fused_moe(**call, batch_invariant=True)
    assert out[[3, 9]].isnan().all()
    out[[3, 9]] = clean[[3, 9]]
    assert_exact(out, clean)


@pytest.mark.parametrize("w1_format", [None, "int4"])
def test_only_w2_may_be_fp8(w1_format):
    call, plain = fp8_layer("fp8_block", 300)
    call["w1"] = plain["w1"] = plain["w1"].to(call["x"].dtype)
    if w1_format:
        call["w1"] = moiety.quantize(call["w1"], w1_format)
        plain["w1"] = call["w1"].dequantize()
    assert relative_error(GPU.fused_moe(**call), oracle.fused_moe(**plain)) < 0.03


def test_batch_invariance_holds_for_unaligned_fp8_rows():
    call, _ = fp8_layer("fp8_channel", 40)
    x = call.pop("x").to(E4M3)
    outs = [
        moiety.fused_moe(rows, **call, x_scale=0.37, batch_invariant=True)
        for rows in (x, place(x, E4M3, "cuda", "odd"))
    ]
    assert_exact(*outs)


def test_fp8_rows_and_a_float32_result_stay_on_the_tensor_cores():
    call, _ = fp8_layer("fp8_block", 40)
    call |= {"x": call["x"].to(E4M3), "out": torch.empty(40, 400, device="cuda")}
    assert "simt" not in families(moiety.fused_moe, **call)


@pytest.mark.parametrize("scale_dtype", [BF16, E8M0], ids=name_of)
@on(TACTICS)
def test_narrow_block_scales_are_read_as_they_lie(backend, scale_dtype):
    """A row has an odd number of them, so that they lie anywhere in their words."""
    w, values = exact_weights(3, 280, 1296, (128, 128), scale_dtype=scale_dtype)
    x, scales, x_values = exact_rows(350, 1296, 128)
    offsets = offsets_of([17, 0, 333], "cuda")
    assert w.tensors()["scales"].element_size() == scale_dtype.itemsize
    out = backend.grouped_gemm(x=x, w=w, offsets=offsets, x_scale=scales, out_dtype=FP32)
    assert_exact(out, oracle.grouped_gemm(x_values, values, offsets))


@pytest.mark.parametrize("tokens", [2, 200])
@pytest.mark.parametrize("scale_dtype", [BF16, E8M0], ids=name_of)
def test_a_layer_gives_the_same_bits_with_narrow_block_scales(scale_dtype, tokens):
    def layer(dtype):
        torch.manual_seed(0)
        w1, w2 = (
            exact_weights(4, n, k, (128, 128), scale_dtype=dtype)[0] for n, k in [(768, 640), (640, 384)]
        )
        x, ids = torch.randn(tokens, 640).to("cuda", BF16) / 64, torch.rand(tokens, 4).argsort()[:, :2].cuda()
        return moiety.fused_moe(x, w1, w2, ids, torch.ones(tokens, 2, device="cuda"))

    assert torch.equal(layer(scale_dtype), layer(FP32))
