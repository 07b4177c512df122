"""Running out of memory, and giving back all that a call takes."""

import json
import os
import platform

import pytest
import torch
from support import oracle, process
from support.arrays import FP16
from support.backends import every_device
from support.calls import integer_layer
from support.compare import assert_exact

import moiety


def broadcast(device, *shape, dtype=FP16):
    """Rows that all share their memory."""
    return torch.ones(shape[-1], dtype=dtype, device=device).expand(shape)


# Each needs 2^48 bytes, which is more than a process has addresses for.
def too_large_a_result(device):
    offsets = torch.tensor([1], device=device)
    moiety.grouped_gemm(broadcast(device, 2**24, 8), broadcast(device, 1, 2**23, 8), offsets)


def too_large_a_workspace(device):
    w1, w2 = broadcast(device, 1, 2**22, 8), broadcast(device, 1, 8, 2**21)
    routing = (broadcast(device, 2**20, 64, dtype=dtype) for dtype in (torch.int32, torch.float32))
    moiety.fused_moe(broadcast(device, 2**20, 8), w1, w2, *routing)


def too_large_quantized_weights(device):
    moiety.quantize(broadcast(device, 4096, 2**18, 2**18), "int8")


@pytest.mark.parametrize("call", [too_large_a_result, too_large_a_workspace, too_large_quantized_weights])
@every_device
def test_running_out_of_memory_is_an_error_and_the_next_call_works(backend, call):
    """Quantized weights own their memory. The rest is torch's, and so is the error."""
    of_torch = torch.OutOfMemoryError if backend.device == "cuda" else RuntimeError
    with pytest.raises(MemoryError if call is too_large_quantized_weights else of_torch, match="memory"):
        call(backend.device)
    layer = integer_layer(backend.device)
    assert_exact(backend.fused_moe(**layer), oracle.fused_moe(**layer))
    assert_exact(
        moiety.quantize(127 * layer["w1"], "int8").dequantize().flatten(1), 127 * layer["w1"].flatten(1)
    )


# A round has more token counts than an operation keeps plans, so plans are made and dropped all the time.
MANY_CALLS = """
    import ctypes, gc, json, os, sys
    import torch, moiety

    class Heap(ctypes.Structure):
        names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
        _fields_ = [(name, ctypes.c_size_t) for name in names.split()]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    device = os.environ["DEVICE"]
    x, w1, w2 = (torch.ones(shape).to(device, torch.float16) for shape in [(1100, 8), (2, 16, 8), (2, 8, 8)])
    ids, weights = torch.ones(1100, 1, dtype=torch.int32).to(device), torch.ones(1100, 1).to(device)
    layer, offsets = moiety.MoE(w1, w2, 1, router_weight=x[:2]), torch.tensor([0, 1]).to(device)

    def round_of_calls():
        counts = [tokens for many in range(1, 1101) for tokens in (many, many % 7 + 1, many % 23 + 1)]
        for tokens in counts:
            rows = x[:tokens]
            moiety.fused_moe(rows, w1, w2, ids[:tokens], weights[:tokens])
            moiety.grouped_gemm(rows, list(w1), offsets)
            layer(rows)
        return 3 * len(counts)

    def in_use():
        gc.collect()
        on_gpu = {}
        if device == "cuda":
            torch.cuda.synchronize()
            on_gpu = {
                "allocated": torch.cuda.memory_allocated(),
                "reserved": torch.cuda.memory_reserved(),
                "whole card": -torch.cuda.mem_get_info()[0],
            }
        heap = mallinfo()
        return {"heap": heap.uordblks + heap.hblkhd, "objects": sys.getallocatedblocks()} | on_gpu

    for _ in range(2):
        round_of_calls()
        before = in_use()
    calls = 0
    while calls < 100_000:
        calls += round_of_calls()
    print(json.dumps({name: value - before[name] for name, value in in_use().items()}))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs mallinfo2")
@every_device
def test_100_000_calls_with_changing_token_counts_leak_nothing(backend):
    """The least block of the heap is 32 bytes, so one lost in every ten calls would pass the bound."""
    growth = json.loads(process.run(MANY_CALLS, DEVICE=backend.device, OMP_NUM_THREADS=1))
    assert growth["heap"] < 2**18
    assert growth["objects"] < 1000
    if backend.device == "cuda":
        assert growth["allocated"] == growth["reserved"] == 0
        assert growth["whole card"] <= 0 or "PYTEST_XDIST_WORKER" in os.environ  # other workers use it too
