"""`precision="fp8"` with 16-bit weights: both passes, and the copies that a caller keeps."""

import copy
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
from support import backward_gemms, oracle
from support.arrays import BF16, FP16, FP32, Guarded, offsets_of, place
from support.backends import Backend, every_device, native, on
from support.calls import ids_with_counts, random_ids, random_layer
from support.card import CARD
from support.compare import assert_close, raises, relative_error
from support.formats import spread
from support.gradients import expected_gradients, random_like, run_guarded, with_biases

import moiety
import moiety.nn
from moiety._torch import grouped_gemm as gemm_operators

FP8 = "float8_e4m3fn"
GENERATION = CARD.architecture // 10 if CARD else None
# The tactics that multiply FP8 at its own rate: of a GEMM, and of a wgrad.
GEMMS, WGRADS = {
    8: (["mma_128x32"], ["mma_128x128"]),
    9: (["wgmma_256x128_pair", "wgmma_128x64"], ["wgmma_128x256_pair", "wgmma_128x256", "mma_128x128"]),
    10: (["tcgen05_128x128"], ["tcgen05_128x256", "tcgen05_128x256_pair"]),
    12: (["scaled_mma_128x64"], ["mma_128x128"]),
}.get(GENERATION, (["none"], ["none"]))
ONE_PRODUCT = 0.038  # the error of rounding both operands of a product to e4m3


def with_fp8(test):
    lacks_fp8 = CARD is not None and not CARD.has_fp8
    return pytest.mark.gpu(pytest.mark.per_card(pytest.mark.skipif(lacks_fp8, reason="needs FP8")(test)))


