"""Bad input is refused before any launch, with a message that says what was given and what is expected."""

import ctypes
import re

import numpy as np
import pytest
import torch
from support import oracle
from support.arrays import BF16, FP16, FP32, Guarded, offsets_of
from support.backends import every_device
from support.calls import integer_gemm, integer_layer
from support.compare import assert_exact
from support.dlpack import ClaimsToBeOnAGpu

import moiety


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def indices(*shape):
    return zeros(*shape, dtype=torch.int32)


GOOD_CALLS = {
    moiety.grouped_gemm: {"x": zeros(10, 16), "w": zeros(3, 24, 16), "offsets": indices(3)},
    moiety.fused_moe: {
        "x": zeros(10, 16),
        "w1": zeros(3, 48, 16),
        "w2": zeros(3, 16, 24),
        "ids": indices(10, 2),
        "weights": zeros(10, 2, dtype=FP32),
    },
    moiety.permute: {"x": zeros(10, 16), "ids": indices(10, 2), "num_experts": 3},
    moiety.combine: {"y": zeros(20, 16), "rows": indices(10, 2), "weights": zeros(10, 2, dtype=FP32)},
}

# The change to a good call, the error, and the words that its message must hold, in order.
BAD_CALLS = {
    moiety.grouped_gemm: [
        ({"x": zeros(16)}, ValueError, "x|[16]|expected [M, K]"),
        ({"x": zeros(10, 16, dtype=torch.float64)}, TypeError, "x|float64|bfloat16"),
        ({"x": indices(10, 16)}, TypeError, "x|int32|bfloat16"),
        ({"x": [[1.0]]}, TypeError, "x|array|list"),
        ({"w": zeros(3, 24, 17)}, ValueError, "w|[3, 24, 17]|expected|16"),
        ({"w": zeros(24, 16)}, ValueError, "w|[24, 16]|expected"),
        ({"w": zeros(3, 24, 16, dtype=FP16)}, TypeError, "w|float16|expected bfloat16"),
        ({"w": torch.nn.ParameterList([zeros(24, 16)])}, TypeError, "w|list or tuple|ParameterList"),
        ({"w": None}, TypeError, "w|array|NoneType"),
        ({"w": [zeros(24, 16), zeros(24, 16), zeros(23, 16)]}, ValueError, "w|2|[23, 16]|[24, 16]"),
        ({"w": [zeros(24, 16), zeros(24, 16, dtype=FP16), zeros(24, 16)]}, TypeError, "w|1|float16|bfloat16"),
        ({"w": zeros(4097, 1, 16), "offsets": indices(4097)}, ValueError, "w|4097|4096"),
        ({"w": zeros(3, 25, 16), "activation": "swiglu"}, ValueError, "w|25|swiglu|even"),
        ({"offsets": indices(4)}, ValueError, "offsets|[4]|expected [3]"),
        ({"offsets": zeros(3, dtype=FP32)}, TypeError, "offsets|float32|int32"),
        ({"bias": zeros(3, 23)}, ValueError, "bias|[3, 23]|expected [3, 24]"),
        ({"bias": indices(3, 24)}, TypeError, "bias|int32|float32"),
        ({"row_bias": zeros(3, 24)}, ValueError, "row_bias|[3, 24]|expected [10, 24]"),
        ({"bias": zeros(3, 24), "row_bias": zeros(10, 24)}, ValueError, "bias|row_bias|one"),
        ({"alpha": zeros(2, dtype=FP32)}, ValueError, "alpha|2|expected 1 or 3"),
        ({"alpha": "2"}, TypeError, "alpha|str"),
        ({"row_scale": zeros(9)}, ValueError, "row_scale|[9]|expected [10]"),
        ({"activation": "swish"}, ValueError, "activation|swish|silu"),
        ({"activation": 3}, TypeError, "activation|int"),
        ({"out": zeros(10, 24), "activation": "swiglu"}, ValueError, "out|[10, 24]|expected [10, 12]"),
        ({"out": zeros(10, 24), "out_dtype": FP32}, TypeError, "out|bfloat16|float32"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype|int8|float32"),
        ({"accumulate": True}, ValueError, "out|accumulate"),
        ({"tactic": "fastest"}, ValueError, "tactic|fastest"),
        ({"workspace": zeros(1000)}, TypeError, "workspace|uint8"),
    ],
    moiety.fused_moe: [
        ({"x": zeros(2, 5, 16)}, ValueError, "x|[2, 5, 16]|expected [T, H]"),
        ({"w1": zeros(3, 16, 48)}, ValueError, "w1|[3, 16, 48]|expected|16"),
        ({"w2": zeros(3, 16, 48)}, ValueError, "w2|[3, 16, 48]|expected [3, 16, 24]"),
        ({"w2": zeros(4, 16, 24)}, ValueError, "w2|[4, 16, 24]|expected [3, 16, 24]"),
        ({"w2": zeros(3, 16, 24, dtype=FP32)}, TypeError, "w2|float32|expected bfloat16"),
        ({"activation": "relu"}, ValueError, "w2|[3, 16, 24]|expected [3, 16, 48]"),
        ({"ids": indices(9, 2)}, ValueError, "ids|[9, 2]|expected|10"),
        ({"ids": zeros(10, 2, dtype=torch.int16)}, TypeError, "ids|int16|int32"),
        ({"ids": indices(10, 65), "weights": zeros(10, 65)}, ValueError, "ids|65|64"),
        ({"weights": zeros(10, 3)}, ValueError, "weights|[10, 3]|expected [10, 2]"),
        ({"weights": indices(10, 2)}, TypeError, "weights|int32|float32"),
        ({"bias1": zeros(3, 24)}, ValueError, "bias1|[3, 24]|expected [3, 48]"),
        ({"bias2": zeros(16)}, ValueError, "bias2|[16]|expected [3, 16]"),
        ({"first_expert": 3, "expert_map": indices(6)}, ValueError, "first_expert|3|expert_map"),
        ({"expert_map": zeros(6)}, TypeError, "expert_map|bfloat16|int32"),
        ({"out": zeros(10, 24)}, ValueError, "out|[10, 24]|expected [10, 16]"),
        ({"max_workspace_bytes": 64}, ValueError, "max_workspace_bytes|64|at least"),
        ({"max_workspace_bytes": -1}, ValueError, "max_workspace_bytes|-1"),
        ({"workspace": zeros(64, dtype=torch.uint8)}, ValueError, "workspace|64|at least"),
        ({"workspace": zeros(0, dtype=torch.uint8)}, ValueError, "workspace|0"),
        ({"tactic": (None, "fastest")}, ValueError, "tactic|fastest"),
        ({"tactic": ("a", "b", "c")}, (TypeError, ValueError), "tactic|pair"),
    ],
    moiety.permute: [
        ({"ids": indices(11, 2)}, ValueError, "ids|[11, 2]|expected|10"),
        ({"ids": zeros(10, 2)}, TypeError, "ids|bfloat16|int32"),
        ({"num_experts": 4097}, ValueError, "num_experts|4097|4096"),
        ({"num_experts": -1}, ValueError, "num_experts|-1"),
        ({"num_experts": 2.5}, TypeError, "num_experts|float"),
    ],
    moiety.combine: [
        ({"y": zeros(20)}, ValueError, "y|[20]|expected [M, H]"),
        ({"rows": zeros(10, 2)}, TypeError, "rows|bfloat16|int32"),
        ({"weights": zeros(2, 10)}, ValueError, "weights|[2, 10]|expected [10, 2]"),
        ({"out": zeros(20, 16)}, ValueError, "out|[20, 16]|expected [10, 16]"),
    ],
}


def in_order(*words):
    """A pattern for the words, each whole, with anything between them."""
    return "(?i)" + ".*".join(rf"(?<![a-z0-9]){re.escape(word)}(?![a-z0-9])" for word in words)


def moved(value, device):
    if isinstance(value, dict):
        return {name: moved(item, device) for name, item in value.items()}
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    return value.to(device) if torch.is_tensor(value) else value


@pytest.mark.parametrize(
    ("operation", "change", "error", "words"),
    [
        pytest.param(op, *case, id=f"{op.__name__}-{case[2]}")
        for op, cases in BAD_CALLS.items()
        for case in cases
    ],
)
@every_device
def test_the_message_names_the_operation_the_argument_and_the_remedy(
    backend, operation, change, error, words
):
    call = moved(GOOD_CALLS[operation] | change, backend.device)
    with pytest.raises(error, match=in_order(operation.__name__, *words.split("|"))):
        operation(**call)


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("swish", {}, "swish|silu"),
        ("swiglu", {"layout": "stacked"}, "layout|stacked|interleaved32"),
        ("relu", {"limit": 7}, "limit|7|relu"),
        ("swiglu", {"limit": -1}, "limit|-1|positive"),
        ("swiglu", {"alpha": float("nan")}, "alpha|nan|finite"),
        ("situ", {"beta": 0}, "beta|0"),
    ],
)
def test_a_bad_activation_is_refused(kind, settings, words):
    with pytest.raises(ValueError, match=in_order(*words.split("|"))):
        moiety.Activation(kind, **settings)


