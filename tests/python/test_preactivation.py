"""The preactivation that a grouped GEMM or a layer saves for a backward pass."""

import pytest
import torch
from support import oracle
from support.arrays import BF16, FP32, Guarded, integers, place, powers_of_two
from support.backends import every_device, every_family, every_tactic
from support.backward_gemms import COUNTS, TAIL
from support.calls import integer_gemm, integer_layer, random_ids, random_layer
from support.compare import assert_close, assert_exact, assert_layer_close, raises
from support.gradients import check_gradients, forward, run_on
from support.oracle import Activation

import moiety


def check_preactivation(backend, call, **options):
    out, z = run_on(backend, moiety.grouped_gemm, call | options | {"return_preactivation": True})
    assert z.dtype == out.dtype
    assert_exact(out, oracle.grouped_gemm(**call), call["offsets"])
    assert_exact(z, oracle.grouped_gemm(**call | {"activation": None, "row_scale": None}), call["offsets"])
    return out


@pytest.mark.per_card
@pytest.mark.parametrize(("counts", "n"), [(COUNTS, 272), ([3, 2701, 0, 41], 80), ([2, 70], 4176)])
@every_tactic
def test_a_gemm_returns_its_preactivation(backend, counts, n):
    check_preactivation(backend, integer_gemm(backend.device, counts, n, tail=TAIL) | {"activation": "reglu"})


@pytest.mark.parametrize(
    ("activation", "n"),
    [
        (Activation("reglu", layout="up_gate"), 150),
        (Activation("reglu", layout="interleaved"), 272),
        (Activation("reglu", layout="interleaved32"), 272),
        (Activation("relu"), 136),
    ],
    ids=str,
)
@every_family
def test_the_preactivation_has_alpha_and_bias_but_no_row_scale(backend, activation, n):
    call = integer_gemm(backend.device, COUNTS, n, tail=TAIL)
    call |= {
        "activation": activation,
        "alpha": powers_of_two(len(COUNTS)).to(backend.device),
        "bias": place(integers(len(COUNTS), n, bound=3), call["x"].dtype, backend.device),
        "row_scale": powers_of_two(len(call["x"])).to(backend.device),
    }
    check_preactivation(backend, call)


@every_device
def test_the_preactivation_beside_a_given_out(backend):
    call = integer_gemm(backend.device) | {"activation": "reglu"}
    out = Guarded((len(call["x"]), 68), FP32, backend.device)
    given = out.array
    assert check_preactivation(backend, call, out=given) is given
    out.assert_intact("out")


@pytest.mark.parametrize("format", ["fp8_block", "int4"])
@every_device
def test_the_preactivation_of_quantized_weights(backend, format):
    call = integer_gemm(backend.device, n=256, k=256)
    call |= {"w": moiety.quantize(torch.randn(4, 256, 256), format).to(backend.device)}
    out, z = run_on(
        backend, moiety.grouped_gemm, call | {"activation": "reglu", "return_preactivation": True}
    )
    assert_close(z, moiety.grouped_gemm(**call).double(), call["offsets"], roundings=2)
    assert_close(out, oracle.activate("reglu", z.double()), call["offsets"], roundings=3)


def test_a_gemm_that_accumulates_returns_no_preactivation():
    with raises(ValueError, "grouped_gemm|accumulate is set, and the preactivation is asked for"):
        moiety.grouped_gemm(
            **integer_gemm("cpu"),
            out=torch.zeros(215, 136, dtype=BF16),
            accumulate=True,
            return_preactivation=True,
        )


@pytest.mark.per_card
@every_family
def test_saving_leaves_the_result_right_and_writes_every_element(backend):
    call = integer_layer(backend.device, random_ids(90, 3, 8) - 1)
    out, z = forward(backend, call)
    assert_exact(out, oracle.fused_moe(**call))

    x, offsets, _ = oracle.permute(call["x"], call["ids"], 6)
    assert_exact(z, oracle.grouped_gemm(x, call["w1"], offsets, bias=call["bias1"]), offsets)
    assert offsets[-1] < 270
    assert not z[offsets[-1] :].any()


@every_device
def test_a_call_that_saves_is_sorted_and_in_one_chunk(backend):
    call = random_layer(backend.device, random_ids(1, 3, 6))
    explanation = moiety.explain(moiety.fused_moe, **call, return_preactivation=True)
    assert [kernel.step for kernel in explanation.kernels] == ["sort", "up", "down", "combine"]
    check_gradients(backend, call)
    with raises(ValueError, "small_batch|saves nothing"):
        moiety.fused_moe(**call, return_preactivation=True, tactic="small_batch")
    with raises(ValueError, "max_workspace_bytes is 20000; expected at least|all its tokens at once"):
        moiety.fused_moe(**random_layer(backend.device), return_preactivation=True, max_workspace_bytes=20000)


@every_device
def test_a_call_that_saves_may_be_given_its_out(backend):
    call = random_layer(backend.device)
    out = torch.empty_like(call["x"])
    result, z = moiety.fused_moe(**call, out=out, return_preactivation=True)
    assert result is out
    assert z.shape == (270, 144)
    assert_layer_close(out, oracle.fused_moe(**call))
