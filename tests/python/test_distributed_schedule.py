"""In a group of one rank: what a call waits for and overlaps, and what graphs make of it."""

import contextlib
import copy
from functools import partial
from typing import ClassVar

import pytest
import torch
import torch.distributed as dist
from support.compare import raises
from support.formats import mxfp8_values
from support.ranks import Case, both_passes, share
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import moiety
import moiety.distributed
import moiety.nn
from moiety.distributed import _agreement, _fp8, _pipeline, _plan

CASE = Case(tokens=(37,))
LAYER = partial(moiety.distributed.fused_moe, num_experts=CASE.experts)
BOUNDED = partial(LAYER, max_tokens=48, chunks=3)
assert_same_bits = partial(torch.testing.assert_close, rtol=0, atol=0)


@contextlib.contextmanager
def group_of_one(backend):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(name, "lo")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            torch.compiler.reset()
            dist.destroy_process_group()


@pytest.fixture
def call():
    with group_of_one("gloo"):
        yield share(CASE, "cpu")


@pytest.fixture
def gpu_call():
    with group_of_one("nccl"):
        yield share(CASE._replace(dtype=torch.bfloat16), "cuda")


def in_parts(x, ids, weights, **experts):
    here = moiety.distributed.dispatch(x, ids, weights, CASE.experts, max_tokens=48)
    y = moiety.fused_moe(
        here.x, ids=here.ids, weights=here.weights, first_expert=here.first_expert, **experts
    )
    return moiety.distributed.combine(y, here)


def with_every_setting(device):
    needed = torch.zeros((), dtype=torch.int32, device=device)
    return partial(BOUNDED, capacity=42, needed_capacity=needed, fp8_rows=True), needed


def test_the_plan_sends_each_expert_to_the_rank_that_holds_it():
    for experts, ranks in [(1, 4), (7, 4), (8, 4), (60, 7), (257, 64)]:
        owners = _plan._destinations(torch.arange(experts)[:, None], _plan.Spread(experts, ranks, ""))
        for rank in range(ranks):
            assert (owners[moiety.slice_experts(experts, (rank, ranks))] == rank).all()


class Schedule(TorchDispatchMode):
    """Opens the operators that communicate, and counts the exchanges under way beside the experts."""

    OPENED: ClassVar = {
        "assert_agreement": _agreement.assert_agreement,
        "distributed_moe": _pipeline.distributed_moe.operator,
        "distributed_moe_backward": _pipeline.distributed_moe_backward.operator,
    }

    def __init__(self):
        super().__init__()
        self.under_way, self.beside = 0, {"fused_moe": [], "fused_moe_backward": []}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        name = operator.__name__.partition(".")[0]
        if name in self.OPENED:
            with self:
                return self.OPENED[name]._function(*arguments, **options or {})
        self.under_way += (name in ("all_to_all_single", "all_reduce")) - (name == "wait_tensor")
        if name in self.beside:
            self.beside[name].append(self.under_way)
        return operator(*arguments, **options or {})


def run_fake(layer, call):
    """Fake tensors have no values, so whatever reads one, or takes a shape from one, raises."""
    with FakeTensorMode() as mode, Schedule() as schedule:
        fakes = {name: mode.from_tensor(values) for name, values in call.items()}
        dout = fakes.pop("dout")
        layer(**fakes).backward(dout)
    assert all(schedule.beside.values())
    return fakes


def test_with_a_bound_neither_pass_needs_any_value(call):
    everything, _ = with_every_setting("cpu")
    for layer in (
        BOUNDED,
        partial(BOUNDED, capacity=8),
        in_parts,
        lambda **fakes: everything(**fakes, needed_capacity=fakes["ids"].new_zeros(())),
    ):
        fakes = run_fake(layer, call)
        assert all(fakes[name].grad.shape == call[name].shape for name in CASE.trained)
    with pytest.raises(RuntimeError, match="local_scalar_dense"):
        run_fake(LAYER, call)


class OnlyOnTheDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        forbidden = (
            "item",
            "tolist",
            "numpy",
            "cpu",
            "nonzero",
            "tensor",
            "__bool__",
            "__int__",
            "__index__",
        )
        assert function.__name__ not in forbidden
        return function(*arguments, **options or {})


def test_nor_does_the_fp8_format_which_fake_tensors_skip(call):
    """Nor is a value copied from the host, which a CUDA graph could not replay."""
    x, ids = call["x"].detach(), call["ids"]
    with torch.no_grad(), OnlyOnTheDevice():
        rows = _fp8.unpack_fp8_rows(_fp8.pack_fp8_rows(x, torch.arange(len(x))), x.shape[1], x.dtype)
        out = with_every_setting("cpu")[0](**{name: v for name, v in call.items() if name != "dout"})
        with pytest.raises(AssertionError):
            ids.tolist()
    assert_same_bits(rows, mxfp8_values(x))
    assert out.isfinite().all()


