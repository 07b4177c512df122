"""What is refused under torch's autograd, and how."""

from functools import partial

import pytest
import torch
from support.arrays import BF16
from support.autograd import COUNTS, leaves_of, ragged_gemm
from support.calls import random_gemm, random_layer, random_moe
from support.compare import raises
from support.layers import make, tokens_for

import moiety


def test_what_has_no_derivative_runs_forward_and_says_why_backward():
    call, _ = leaves_of(random_gemm("cpu", COUNTS, 32, 32))
    layer, _ = leaves_of(random_layer("cpu"))
    fp8 = {"x": call["x"].detach().to(torch.float8_e4m3fn), "w": moiety.quantize(call["w"].detach(), "fp8")}
    zeros = partial(torch.zeros, sum(COUNTS), 32, dtype=BF16)
    for function, given, reason in (
        (moiety.grouped_gemm, call | {"out": zeros()}, "out is given"),
        (moiety.grouped_gemm, call | {"out": zeros(), "accumulate": True}, "accumulate is set"),
        (moiety.grouped_gemm, call | {"offsets": call["offsets"].numpy()}, "offsets is not a torch tensor"),
        (moiety.grouped_gemm, call | fp8 | {"row_bias": zeros(requires_grad=True)}, "x is quantized"),
        (moiety.fused_moe, layer | {"out": torch.empty(90, 136)}, "out is given"),
        (
            moiety.fused_moe,
            layer | {"expert_activation": torch.ones(6, 3).requires_grad_()},
            "expert_activation",
        ),
    ):
        out = function(**given)
        with raises(NotImplementedError, f"moiety.{function.__name__} has no backward pass when {reason}"):
            out.sum().backward()


def test_double_backward_is_refused():
    for name, function, call in (
        ("grouped_gemm", moiety.grouped_gemm, ragged_gemm("cpu")),
        ("fused_moe", moiety.fused_moe, random_layer("cpu")),
        ("route", lambda logits: moiety.route(logits, 2).weights, {"logits": torch.randn(3, 8)}),
    ):
        call, leaves = leaves_of(call)
        first, *_ = torch.autograd.grad(function(**call).sum(), list(leaves.values()), create_graph=True)
        with raises(NotImplementedError, f"moiety.{name} has no double backward"):
            first.sum().backward()


@pytest.mark.parametrize(
    "change",
    [
        {"max_sms": "all"},
        {"activation": 3},
        {"activation": "nope"},
        {"w1": None},
        {"tactic": (1, 2, 3)},
        {"bias1": 1},
    ],
    ids=str,
)
def test_bad_input_has_the_same_error_under_autograd(change):
    call = random_layer("cpu") | change
    with pytest.raises((TypeError, ValueError)) as plain:
        moiety.fused_moe(**call)
    with raises(plain.type, str(plain.value)):
        moiety.fused_moe(**leaves_of(call)[0])


def test_a_layer_object_checks_its_call_under_autograd():
    settings = random_moe("cpu")
    layer, x = make(settings), tokens_for(settings, 3).requires_grad_()
    with raises(ValueError, "MoE|logits"):
        layer(x, torch.randn(3, 7))
    with torch.no_grad():
        assert not layer(x).requires_grad
