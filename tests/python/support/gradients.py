"""The layer's two passes, poisoned and guarded, and the oracle's gradients by autograd."""

from contextlib import contextmanager

import pytest
import torch

import moiety
from support import oracle
from support.arrays import FP32, Guarded, place
from support.backends import TACTICS, native, tactics_of
from support.card import wgrad_family

NAMES = ("x", "w1", "w2", "weights", "bias1", "bias2")
# The steps that each entry of `tactic` is for.
TACTIC_STEPS = (("dglu", "activate"), ("dx",), ("d_w1", "d_w2"))


@contextmanager
def poisoned_results():
    """torch then fills what it allocates with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run_guarded(operation, device, **call):
    """With poisoned results, and a poisoned and misaligned workspace that is no larger than asked."""
    workspace = Guarded((1, moiety.explain(operation, **call).workspace_bytes), torch.uint8, device, "odd")
    with poisoned_results():
        result = operation(**call, workspace=workspace.array[0])
    workspace.assert_intact("the workspace")
    return result


def run_on(backend, operation, call):
    """Likewise, for an operation of one GEMM, in the back end's tactic."""
    call = native(call)
    backend.explain(operation, call)
    return run_guarded(operation, backend.device, **call, tactic=backend.tactic)


def tactic_in_family(backend, explanation, steps):
    """The back end's own tactic if those steps all offer it, and else another of its family."""
    kernels = [kernel for kernel in explanation.kernels if kernel.step in steps]
    if backend.family is None or not kernels:
        return None
    family = wgrad_family(backend.family) if steps == TACTIC_STEPS[-1] else backend.family
    offered = set.intersection(
        *({t.name for t in kernel.tactics if t.family == family and not t.refused} for kernel in kernels)
    )
    if not offered:
        pytest.skip(f"{family} has no tactic for {kernels[0].step}")
    return next(name for name in (backend.tactic, kernels[0].tactic, *sorted(offered)) if name in offered)


def forward(backend, call):
    call = native(call) | {"return_preactivation": True}
    explanation = moiety.explain(moiety.fused_moe, **call)
    tactic = tuple(tactic_in_family(backend, explanation, [step]) for step in ("up", "down"))
    return run_guarded(moiety.fused_moe, backend.device, **call, tactic=tactic)


def dequantizing_tactic(device):
    """One for which a backward pass dequantizes its weights first."""
    others = set(TACTICS[device]) - set(tactics_of(device, "packed"))
    return min((other.tactic for other in others if other.family == TACTICS[device][0].family), default=None)


def backward(backend, call, dout, tactic=None, **options):
    """Both passes, in the back end's family."""
    call = native(call) | options | {"dout": dout, "preactivation": forward(backend, call)[1]}
    explanation = moiety.explain(moiety.fused_moe_backward, **call)
    assert all((kernel.family == "cpu") == (backend.device == "cpu") for kernel in explanation.kernels)
    tactic = tactic or tuple(tactic_in_family(backend, explanation, steps) for steps in TACTIC_STEPS)
    return run_guarded(moiety.fused_moe_backward, backend.device, **call, tactic=tactic)


def expected_gradients(call, dout):
    """By name, in float64. Weights may be lists."""

    def leaf(value):
        return (torch.stack(value) if isinstance(value, list) else value).double().detach().requires_grad_()

    leaves = {name: leaf(call[name]) for name in NAMES if name in call}
    loss = (oracle.fused_moe(**call | leaves) * dout).sum()
    if loss.requires_grad:
        loss.backward()
    return {
        name: torch.zeros_like(value) if value.grad is None else value.grad for name, value in leaves.items()
    }


def assert_gradient_close(actual, expected, name="", limit=1e-2):
    """In relative L2, for the whole and for each expert's matrix. Rows that should be 0 must be exactly 0."""
    assert actual.shape == expected.shape, name
    error = actual.double() - expected
    pieces = zip(error, expected, strict=True) if expected.ndim == 3 else [(error, expected)]
    for index, (wrong, right) in enumerate(pieces):
        assert wrong.norm() <= limit * right.norm(), (
            f"{name}, matrix {index}: {wrong.norm() / right.norm():.3g}"
        )
    assert not actual[expected.eq(0).all(-1)].any(), name


def random_like(x):
    return place(torch.randn(x.shape), x.dtype, x.device)


def with_biases(call):
    w1, w2 = call["w1"], call["w2"]
    return call | {"bias1": random_like(w1[..., 0]), "bias2": random_like(w2[..., 0])}


def check_gradients(backend, call, dout=None, values=None, needs=NAMES):
    """`values` stand in for quantized weights in the oracle."""
    dout = random_like(call["x"]) if dout is None else dout
    gradients = backward(backend, call, dout, needs=needs)
    expected = expected_gradients(call | (values or {}), dout)
    for name, actual in gradients._asdict().items():
        if name not in needs or name not in call or name in (values or {}):
            assert actual is None, name
            continue
        assert actual.dtype == (call[name][0] if isinstance(call[name], list) else call[name]).dtype
        assert_gradient_close(actual, expected[name], name, 1e-4 if call["x"].dtype == FP32 else 1e-2)
    return gradients


def backward_steps(call, dout=None, **options):
    _, z = moiety.fused_moe(**call, return_preactivation=True)
    dout = call["x"] if dout is None else dout
    explanation = moiety.explain(moiety.fused_moe_backward, dout, **call, preactivation=z, **options)
    return [kernel.step for kernel in explanation.kernels]