@pytest.mark.parametrize("max_tokens", [None, 48])
def test_every_other_chunk_travels_while_the_experts_work(call, max_tokens):
    """A chunk's x and routing weights take two exchanges, as do their gradients. Its result takes one."""
    with Schedule() as schedule:
        both_passes(BOUNDED, call, max_tokens=max_tokens)
    assert schedule.beside == {"fused_moe": [4, 3, 2], "fused_moe_backward": [2, 3, 4]}
    assert schedule.under_way == 0


def test_one_whole_graph_gives_the_same_bits_for_any_number_of_tokens(call):
    (layer, needed), backend = with_every_setting("cpu"), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=backend, fullgraph=True)

    def with_any_count(**part):
        for name in ("x", "ids", "weights"):
            torch._dynamo.maybe_mark_dynamic(part[name], 0)
        return compiled(**part, chunks=2)

    for tokens in (37, 24):
        part = call | {name: call[name][:tokens] for name in ("x", "ids", "weights", "dout")}
        needed.zero_()
        actual = both_passes(with_any_count, part)
        assert needed == {37: 37, 24: 23}[tokens]  # the least whose halves, rounded up, hold the chunks
        assert_same_bits(actual, both_passes(layer, part, chunks=2))
    assert backend.frame_count == 1


def test_inference_compiles_whole_with_quantized_weights(call):
    del call["dout"]
    call |= {name: moiety.quantize(call[name].detach(), "int8") for name in ("w1", "w2")}
    with torch.no_grad():
        out = torch.compile(BOUNDED, backend="aot_eager", fullgraph=True)(**call, chunks=1)
        assert_same_bits(out, moiety.fused_moe(**call))


def test_separate_weights_get_their_own_gradients(call):
    expected, dout = both_passes(BOUNDED, call), call.pop("dout")
    matrices = [matrix.detach().requires_grad_() for matrix in call["w1"]]
    BOUNDED(**call | {"w1": matrices}).backward(dout)
    assert_same_bits(torch.stack([matrix.grad for matrix in matrices]), expected["w1"])


def test_another_librarys_weights_run_forward_only(call):
    expected, dout = both_passes(BOUNDED, call), call.pop("dout")
    out = BOUNDED(**call | {"w1": call["w1"].detach().numpy()})
    assert_same_bits(out.detach(), expected["out"])
    with raises(NotImplementedError, "has no backward pass when w1 is not a torch tensor"):
        out.backward(dout)


def test_dispatch_and_combine_compile_whole(call):
    compiled = torch.compile(in_parts, backend="aot_eager", fullgraph=True)
    assert_same_bits(both_passes(compiled, call), both_passes(moiety.fused_moe, call))


def test_inductor_takes_every_operator_that_exchanges_for_a_collective(call):
    """It keeps those in order. It would move others by their shapes, which differ between ranks."""
    from torch._inductor import config, utils

    found = []

    def stop_before_any_code(nodes):
        found.extend(str(each.node.op_overload) for each in nodes if utils.contains_collective(each))
        raise InterruptedError

    def both(x, **layer):
        return in_parts(BOUNDED(x=x, **layer, chunks=1, max_tokens=40), **layer)

    settings = config.patch(_pre_fusion_custom_pass=stop_before_any_code, force_disable_caches=True)
    with settings, raises(RuntimeError, "InterruptedError"):
        both_passes(torch.compile(both, fullgraph=True), call)
    check, exchange = "moiety.assert_agreement.default", "_c10d_functional.all_to_all_single.default"
    assert found == [check, "moiety.distributed_moe.default", check, exchange, exchange, check, exchange]


def test_without_a_bound_torch_compile_keeps_the_gradients(call):
    compiled = torch.compile(LAYER, backend="aot_eager")
    assert_same_bits(both_passes(compiled, call), both_passes(moiety.fused_moe, call))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_fp8_rows_of_any_width_keep_nan_to_itself_and_stay_finite(call, dtype):
    x = torch.randn(37, 45).to(dtype)
    x[1, 40], x[2, 3] = torch.nan, 65504
    tokens = x, call["ids"], call["weights"], CASE.experts
    arrived = moiety.distributed.dispatch(*tokens, max_tokens=37, fp8_rows=True).x
    expected = mxfp8_values(x.nan_to_num()).clamp(max=torch.finfo(dtype).max).to(dtype)
    expected[1, 32:] = torch.nan
    assert_same_bits(arrived, expected, equal_nan=True)


def test_autocast_casts_what_travels(call):
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_bits(both_passes(LAYER, call, max_tokens=48), both_passes(moiety.fused_moe, call))


