"""Graphs, streams, threads and devices."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from support import oracle, process
from support.arrays import offsets_of
from support.backends import every_device, every_gpu_tactic, keep_busy, through_parts
from support.calls import (
    integer_gemm,
    integer_layer,
    random_gemm,
    random_ids,
    random_layer,
    separated,
    unit_layer,
)
from support.compare import assert_exact, assert_rows_are
from support.formats import same_bits

import moiety


def capture(work):
    """Capture fails if `work` synchronises with the host."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


@pytest.mark.per_card
@every_gpu_tactic
def test_a_captured_gemm_follows_new_offsets(backend):
    call = integer_gemm("cuda", [1500, 1500, 1500, 1500], n=1032, tail=0)
    backend.explain(moiety.grouped_gemm, call)
    graph, out = capture(lambda: moiety.grouped_gemm(**call, tactic=backend.tactic))
    for counts in ([1500, 1500, 1500, 1500], [0, 5999, 0, 1], [7, 0, 300, 40], [3000, 1, 2, 2997]):
        call["offsets"].copy_(offsets_of(counts, "cuda"))
        graph.replay()
        assert_exact(out, oracle.grouped_gemm(**call), call["offsets"])


@pytest.mark.per_card
@every_gpu_tactic
def test_captured_layers_in_a_row_follow_new_routing(backend):
    """Back to back in one workspace, so a kernel that starts early would see the other layer's data."""
    calls = [integer_layer("cuda", random_ids(tokens, 3, 6)) for tokens in (900, 5, 200)]
    size = max(backend.explain(moiety.fused_moe, call).workspace_bytes for call in calls)
    shared = {"workspace": torch.empty(size, dtype=torch.uint8, device="cuda"), "tactic": backend.tactic}
    graph, outs = capture(lambda: [moiety.fused_moe(**call, **shared) for call in calls])
    for _ in range(3):
        for call in calls:
            call["ids"].copy_(random_ids(*call["ids"].shape, 7))
        graph.replay()
        for call, out in zip(calls, outs, strict=True):
            assert_exact(out, oracle.fused_moe(**call))


@pytest.mark.gpu
def test_the_parts_and_chunks_can_be_captured():
    call = integer_layer("cuda", random_ids(300, 4, 6))
    cap = moiety.explain(moiety.fused_moe, **call).workspace_bytes // 3
    graph, outs = capture(lambda: [through_parts(call), moiety.fused_moe(**call, max_workspace_bytes=cap)])
    call["ids"].copy_(random_ids(300, 4, 7))
    graph.replay()
    for out in outs:
        assert_exact(out, oracle.fused_moe(**call))


@pytest.mark.gpu
def test_a_graph_keeps_its_lists_of_weights_and_its_host_alphas():
    layer, gemm = integer_layer("cuda"), integer_gemm("cuda") | {"alpha": torch.tensor([2, 4, -1, 0.5])}
    layer |= {name: separated(layer[name]) for name in ("w1", "w2")}
    gemm["w"] = separated(gemm["w"])
    expected = oracle.fused_moe(**layer), oracle.grouped_gemm(**gemm)
    graph, outs = capture(lambda: (moiety.fused_moe(**layer), moiety.grouped_gemm(**gemm)))

    gemm["alpha"].zero_()
    moiety.fused_moe(**layer | {name: layer[name][::-1] for name in ("w1", "w2")})
    moiety.grouped_gemm(**gemm | {"w": gemm["w"][::-1]})
    graph.replay()
    for out, right in zip(outs, expected, strict=True):
        assert_exact(out, right)


@pytest.mark.gpu
def test_a_graph_keeps_its_workspace_through_larger_eager_calls():
    call = unit_layer("cuda", torch.zeros(4, 2, dtype=torch.int32))
    for _ in range(2):
        graph, out = capture(lambda: moiety.fused_moe(**call))
        moiety.fused_moe(**unit_layer("cuda", random_ids(4096, 2, 4)))
        canaries = [
            torch.full((2**power,), 7, dtype=torch.uint8, device="cuda") for power in [*range(9, 24)] * 4
        ]
        call["ids"].copy_(random_ids(4, 2, 4))
        graph.replay()
        assert_exact(out, moiety.fused_moe(**call))
        assert_rows_are(out, ((call["ids"] + 1).sum(1) * 0.36553).tolist())
        assert torch.cat(canaries).eq(7).all()
        del graph, out, canaries
        torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "run", [lambda call: moiety.fused_moe(**call), through_parts], ids=["layer", "parts"]
)
def test_work_is_queued_on_the_current_stream(run):
    call = integer_layer("cuda")
    run(call)  # compiling would give the stream time to drain
    later = {name: call[name].flip(0) for name in ("x", "ids")}
    expected = oracle.fused_moe(**call | later)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        for name, values in later.items():
            call[name].copy_(values)
        assert_exact(run(call), expected)


