"""moiety.nn, and the example that trains with it."""

import copy
import math
import pickle
import runpy
from pathlib import Path

import pytest
import torch
from support import oracle
from support.arrays import FP32
from support.autograd import assert_gradients_match, assert_same_bits
from support.backends import every_device
from support.card import half
from support.compare import raises

import moiety.nn

EXAMPLE = Path(__file__).parents[2] / "examples/train.py"
SIZES = 40, 24, 8, 2
FULL = {"bias": True, "shared_intermediate": 56, "shared_gate": True, "selection_bias": True}
GROUPED = {"score": "sigmoid", "groups": 4, "top_groups": 2, "scale": 2.5, "weight_on_input": True}


@pytest.mark.parametrize(
    ("parts", "settings"),
    [({}, {}), (FULL, GROUPED), ({"shared_intermediate": 16}, {"activation": "gelu", "renormalize": False})],
    ids=["plain", "full", "ungated"],
)
@every_device
def test_the_module_and_its_gradients(backend, parts, settings):
    module = moiety.nn.MoE(*SIZES, **parts, **settings, device=backend.device)
    if module.selection_bias is not None:
        module.selection_bias.copy_(torch.randn(8) / 8)

    def reference(x, **state):
        shared = {name.removeprefix("shared_"): state.pop(name) for name in list(state) if "shared" in name}
        return oracle.moe(x.flatten(0, 1), 2, shared=shared or None, **state, **settings).view(x.shape)

    assert_gradients_match(
        lambda x, **state: torch.func.functional_call(module, state, x),
        reference,
        {"x": torch.randn(3, 30, 40).to(backend.device), **module.state_dict()},
    )


@every_device
def test_under_autocast_parameters_and_their_gradients_stay_float32(backend):
    module = moiety.nn.MoE(*SIZES, **FULL, device=backend.device)
    with torch.autocast(backend.device, half(backend.device)):
        out, loss = module(torch.randn(30, 40).to(backend.device), return_loss=True)
    (out.sum() + loss).backward()
    assert (out.dtype, loss.dtype) == (half(backend.device), FP32)
    assert all(p.grad.dtype == FP32 and p.grad.any() and p.grad.isfinite().all() for p in module.parameters())


@every_device
def test_no_tokens_give_every_parameter_a_gradient_of_zeros(backend):
    module = moiety.nn.MoE(*SIZES, **FULL, device=backend.device)
    out, loss = module(torch.empty(2, 0, 40, device=backend.device), return_loss=True)
    (out.sum() + loss).backward()
    assert (out.shape, loss.item()) == ((2, 0, 40), 0)
    assert not any(parameter.grad.any() for parameter in module.parameters())


@pytest.mark.gpu
@pytest.mark.usefixtures("collects_graphs")
def test_the_module_replays_as_cuda_graphs():
    module = moiety.nn.MoE(*SIZES, **FULL, device="cuda", dtype=half("cuda"))
    eager, x = copy.deepcopy(module), torch.randn(2, 90, 40).to(module.w1)
    graphed = torch.cuda.make_graphed_callables(module, (x[0].clone(),))
    for each in (graphed, eager):
        each(x[1]).square().sum().backward()
    assert_same_bits(*([parameter.grad for parameter in each.parameters()] for each in (graphed, eager)))


def test_parameters_start_as_those_of_linear_layers():
    with torch.device("meta"):
        module = moiety.nn.MoE(256, 64, 8, 2, **FULL | {"shared_intermediate": 1024})
    module.to_empty(device="cpu").reset_parameters()
    widths = {"w2": 64, "bias2": 64, "shared_w2": 1024, "shared_bias2": 1024}
    for name, parameter in module.named_parameters():
        assert 0.9 < parameter.abs().max() * math.sqrt(widths.get(name, 256)) <= 1, name
    assert not module.selection_bias.any()


def test_the_module_is_copied_pickled_and_served():
    module = moiety.nn.MoE(*SIZES, bias=True, activation=moiety.Activation("swiglu", limit=0.5))
    x = torch.randn(30, 40)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same_bits(other(x), module(x))
    served = moiety.MoE(**module.state_dict(), top_k=2, activation=module.activation)
    torch.testing.assert_close(served(x), module(x))


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@every_device
def test_the_load_balancing_loss(backend, score):
    logits = 3 * torch.randn(50, 8).to(backend.device)
    logits[0] -= 30
    ids = moiety.route(logits, 2).ids

    def reference(logits):
        order, scores = oracle.route(logits, 8, score)
        means = torch.zeros_like(logits).scatter(1, order, scores).mean(0)
        return (8 * ids.flatten().bincount(minlength=8).double() / 100 * means).sum()[None]

    def loss(logits):
        return moiety.nn.load_balancing_loss(logits, ids, score=score)[None]

    assert_gradients_match(loss, reference, {"logits": logits})
    assert loss(torch.zeros_like(logits)).item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: moiety.nn.MoE(0, 8, 4, 2), "hidden|positive|0"),
        (lambda: moiety.nn.MoE(8, 8, 4, 5), "top_k|5"),
        (lambda: moiety.nn.MoE(8, 8, 4, 2, activation="nope"), "nope"),
        (lambda: moiety.nn.MoE(8, 8, 4, 2, shared_gate=True), "shared_intermediate|shared_gate"),
        (lambda: moiety.nn.MoE(8, 8, 4, 2)(torch.ones(4, 16)), "x|[4, 16]|8"),
        (lambda: moiety.nn.load_balancing_loss(torch.ones(3, 4), torch.ones(2, 1)), "[3, 4]|[2, 1]"),
        (lambda: moiety.nn.load_balancing_loss(torch.ones(3, 4), torch.ones(3, 1), score="max"), "score|max"),
    ],
)
def test_bad_input_is_named(make, words):
    with raises(ValueError, words):
        make()


@pytest.mark.slow
@every_device
def test_the_example_learns_as_eager_pytorch_does(backend, tmp_path):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "loss.png"
    losses = runpy.run_path(EXAMPLE)["main"](
        ["--device", backend.device, "--steps", "12", "--plot", str(plot)]
    )
    assert losses["Moiety"] == pytest.approx(losses["PyTorch"], rel=1e-3 if backend.device == "cpu" else 2e-2)
    assert losses["Moiety"][-1] < 0.8 * losses["Moiety"][0]
    assert plot.stat().st_size > 0
