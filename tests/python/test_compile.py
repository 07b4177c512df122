"""The operators, and the public functions under torch.compile and torch.export."""

import pytest
import torch
from support import process
from support.arrays import FP32, offsets_of
from support.autograd import LIMITS, assert_gradient_close, assert_same_bits, gradients, leaves_of
from support.backends import every_device, through_parts
from support.calls import random_gemm, random_ids, random_layer, random_moe
from support.card import half
from support.layers import make, tokens_for
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

import moiety

pytestmark = pytest.mark.slow

CLAMPED = moiety.Activation("swiglu", alpha=1.702, beta=1, limit=1.5, layout="interleaved")


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def dense(call):
    """Without the poison around each array, which torch's own checks would copy and compare."""
    return {name: value.clone() if torch.is_tensor(value) else value for name, value in call.items()}


def gemm(device, rows=40, **options):
    call = dense(random_gemm(device, (7, 0, rows - 7), 64, 32, **options))
    terms = {"bias": torch.randn(3, 64), "alpha": torch.rand(3), "row_scale": torch.randn(rows)}
    return call | {name: term.to(device) for name, term in terms.items()} | {"activation": CLAMPED}


def layer(device, tokens=20, **options):
    call = dense(random_layer(device, random_ids(tokens, 2, 4), 4, 64, 32, **options))
    call["w2"] = call["w2"].mT.contiguous().mT
    return call | {name: torch.randn(4, 64).to(device) for name in ("bias1", "bias2")}


def quantized(call):
    return call | {name: moiety.quantize(call[name], "mxfp4") for name in call.keys() & {"w", "w1", "w2"}}


def listed(call):
    return call | {name: [w.clone() for w in call[name]] for name in call.keys() & {"w", "w1", "w2"}}


def routing_weights(logits):
    return moiety.route(logits, 2, score="sigmoid", scale=2.5).weights


def parts(**call):
    return through_parts(call)


CASES = {
    "gemm": (moiety.grouped_gemm, gemm),
    "gemm of a list": (moiety.grouped_gemm, lambda *at: listed(gemm(*at))),
    "quantized gemm": (moiety.grouped_gemm, lambda *at: quantized(gemm(*at))),
    "layer": (moiety.fused_moe, layer),
    "layer of lists": (moiety.fused_moe, lambda *at: listed(layer(*at))),
    "quantized layer": (moiety.fused_moe, lambda *at: quantized(layer(*at))),
    "route": (routing_weights, lambda device, tokens: {"logits": torch.randn(tokens, 8).to(device)}),
    "parts": (parts, layer),
}


class Recorder(TorchDispatchMode):
    """Keeps the first call of each of Moiety's operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "moiety":
            self.calls.setdefault(operator, (arguments, options))
        return operator(*arguments, **options or {})


@pytest.mark.parametrize("case", CASES)
@every_device
def test_opcheck(backend, case):
    function, make_call = CASES[case]
    with Recorder() as recorder:
        gradients(function, make_call(backend.device, 20))
    assert any("backward" in str(operator) for operator in recorder.calls)
    for operator, (arguments, options) in recorder.calls.items():
        is_forward = "backward" not in str(operator)
        arguments = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda t, keep=is_forward: t.detach().requires_grad_(keep and t.requires_grad),
            arguments,
        )
        torch.library.opcheck(operator, arguments, options)


@pytest.mark.parametrize("case", CASES)
@every_device
def test_one_graph_serves_every_token_count_and_all_weights(backend, case):
    function, make_call = CASES[case]
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (21, 37, 90):
        call = make_call(backend.device, tokens)
        assert_same_bits(compiled(**call), function(**call))
        assert_same_bits(gradients(compiled, call), gradients(function, call))
    assert counter.frame_count == 2  # for inference and for training


@every_device
def test_no_tokens_give_gradients_of_zeros(backend):
    empty = dense(random_gemm(backend.device, (0, 0, 0, 0), 128, 64))
    for function, call in ((moiety.grouped_gemm, empty), (moiety.fused_moe, layer(backend.device, 0))):
        out, found = gradients(torch.compile(function, backend="aot_eager", fullgraph=True), call)
        assert len(out) == 0
        assert_same_bits(found, {name: torch.zeros_like(leaf) for name, leaf in leaves_of(call)[1].items()})


@every_device
def test_inductor_trains_with_a_dynamic_token_count(backend):
    """The graph holds only Moiety's operators, so no other kernel is compiled."""

    def block(x, logits, w1, w2, activation, bias1, bias2):
        ids, weights = moiety.route(logits, 2)
        return moiety.fused_moe(x, w1, w2, ids, weights, activation=activation, bias1=bias1, bias2=bias2)

    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    for tokens in (21, 90):
        call = layer(backend.device, tokens) | {"logits": torch.randn(tokens, 4).to(backend.device)}
        del call["ids"], call["weights"]
        assert_same_bits(gradients(compiled, call), gradients(block, call))


