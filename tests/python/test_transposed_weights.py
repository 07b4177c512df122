"""The tensor cores' backward pass reads quantized weights as they lie."""

import pytest
import torch
from support import lora as reference
from support.arrays import BF16, FP16, FP32
from support.backends import Backend, first_of_each_family, offered_for, on
from support.card import CARD, half
from support.compare import assert_close
from support.formats import E4M3, E5M2, E8M0, FORMATS, random_bytes
from support.gradients import assert_gradient_close, backward, backward_steps, random_like, run_on

import moiety
from moiety import QuantizedWeights


def readers():
    """A back end for each tactic that takes packed weights in a backward pass."""
    if CARD is None:
        return [Backend("cuda")]  # so that there is something to skip
    w = moiety.quantize(torch.zeros(4, 256, 256, dtype=half("cuda")), "int4").to("cuda")
    rows, offsets = torch.zeros(512, 256, dtype=half("cuda"), device="cuda"), torch.zeros(4).int().cuda()
    plan = moiety.explain(moiety.grouped_dglu, rows, w, offsets, rows, activation="identity")
    return offered_for("cuda", plan)


READERS = readers()
every_reader = on(READERS)
each_family = on(first_of_each_family(READERS))
SIZES = (70, 0, 9)
N, K = 328, 416  # neither fills its last stage or tile


def product_call(w, dtype=None):
    """With the identity for an activation, `d_preactivation` is dy @ w."""
    dy = torch.randn(sum(SIZES), w.shape[1]).to("cuda", dtype or half("cuda"))
    return {
        "dy": dy,
        "w": w.to("cuda"),
        "offsets": torch.tensor(SIZES).cumsum(0).cuda(),
        "preactivation": dy.new_zeros(len(dy), w.shape[2]),
        "activation": "identity",
    }


def product(backend, w, dtype=None):
    """What the back end gives, and the same in float64 for weights that are rounded to dy's dtype."""
    call = product_call(w, dtype)
    if CARD.architecture < 80:  # where only the narrowest tile has the registers for bytes
        backend = Backend("cuda")
    assert "dequantize" not in [kernel.step for kernel in backend.explain(moiety.grouped_dglu, call).kernels]
    groups, values = call["dy"].cpu().double().split(SIZES), w.dequantize(FP32).to(call["dy"].dtype).double()
    expected = torch.cat([rows @ matrix for rows, matrix in zip(groups, values, strict=True)])
    return run_on(backend, moiety.grouped_dglu, call).d_preactivation.cpu(), expected


def uneven_weights():
    """Every row and every run of 16 columns has another size, so that a misplaced scale shows."""
    sizes = (torch.rand(3, N, 1) + 0.1) * (torch.rand(3, 1, K // 16) + 0.1).repeat_interleave(16, 2)
    return (torch.randn(3, N, K) * sizes).to(BF16)


OTHER_FORMS = {
    "zero_points": lambda w: moiety.quantize(w, "int4", group_size=32, zero_points=True),
    "bytes_in_groups": lambda w: moiety.quantize(w, "int8", group_size=16),
    "e5m2": lambda w: QuantizedWeights.from_fp8(w.to(E5M2), torch.rand(3, N) + 0.5),
    "strips": lambda w: QuantizedWeights.from_fp8(w.to(E4M3), torch.rand(3, 21, 4) + 0.5, block=(16, 128)),
}


def quantized(form):
    w = uneven_weights()
    return OTHER_FORMS[form](w) if form in OTHER_FORMS else moiety.quantize(w, form)


@each_family
@pytest.mark.parametrize("form", [*FORMATS, *OTHER_FORMS])
def test_every_form(backend, form):
    assert_close(*product(backend, quantized(form)))


@every_reader
def test_every_tactic_takes_fp8_in_blocks(backend):
    assert_close(*product(backend, quantized("strips")))


@each_family
@pytest.mark.parametrize("form", ["int4", "nvfp4"])
def test_small_weights_in_float16(backend, form):
    assert_close(*product(backend, moiety.quantize(uneven_weights() / 16, form), FP16))


def with_nan_scale():
    scales = random_bytes(3, N, K // 32, low=120, high=128)
    scales[0, 200, 5] = 255
    return QuantizedWeights.from_mxfp4(random_bytes(3, N, K // 2), scales)


def with_nan_code(scales):
    codes = uneven_weights().to(E4M3)
    codes.view(torch.uint8)[2, 131, 301] = 0x7F
    return QuantizedWeights.from_fp8(codes, scales)


@each_family
@pytest.mark.parametrize(
    "make",
    [
        with_nan_scale,
        lambda: with_nan_code(random_bytes(3, N, K // 32, low=120, high=128).view(E8M0)),
        lambda: with_nan_code(torch.rand(3, N) + 0.5),
    ],
    ids=["mxfp4", "mxfp8", "fp8_channel"],
)
def test_a_nan_reaches_its_own_columns_and_no_other(backend, make):
    actual, expected = product(backend, make())
    assert expected.isnan().any()
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_close(actual.nan_to_num(0), expected.nan_to_num(0))


def adapted_layer(forms, tokens):
    call = reference.layer_call("cuda", tokens=tokens, hidden=288, width=160, wide="b")
    weights = {name: moiety.quantize(call[name].cpu(), forms[name]) for name in forms}
    values = {name: w.dequantize(FP32) for name, w in weights.items()}
    return call | {name: w.to("cuda") for name, w in weights.items()}, values


@every_reader
def test_every_tactic_takes_both_products_of_an_adapted_layer(backend):
    call, values = adapted_layer({"w1": "int4", "w2": "nvfp4"}, 230)
    dout, names = random_like(call["x"]), ["x", "weights", "lora1"]
    found = backward(Backend("cuda"), call, dout, backend.tactic, needs=names)
    assert "dequantize" not in backward_steps(call, tactic=backend.tactic)
    actual = reference.leaves_of({name: getattr(found, name) for name in names}, names)
    expected = reference.expected_gradients(reference.fused_moe, call | values, dout, names)
    for ours, right in zip(actual, expected, strict=True):
        assert_gradient_close(ours.cpu(), right)


@pytest.mark.gpu
def test_the_workspace_has_no_room_for_weights():
    if CARD.families(half("cuda"))[0] not in ("wgmma", "mma"):
        pytest.skip("the card's own family may dequantize")
    call, values = adapted_layer({"w1": "int4", "w2": "fp8_block"}, 45)
    plain = call | {name: w.to("cuda", call["x"].dtype) for name, w in values.items()}
    more = {"dout": call["x"], "preactivation": call["x"].new_empty(90, 320), "needs": ["x", "lora1"]}
    ours, theirs = (moiety.explain(moiety.fused_moe_backward, **each, **more) for each in (call, plain))
    assert ours.workspace_bytes <= theirs.workspace_bytes