def lossless(shape, block):
    """Signed powers of two, which FP8 holds under any scale. Each block has a size of its own."""
    blocks = [-(-extent // side) for extent, side in zip(shape[-2:], block, strict=True)]
    sizes = spread(2.0 ** torch.randint(-3, 4, (*shape[:-2], *blocks)), block, shape)
    return sizes * torch.tensor([-2.0, -1, 0, 1, 2])[torch.randint(5, shape)]


def lossless_groups(counts, columns, block_columns, dtype):
    """Neighbours differ by more than FP8's range, and rows past the last offset are NaN."""
    step = 2.0**20 if dtype == BF16 else 1
    groups = [
        lossless((rows, columns), (128, block_columns)) * step ** (e % 2) for e, rows in enumerate(counts)
    ]
    return place(torch.cat([*groups, torch.full((5, columns), torch.nan)]), dtype, "cuda")


def steps_of(operation, **call):
    return {kernel.step: kernel for kernel in moiety.explain(operation, **call).kernels}


def wgrad(tactic, dy, x, counts, **options):
    call = {"dy": dy, "x": x, "offsets": offsets_of(counts, "cuda"), "precision": "fp8", "tactic": tactic}
    assert list(steps_of(moiety.grouped_wgrad, **call | options)) == ["quantize dy", "quantize x", "wgrad"]
    return run_guarded(moiety.grouped_wgrad, "cuda", **call | options)


@with_fp8
@pytest.mark.parametrize("tactic", WGRADS)
@pytest.mark.parametrize("counts", [[0, 1, 128, 300, 0, 129], [2300, 40]], ids=["short", "split"])
def test_a_wgrad_scales_each_band_of_each_group_apart(tactic, counts):
    dy, x = lossless_groups(counts, 144, 1, BF16), lossless_groups(counts, 272, 128, BF16)
    out = Guarded((len(counts), 144, 272), BF16, "cuda")
    wgrad(tactic, dy, x, counts, out=out.array)
    out.assert_intact("out")
    for actual, expected in zip(
        out.array, backward_gemms.grouped_wgrad(dy, x, offsets_of(counts, "cpu")), strict=True
    ):
        assert_close(actual, expected)


@with_fp8
def test_a_wgrad_adds_to_float32_columns_under_a_cap():
    counts = [200, 0, 70]
    dy, x = lossless_groups(counts, 656, 1, FP16), lossless_groups(counts, 48, 128, FP16)
    before = torch.randn(3, 656, 48)
    out = place(before, FP32, "cuda", "column")
    wgrad(WGRADS[0], dy, x, counts, out=out, accumulate=True, max_sms=2)
    expected = before + backward_gemms.grouped_wgrad(dy, x, offsets_of(counts, "cpu")).cpu()
    assert_close(out.flatten(0, 1), expected.flatten(0, 1))


@with_fp8
def test_a_nan_spoils_only_the_sums_that_it_is_in():
    dy, x = (place(torch.randn(200, 128), BF16, "cuda") for _ in range(2))
    clean = wgrad(WGRADS[0], dy, x, [150, 50])
    assert (
        relative_error(clean, backward_gemms.grouped_wgrad(dy, x, offsets_of([150, 50], "cpu")))
        < 1.1 * ONE_PRODUCT
    )
    dy[3, 7] = x[160, 9] = torch.nan
    spoiled = torch.zeros(2, 128, 128, dtype=torch.bool)
    spoiled[0, 7] = spoiled[1, :, 9] = True
    assert wgrad(WGRADS[0], dy, x, [150, 50]).isnan().cpu().equal(spoiled)


@with_fp8
@pytest.mark.parametrize("order", ["row", "column", "separate"])
def test_weights_are_quantized_in_blocks_in_the_call(order):
    counts = [70, 0, 131]
    x = place(lossless((sum(counts), 544), (1, 128)), BF16, "cuda")
    w = place(lossless((3, 160, 544), (128, 128)), BF16, "cuda", "row" if order == "row" else "column")
    call = {"x": x, "w": list(w) if order == "separate" else w, "offsets": offsets_of(counts, "cuda")}
    options = {"precision": "fp8", "tactic": GEMMS[0]}
    steps = steps_of(moiety.grouped_gemm, **call | options)
    assert "quantize w" in steps
    assert steps["gemm"].dtype == FP8
    for _ in range(2):
        out = run_guarded(moiety.grouped_gemm, "cuda", **call | options)
        assert_close(out, oracle.grouped_gemm(x, w, offsets_of(counts, "cpu")))
        w.copy_(lossless(w.shape, (128, 128)))


def small_layer(device="cuda", **options):
    ids = ids_with_counts([150, 0, 3, 260], 2)
    return random_layer(device, ids, experts=4, hidden=288, width=128, dtype=BF16) | options


def both_passes(call, dout, gemm=GEMMS[0], **options):
    forward = call | options | {"precision": "fp8", "tactic": gemm, "return_preactivation": True}
    out, z = run_guarded(moiety.fused_moe, "cuda", **forward)
    backward = call | options | {"precision": "fp8", "tactic": (gemm, gemm, WGRADS[0])}
    backward |= {"dout": dout, "preactivation": z}
    steps = steps_of(moiety.fused_moe, **forward) | steps_of(moiety.fused_moe_backward, **backward)
    assert {steps[name].dtype for name in ("up", "down", "dglu", "dx")} == {FP8}
    turns = {"differentiate and turn"} if GENERATION != 10 else {"turn activations", "turn dz"}
    assert {"turn dout", "turn x", *turns} <= set(steps)
    return out, run_guarded(moiety.fused_moe_backward, "cuda", **backward), list(steps)


@with_fp8
@pytest.mark.parametrize(("gemm", "rare"), [*((gemm, False) for gemm in GEMMS), (GEMMS[0], True)])
def test_all_six_products_of_a_layer_run_in_fp8(gemm, rare):
    call = with_biases(small_layer(weight_on_input=True)) if rare else small_layer()
    dout = random_like(call["x"])
    out, gradients, _ = both_passes(call, dout, gemm)
    # The up GEMM's error counts twice, in the gate and in the up. So three or four errors add up.
    assert relative_error(out, oracle.fused_moe(**call)) < 2 * ONE_PRODUCT
    for name, expected in expected_gradients(call, dout).items():
        actual = getattr(gradients, name)
        assert relative_error(actual, expected) < 2.1 * ONE_PRODUCT, name
        assert not actual[expected.eq(0).all(-1)].any(), name


@with_fp8
@pytest.mark.skipif(GENERATION == 10, reason="its wgrads take MXFP8")
@pytest.mark.parametrize(
    ("activation", "width", "options", "in_one_pass"),
    [
        (
            oracle.Activation("swiglu", alpha=1.702, beta=1, limit=1.5, layout="up_gate"),
            256,
            {"max_sms": 2},
            True,
        ),
        ("relu2", 128, {"dtype": FP16}, True),
        (oracle.Activation("swiglu", layout="interleaved"), 128, {}, False),
        ("swiglu", 96, {}, False),
    ],
    ids=["clamped", "ungated", "interleaved", "narrow"],
)
def test_one_pass_differentiates_and_quantizes_for_both_wgrads(activation, width, options, in_one_pass):
    """The GEMMs stay in 16 bits. Some slots are skipped."""
    ids = ids_with_counts([150, 0, 3, 131, 20], 2)
    call = random_layer(
        "cuda",
        ids,
        experts=4,
        hidden=96,
        width=width,
        dtype=options.get("dtype", BF16),
        activation=activation,
    )
    dout = random_like(call["x"])
    _, z = moiety.fused_moe(**native(call), return_preactivation=True)
    backward = native(call) | {
        "dout": dout,
        "preactivation": z,
        "precision": "fp8",
        "tactic": (None, None, WGRADS[0]),
        "max_sms": options.get("max_sms"),
    }
    steps = steps_of(moiety.fused_moe_backward, **backward)
    assert ("differentiate and turn" in steps) == in_one_pass == ("turn dz" not in steps)
    gradients = run_guarded(moiety.fused_moe_backward, "cuda", **backward)
    for name, expected in expected_gradients(call, dout).items():
        limit = 1.1 * ONE_PRODUCT if name in ("w1", "w2") else 1e-2
        assert relative_error(getattr(gradients, name), expected) < limit, name


@with_fp8
def test_dx_has_the_same_bits_whichever_pass_quantizes_dz():
    call = small_layer()
    dout = random_like(call["x"])
    _, z = moiety.fused_moe(**call, return_preactivation=True)
    options = {"preactivation": z, "precision": "fp8", "tactic": (GEMMS[0], GEMMS[0], WGRADS[0])}
    alone, beside = (
        moiety.fused_moe_backward(dout, **call, **options, needs=n).x for n in (["x"], ["x", "w1"])
    )
    assert alone.equal(beside)


@with_fp8
@pytest.mark.parametrize("order", ["row", "column"])
def test_copies_give_the_same_bits_with_no_pass_over_the_weights(order):
    call = small_layer()
    call |= {name: place(call[name], BF16, "cuda", order) for name in ("w1", "w2")}
    dout = random_like(call["x"])
    copies = {"fp8_w1": moiety.fp8_copy(call["w1"] * 3), "fp8_w2": moiety.fp8_copy(list(call["w2"]))}
    assert moiety.fp8_copy(call["w1"], out=copies["fp8_w1"]) is copies["fp8_w1"]
    (out, gradients, steps), (kept_out, kept_gradients, kept_steps) = (
        both_passes(call, dout, **options) for options in ({}, copies)
    )
    assert set(steps) - set(kept_steps) == {"quantize w1", "quantize w2"}
    for actual, expected in zip((kept_out, *kept_gradients[:4]), (out, *gradients[:4]), strict=True):
        assert actual.equal(expected)


@with_fp8
def test_a_small_batch_stays_in_16_bits_unless_it_has_copies():
    call = small_layer()
    assert moiety.fused_moe(**call, precision="fp8").equal(moiety.fused_moe(**call))
    copies = {f"fp8_{name}": moiety.fp8_copy(call[name]) for name in ("w1", "w2")}
    out = moiety.fused_moe(**call, **copies, precision="fp8")
    assert ONE_PRODUCT < relative_error(out, oracle.fused_moe(**call)) < 2 * ONE_PRODUCT


@with_fp8
@pytest.mark.parametrize("copied", [["w1"], ["w2"], ["w1", "w2"]])
def test_a_few_tokens_take_copies(copied):
    call = random_layer("cuda", random_ids(2, 2, 4), experts=4, hidden=288, width=128, dtype=BF16)
    copies = {f"fp8_{name}": moiety.fp8_copy(call[name]) for name in copied}
    out = moiety.fused_moe(**call, **copies, precision="fp8")
    assert relative_error(out, oracle.fused_moe(**call)) < 3 * ONE_PRODUCT


@with_fp8
def test_a_cap_that_has_no_room_for_the_weights_keeps_them_in_16_bits():
    for tactic in (GEMMS[0], GEMMS[-1]):  # the last also takes 16 bits
        call = small_layer(precision="fp8", tactic=tactic)
        needed = moiety.explain(moiety.fused_moe, **call).workspace_bytes
        assert "quantize w1" in steps_of(moiety.fused_moe, **call, max_workspace_bytes=needed)
    capped = moiety.explain(moiety.fused_moe, **call, max_workspace_bytes=needed - 1)
    assert capped.workspace_bytes < needed
    assert "quantize w1" not in [kernel.step for kernel in capped.kernels]


@every_device
def test_autograd_takes_the_precision_and_the_copies_to_the_backward_pass(backend):
    call = small_layer(backend.device, precision="fp8")
    call |= {f"fp8_{name}": moiety.fp8_copy(call[name]) for name in ("w1", "w2")}
    dout = random_like(call["x"])
    _, z = moiety.fused_moe(**call, return_preactivation=True)
    expected = moiety.fused_moe_backward(dout, **call, preactivation=z)
    leaves = {name: call[name].detach().requires_grad_() for name in ("x", "w1", "w2", "weights")}
    moiety.fused_moe(**call | leaves).backward(dout)
    for name, leaf in leaves.items():
        assert leaf.grad.equal(getattr(expected, name)), name


@every_device
def test_a_module_keeps_copies_while_its_weights_are_the_same(backend):
    layer = moiety.nn.MoE(128, 64, 4, 2, precision="fp8", device=backend.device, dtype=BF16)
    x = place(torch.randn(40, 128), BF16, backend.device)
    settings = {name: getattr(layer, name).detach() for name in ("w1", "w2", "router_weight")}
    copies = {f"fp8_{name}": moiety.fp8_copy(settings[name]) for name in ("w1", "w2")}
    kept = moiety.MoE(**settings, top_k=2, precision="fp8", **copies)
    with torch.no_grad():
        with moiety.nn.same_weights(torch.nn.Sequential(layer)):
            assert layer(x).equal(kept(x))
        assert layer(x).equal(copy.copy(kept)(x))
        with raises(RuntimeError, "weights changed"), moiety.nn.same_weights(layer):
            layer.w2.mul_(2)


def test_a_fused_optimizer_may_step_only_other_weights_within_the_block():
    layer = moiety.nn.MoE(32, 32, 4, 2, precision="fp8", dtype=BF16)
    layer(torch.randn(8, 32, dtype=BF16)).sum().backward()
    with moiety.nn.same_weights(layer):
        torch.optim.AdamW([layer.router_weight], fused=True).step()
    with raises(RuntimeError, "weights changed"), moiety.nn.same_weights(layer):
        torch.optim.AdamW([layer.w1], fused=True).step()


def test_a_clone_that_is_made_within_the_block_has_no_copies():
    layer = moiety.nn.MoE(32, 32, 4, 2, precision="fp8", dtype=BF16)
    with moiety.nn.same_weights(layer):
        assert copy.deepcopy(layer)._fp8_copies == (None, None)
        assert layer._fp8_copies[0] is not None


@pytest.mark.parametrize(("adapted", "precision"), [(False, "fp8"), (True, None)])
def test_an_adapter_keeps_a_gemms_backward_pass_in_16_bits(adapted, precision):
    x, w = torch.randn(8, 32, dtype=BF16), torch.randn(1, 32, 32, dtype=BF16, requires_grad=True)
    lora = moiety.LoRA(torch.randn(1, 4, 32), torch.randn(1, 32, 4)) if adapted else None
    out = moiety.grouped_gemm(x, w, offsets_of([8], "cpu"), lora=lora, precision="fp8")
    with mock.patch.object(gemm_operators, "grouped_wgrad", wraps=moiety.grouped_wgrad) as wgrads:
        out.sum().backward()
    assert wgrads.call_args.kwargs["precision"] == precision


def test_making_a_copy_is_explained():
    w = torch.zeros(2, 32, 32, dtype=BF16)
    assert {moiety.explain(moiety.fp8_copy, each).operation for each in (w, list(w))} == {"fp8_copy"}


@on([Backend("cpu")])
def test_a_copy_that_does_not_go_with_the_call_is_refused(backend):
    call = small_layer(backend.device)
    own = moiety.fp8_copy(call["w1"])
    with raises(ValueError, "fp8_w1 is given|the precision 'fp8'"):
        moiety.fused_moe(**call, fp8_w1=own)
    with raises(ValueError, "fp8_w2 has shape [3, 256]"):
        moiety.fused_moe(**call, precision="fp8", fp8_w2=torch.zeros(3, 256, dtype=torch.uint8))
    with raises(TypeError, "w has dtype float32"):
        moiety.fp8_copy(call["w1"].float())
    with raises(ValueError, "shard cannot divide fp8_w1"):
        moiety.MoE(call["w1"], call["w2"], 2, precision="fp8", fp8_w1=own).shard(expert_parallel=(0, 2))
    with raises(ValueError, "precision is neither"):
        moiety.grouped_wgrad(call["x"], call["x"], offsets_of([9], "cpu"), precision="fp4")
    with raises(ValueError, "precision must be None or 'fp8'"):
        moiety.nn.MoE(8, 8, 2, 1, precision="fp4")


def test_the_example_rehearses_on_the_cpu(tmp_path, monkeypatch):
    examples = Path(__file__).parents[2] / "examples"
    monkeypatch.syspath_prepend(examples)
    main = runpy.run_path(str(examples / "fp8_training.py"))["main"]
    losses = main(["--device", "cpu", "--steps", "20", "--plot", str(tmp_path / "loss.png")])
    assert losses["FP8"] == losses["BF16"] != losses["BF16, another seed"]
    assert losses["BF16"][-1] < losses["BF16"][0]
    assert (tmp_path / "loss.png").stat().st_size > 0