@every_device
def test_autocast_applies_inside_a_graph(backend):
    def mixed(**call):
        with torch.autocast(backend.device, half(backend.device)):
            return moiety.fused_moe(**call)

    call = layer(backend.device, dtype=FP32)
    actual = gradients(torch.compile(mixed, backend="aot_eager", fullgraph=True), call)
    assert actual[0].dtype == half(backend.device)
    assert_same_bits(actual, gradients(mixed, call))


def test_options_may_be_made_inside_a_graph():
    def several(call, gemm_call):
        activation = moiety.Activation("swiglu", limit=1)
        out = moiety.fused_moe(**call | {"activation": activation}, out=torch.empty(call["x"].shape))
        _, preactivation = moiety.fused_moe(**call, return_preactivation=True, batch_invariant=True)
        total = moiety.grouped_gemm(**gemm_call | {"alpha": 0.5}, out_dtype="float32")
        moiety.grouped_gemm(**gemm_call, out=total, accumulate=True)
        return out, preactivation, total

    calls = layer("cpu"), gemm("cpu")
    assert_same_bits(torch.compile(several, backend="aot_eager", fullgraph=True)(*calls), several(*calls))


def test_what_no_operator_takes_runs_between_graphs():
    call = gemm("cpu") | {"offsets": offsets_of([7, 0, 33], "cpu")}
    call, _ = leaves_of(call)
    out = torch.compile(moiety.grouped_gemm, backend="eager")(**call, out=torch.empty(40, 32))
    with pytest.raises(NotImplementedError, match="out is given"):
        out.sum().backward()


@every_device
def test_a_layer_object_is_one_graph(backend):
    settings = random_moe(backend.device, dtype=FP32)
    moe, call = make(settings), {"x": tokens_for(settings, 30).clone()}
    compiled = torch.compile(lambda x: moe(x), backend="aot_eager", fullgraph=True)
    assert_gradient_close(compiled(**call), moe(**call).double(), LIMITS[FP32])
    assert_same_bits(gradients(compiled, call), gradients(moe, call))


def test_a_layer_object_may_be_made_inside_a_graph():
    settings = random_moe("cpu", dtype=FP32)
    w1, w2, router, x = settings["w1"], settings["w2"], settings["router_weight"], tokens_for(settings, 30)

    def forward(x):
        return moiety.MoE(w1, w2, 2, router_weight=router)(x)

    assert_same_bits(torch.compile(forward, backend="aot_eager")(x), forward(x))


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_quantized_weights_of_numpy_serve_a_compiled_function(format):
    settings = random_moe("cpu", dtype=FP32)
    whole = make(settings | {"w2": moiety.quantize(settings["w2"].numpy(), format)})
    x = tokens_for(settings, 30)
    for layer in (whole, whole.shard(tensor_parallel=(1, 2))):
        assert_same_bits(torch.compile(layer, backend="aot_eager")(x), layer(x))


@every_device
def test_the_module_is_one_graph_with_its_loss(backend):
    module = moiety.nn.MoE(32, 16, 4, 2, bias=True, shared_intermediate=24, shared_gate=True).to(
        backend.device
    )
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)

    def step(forward, x):
        out, loss = forward(x, return_loss=True)
        return out, torch.autograd.grad(out.square().sum() + loss, list(module.parameters()))

    for tokens, stance in ((5, "default"), (11, "fail_on_recompile")):
        x = torch.randn(3, tokens, 32).to(backend.device)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(step(compiled, x), step(module, x))


def test_export_records_the_operators():
    module = moiety.nn.MoE(32, 16, 4, 2).requires_grad_(False)
    shapes = {"x": {0: torch.export.Dim("tokens")}}
    exported = torch.export.export(module, (torch.randn(5, 32),), dynamic_shapes=shapes)
    assert "moiety.fused_moe" in str(exported.graph)
    x = torch.randn(9, 32)
    assert_same_bits(exported.module()(x), module(x))


def test_a_programs_first_call_may_be_compiled():
    printed = process.run("""
        import moiety, torch
        route = torch.compile(lambda logits: moiety.route(logits, 1).ids, backend="eager", fullgraph=True)
        print(route(torch.eye(3)).flatten().tolist())
    """)
    assert printed == "[0, 1, 2]"


def test_only_a_call_that_is_intercepted_pays_for_the_dispatcher():
    call, _ = leaves_of(layer("cpu"))
    assert moiety.fused_moe(**call).grad_fn.name() == "MoietyFusedMoeBackward"
    wrapped = TwoTensor(call["x"].detach(), call["x"].detach().clone())
    assert_same_bits(moiety.fused_moe(**call | {"x": wrapped}).b, moiety.fused_moe(**call))
    with Recorder() as recorder:
        moiety.fused_moe(**call).sum().backward()
    assert len(recorder.calls) == 2