def test_experts_that_are_dtensors(call):
    mesh, dout = init_device_mesh("cpu", (1,)), call.pop("dout")
    expected = both_passes(BOUNDED, call | {"dout": dout}, chunks=1)
    experts = {name: distribute_tensor(call[name], mesh, [Shard(0)]) for name in ("w1", "w2", "bias1")}
    torch.compile(BOUNDED, backend="aot_eager", fullgraph=True)(**call | experts, chunks=1).backward(dout)
    for name, values in experts.items():
        assert_same_bits(values.grad.full_tensor(), expected[name])
    with raises(ValueError, "w1 is a DTensor placed as|Shard(0)"):
        LAYER(**call | {"w1": experts["w1"].redistribute(placements=[Replicate()])})
    with raises(ValueError, "DTensor of 8 experts|all 16"):
        LAYER(**call | experts, num_experts=16)
    with raises(TypeError, "x is a DTensor|to_local"):
        LAYER(**call | {"x": distribute_tensor(call["x"], mesh, [Shard(0)])})
    here = moiety.distributed.dispatch(call["x"], call["ids"], call["weights"], CASE.experts)
    with raises(TypeError, "y is a DTensor|to_local"):
        moiety.distributed.combine(distribute_tensor(here.x.detach(), mesh, [Shard(0)]), here)


def test_a_dtensors_gradient_goes_to_its_buffer_alone(call):
    expected, dout = both_passes(BOUNDED, call), call.pop("dout")
    w1 = distribute_tensor(call["w1"], init_device_mesh("cpu", (1,)), [Shard(0)])
    buffer = torch.zeros_like(w1)
    BOUNDED(**call | {"w1": w1}, w1_grad=buffer).backward(dout)
    assert_same_bits(buffer.full_tensor(), expected["w1"])
    assert w1.grad is None


@pytest.mark.parametrize("return_loss", [False, True])
def test_under_fsdp_the_modules_result_may_be_written_to(call, return_loss):
    plain, x = moiety.nn.MoE(64, 32, 4, 2), call["x"].detach()[None]
    mesh = init_device_mesh("cpu", (1,))
    sharded = fully_shard(copy.deepcopy(plain), mesh=mesh, reshard_after_forward=True)
    for layer in (plain, sharded):
        out = layer(x, True)[0] if return_loss else layer(x)
        out += x
        out.square().sum().backward()
    assert_same_bits(sharded.w1.grad.full_tensor(), plain.w1.grad)


def test_the_module_refuses_a_ranks_share_of_its_experts():
    layer = moiety.nn.MoE(64, 32, 4, 2)
    layer.w1, layer.w2 = torch.nn.Parameter(layer.w1[2:]), torch.nn.Parameter(layer.w2[2:])
    with raises(ValueError, "w1 has 2 experts|moiety.distributed"):
        layer(torch.ones(1, 64))


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"max_tokens": 36}, ValueError, "x has 37 tokens; expected at most max_tokens, 36"),
        ({"max_tokens": 48.0}, TypeError, "max_tokens must be an int"),
        ({"capacity": 8}, ValueError, "need max_tokens"),
        ({"max_tokens": 48, "capacity": 0}, ValueError, "capacity must be positive"),
        ({"max_tokens": 48, "needed_capacity": torch.zeros(())}, TypeError, "int32 or int64"),
        ({"max_tokens": 48, "needed_capacity": torch.zeros(2).int()}, ValueError, "expected one value"),
        ({"chunks": 0}, ValueError, "chunks must be positive"),
        ({"chunks": 17}, ValueError, "expected 1 to 16"),
        ({"chunk": 2}, TypeError, "unexpected keyword argument 'chunk'"),
        ({"chunks": 2, "activation": "none"}, ValueError, "activation"),
    ],
)
def test_a_bad_setting_is_refused_and_leaves_no_exchange_behind(call, settings, error, words):
    with raises(error, words):
        both_passes(LAYER, call, **settings)
    assert torch._C._distributed_c10d._get_work_registry_size() == 0


def on_the_device(layer, call):
    """As `both_passes`, which copies to the host."""
    out = layer(**{name: values for name, values in call.items() if name != "dout"})
    return out, *torch.autograd.grad(out, [call[name] for name in CASE.trained], call["dout"])


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_on_a_gpu_neither_pass_synchronises(gpu_call, compiled):
    eager, _ = with_every_setting("cuda")
    layer = torch.compile(eager, fullgraph=True) if compiled else eager
    on_the_device(layer, gpu_call)  # NCCL connects, and kernels compile
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = on_the_device(layer, gpu_call)
        with raises(RuntimeError, "synchronizing"):
            on_the_device(LAYER, gpu_call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(found, on_the_device(eager, gpu_call))


@pytest.mark.gpu
def test_a_cuda_graph_of_both_passes_follows_new_routing_and_reports_an_overflow(gpu_call):
    needed = torch.zeros((), dtype=torch.int32, device="cuda")
    layer, ids = partial(BOUNDED, capacity=30, needed_capacity=needed, fp8_rows=True), gpu_call["ids"]
    everywhere = ids.clone()
    ids[::2] = -1
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        on_the_device(layer, gpu_call)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # NCCL has a watchdog
            found = on_the_device(layer, gpu_call)
        ids.copy_(ids.roll(1, 0))
        graph.replay()
        assert_same_bits(found, on_the_device(layer, gpu_call))
        assert needed.item() <= 30
        ids.copy_(everywhere)
        graph.replay()
        assert needed.item() == 37
        assert all(values.isnan().all() for values in found)
    graph.reset()  # before its communicator ends