@pytest.mark.gpu
@pytest.mark.parametrize("operation", GOOD_CALLS, ids=lambda operation: operation.__name__)
def test_an_argument_left_on_the_host_is_named(operation):
    on_host = GOOD_CALLS[operation]
    for name in [name for name, value in on_host.items() if torch.is_tensor(value)][1:]:
        with pytest.raises(ValueError, match=in_order(name, "cpu", "cuda:0")):
            operation(**moved(on_host, "cuda:0") | {name: on_host[name]})


def test_an_argument_on_another_device_is_named():
    call = GOOD_CALLS[moiety.grouped_gemm]
    with pytest.raises(ValueError, match=in_order("offsets", "cuda:0", "x", "cpu")):
        moiety.grouped_gemm(**call | {"offsets": ClaimsToBeOnAGpu(np.zeros(3, np.int32))})


def has_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


@pytest.mark.skipif(has_driver(), reason="needs a machine with no NVIDIA driver")
def test_a_missing_driver_says_what_to_install():
    shapes = {"x": (2, 8), "w": (1, 8, 8), "out": (2, 8)}
    call = {name: np.zeros(shape, np.float16) for name, shape in shapes.items()} | {
        "offsets": np.zeros(1, np.int32)
    }
    with pytest.raises(RuntimeError, match=r"(?i)install.*driver|driver.*install|without CUDA"):
        moiety.grouped_gemm(**{name: ClaimsToBeOnAGpu(array) for name, array in call.items()})