@every_device
def test_threads_and_streams_do_not_disturb_each_other(backend):
    """The first two threads share a shape, and so a plan."""
    calls = [integer_layer(backend.device, random_ids(tokens, 3, 6)) for tokens in (90, 90, 1, 700)]
    expected = [oracle.fused_moe(**call).cpu() for call in calls]
    together = threading.Barrier(len(calls))

    def repeat(call):
        together.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if backend.device == "cuda" else nullcontext():
            return torch.cat([moiety.fused_moe(**call) for _ in range(20)]).cpu()

    with ThreadPoolExecutor(len(calls)) as pool:
        for outs, right in zip(pool.map(repeat, calls), expected, strict=True):
            assert_exact(outs, right.repeat(20, 1))


def both_passes(call):
    out, z = moiety.fused_moe(**call, return_preactivation=True)
    return [out, *moiety.fused_moe_backward(out, **call, preactivation=z)[:4]]


@every_device
def test_eight_threads_on_eight_streams_get_the_bits_of_serial_calls(backend):
    """Each thread takes all eight jobs, from its own on, so the same job and different ones both meet."""
    small, medium, large = (random_layer(backend.device, random_ids(tokens, 3, 6)) for tokens in (1, 90, 700))
    int4 = medium | {name: moiety.quantize(medium[name], "int4") for name in ("w1", "w2")}
    gemm = random_gemm(backend.device, n=136, k=72)
    jobs = [
        lambda: [moiety.fused_moe(**small)],
        lambda: [moiety.fused_moe(**large)],
        lambda: [moiety.fused_moe(**large, max_workspace_bytes=200_000)],
        lambda: [moiety.fused_moe(**int4)],
        lambda: [through_parts(medium | {"bias1": None, "bias2": None})],
        lambda: [moiety.grouped_gemm(**gemm | {"w": list(gemm["w"])})],
        lambda: [moiety.grouped_wgrad(gemm["x"], gemm["x"], gemm["offsets"])],
        lambda: both_passes(medium),
    ]
    serial = [[result.cpu() for result in job()] for job in jobs]
    together = threading.Barrier(len(jobs))

    def take_turns(first):
        turns = [(first + turn) % len(jobs) for turn in range(3 * len(jobs))]
        together.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if backend.device == "cuda" else nullcontext():
            queued = [(turn, jobs[turn]()) for turn in turns]
            return [turn for turn, results in queued if not all(map(same_bits, results, serial[turn]))]

    with ThreadPoolExecutor(len(jobs)) as pool:
        assert list(pool.map(take_turns, range(len(jobs)))) == [[]] * len(jobs)


def test_a_forked_child_computes_whoever_started_the_parents_threads():
    program = """
        import os, signal, torch, moiety
        x, w, offsets = torch.ones(512, 512), torch.ones(1, 512, 512), torch.tensor([512])

        def is_right():
            return (moiety.grouped_gemm(x, w, offsets).numpy() == 512).all()

        for start_threads in (x.exp, is_right):
            start_threads()
            if os.fork() == 0:
                signal.alarm(60)  # a child that hangs must not outlive the test
                os._exit(0 if is_right() else 1)
            print(os.wait()[1], is_right())
    """
    assert process.run(program, OMP_NUM_THREADS=2).split() == ["0", "True"] * 2


@pytest.mark.gpu
def test_a_thread_that_never_touched_cuda_may_call():
    call = integer_layer("cuda")
    size = moiety.explain(moiety.fused_moe, **call).workspace_bytes
    owned = {
        "out": call["x"].new_empty(call["x"].shape),
        "workspace": call["x"].new_empty(size, dtype=torch.uint8),
    }
    with ThreadPoolExecutor(1) as pool:
        pool.submit(moiety.fused_moe, **call, **owned).result()
    assert_exact(owned["out"], oracle.fused_moe(**call))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used_and_the_current_one_is_kept():
    calls = [unit_layer(device, torch.tensor([[0, 0], [3, -1]])) for device in ("cuda:0", "cuda:1")]
    with torch.cuda.device(0):
        for call in calls:
            out = moiety.fused_moe(**call)
            assert (out.device, torch.cuda.current_device()) == (call["x"].device, 0)
            assert_rows_are(out, [0.7311, 1.4621])
    with pytest.raises(ValueError, match=r"w2.*cuda:1"):
        moiety.fused_moe(**calls[0] | {"w2": calls[1]["w2"]})