@pytest.mark.parametrize(
    ("offsets", "words"),
    [([4, 2, 9], "offsets[1]|2|4"), ([-1, 2, 9], "offsets[0]|-1"), ([4, 8, 11], "offsets[2]|11|10")],
)
@every_device
def test_bad_offsets_are_reported_on_the_cpu_and_on_request(backend, offsets, words, monkeypatch):
    monkeypatch.setenv("MOIETY_CHECK", "1" if backend.device == "cuda" else "0")
    call = integer_gemm(backend.device, [4, 4, 2], tail=0)
    out = Guarded((10, 136), BF16, backend.device).array
    with pytest.raises(ValueError, match=in_order(*words.split("|"))):
        moiety.grouped_gemm(**call | {"offsets": torch.tensor(offsets, device=backend.device)}, out=out)
    assert out.isnan().all()
    assert_exact(moiety.grouped_gemm(**call, out=out), oracle.grouped_gemm(**call))


@pytest.mark.gpu
def test_checking_offsets_does_not_break_a_capture(monkeypatch):
    monkeypatch.setenv("MOIETY_CHECK", "1")
    call, graph = integer_gemm("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = moiety.grouped_gemm(**call)
    graph.replay()
    assert_exact(out, oracle.grouped_gemm(**call))


@every_device
def test_a_refused_call_writes_nothing_and_the_next_one_works(backend):
    call = integer_layer(backend.device)
    out = Guarded(call["x"].shape, FP16, backend.device).array
    with pytest.raises(ValueError, match="bias2"):
        moiety.fused_moe(**call | {"bias2": call["bias1"]}, out=out)
    assert out.isnan().all()
    assert_exact(moiety.fused_moe(**call, out=out), oracle.fused_moe(**call))


@every_device
def test_an_output_that_overlaps_is_refused(backend):
    x = torch.zeros(11, 16, dtype=BF16, device=backend.device)
    operands = x[:10], x.new_zeros(1, 16, 16), offsets_of([10], backend.device)
    with pytest.raises(ValueError, match=in_order("out", "overlaps", "x")):
        moiety.grouped_gemm(*operands, out=x[1:])
    with pytest.raises(ValueError, match=in_order("out", "overlap")):
        moiety.grouped_gemm(*operands, out=x.new_zeros(16).expand(10, 16))


@pytest.mark.parametrize("name", ["x", "w2", "weights", "out"])
@every_device
def test_a_workspace_that_overlaps_is_refused(backend, name):
    call = integer_layer(backend.device)
    call["out"], expected = torch.empty_like(call["x"]), oracle.fused_moe(**call)
    size = 2**20
    pool = torch.empty(2 * size, dtype=torch.uint8, device=backend.device)
    shared = pool[size:].view(call[name].dtype)[: call[name].numel()].view(call[name].shape)
    call[name] = shared.copy_(call[name])
    for w2 in (call["w2"], list(call["w2"])):
        with pytest.raises(ValueError, match=in_order("workspace overlaps", name)):
            moiety.fused_moe(**call | {"w2": w2}, workspace=pool[size - 512 :])
    assert_exact(moiety.fused_moe(**call, workspace=pool[:size]), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
def test_tracing_is_refused():
    call = integer_gemm("cpu")
    with pytest.raises(RuntimeError, match=in_order("grouped_gemm", "torch.jit.trace")):
        torch.jit.trace(lambda x: moiety.grouped_gemm(**call | {"x": x}), call["x"])


@every_device
def test_a_gemms_workspace_must_be_large_enough(backend):
    call = integer_gemm(backend.device)
    call["w"] = list(call["w"])
    size = moiety.explain(moiety.grouped_gemm, **call).workspace_bytes
    with pytest.raises(ValueError, match=in_order("workspace", "8", str(size))):
        moiety.grouped_gemm(**call, workspace=torch.empty(8, dtype=torch.uint8, device=backend.device))
