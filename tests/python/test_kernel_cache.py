"""Compilation and the kernel cache, each case in fresh processes with a folder of its own."""

import pytest
from support import process

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# With an empty group. It says when it is ready, and waits for a line or the end of its input.
GEMM = """
    import sys, torch, moiety
    x, w = (torch.ones(shape, dtype=torch.bfloat16).cuda() for shape in [(48, 64), (4, 128, 64)])
    offsets = torch.tensor([16, 16, 48, 48]).cuda()
    print("ready", file=sys.stderr, flush=True)
    sys.stdin.readline()
    print(moiety.grouped_gemm(x, w, offsets).cpu().unique().tolist())
"""

# The process's very first call is captured. Its weights are lists, so the graph also uploads their table.
CAPTURED_LAYER = """
    import torch, moiety
    shapes = (50, 64), (4, 16, 64), (4, 64, 8)
    x, w1, w2 = (torch.ones(shape, dtype=torch.bfloat16).cuda() for shape in shapes)
    ids, weights = torch.ones(50, 2, dtype=torch.int32).cuda(), torch.ones(50, 2).cuda()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = moiety.fused_moe(x, list(w1), list(w2), ids, weights, activation="reglu")
    graph.replay()
    print(out.cpu().unique().tolist())
"""


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def identity(path):
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def test_eight_processes_fill_one_empty_folder_at_the_same_instant(tmp_path):
    workers = [process.start(GEMM, MOIETY_CACHE_DIR=tmp_path) for _ in range(8)]
    for worker in workers:
        assert "ready\n" in worker.stderr
    for worker in workers:
        print(file=worker.stdin, flush=True)
    assert [process.finish(worker) for worker in workers] == ["[64.0]"] * 8
    assert 1 <= len(entries(tmp_path)) <= 2  # the GEMM and perhaps an upload: no temporary file is left


def test_a_first_call_compiles_during_capture_and_damaged_entries_are_replaced(tmp_path):
    expected = str([2.0 * 8 * 64 * 64])
    assert process.run(CAPTURED_LAYER, MOIETY_CACHE_DIR=tmp_path) == expected
    whole = {path: path.read_bytes() for path in entries(tmp_path)}
    empty, truncated, altered, *intact = sorted(whole, key=lambda path: len(whole[path]))
    middle = len(whole[altered]) // 2
    damaged = {
        empty: b"",
        truncated: whole[truncated][:-100],
        altered: whole[altered][:middle] + bytes([whole[altered][middle] ^ 1]) + whole[altered][middle + 1 :],
    }
    for path, content in damaged.items():
        path.write_bytes(content)
    before = [identity(path) for path in intact]

    assert process.run(CAPTURED_LAYER, MOIETY_CACHE_DIR=tmp_path) == expected
    assert entries(tmp_path) == list(whole)
    for path, content in damaged.items():
        assert path.read_bytes() != content
        assert path.stat().st_size == len(whole[path])
    assert intact
    assert [identity(path) for path in intact] == before, "an intact entry was compiled again"


def test_a_folder_that_cannot_be_made_costs_only_compilation(tmp_path):
    """Not even root can make a folder inside a file."""
    (tmp_path / "file").touch()
    assert process.run(GEMM, MOIETY_CACHE_DIR=tmp_path / "file/cache") == "[64.0]"


def expect_one_warning_and_only_the_last_kernel_stored(program, folder):
    lines = process.run(program, MOIETY_CACHE_DIR=folder, MOIETY_LOG="warning").splitlines()
    [warning] = (line for line in lines if line.startswith("moiety: warning"))
    assert str(folder) in warning
    assert "MOIETY_CACHE_DIR" in warning
    results = [line.split()[1:] for line in lines if line.startswith("result")]
    assert results == [["8.0", "0"], ["8.0", "0"], ["64.0", "1"]]


def test_a_read_only_folder_costs_one_warning_and_is_used_again_once_it_is_writable(tmp_path):
    """The process first gives up its capabilities, with which root may write anywhere."""
    program = """
        import ctypes, os
        version_3, this_thread, no_capabilities = 0x20080522, 0, bytes(24)
        assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(version_3, this_thread), no_capabilities) == 0
        import torch, moiety
        os.dup2(1, 2)
        x, w, offsets = torch.ones(2, 8).cuda(), torch.ones(1, 8, 8).cuda(), torch.tensor([2]).cuda()
        for activation, mode in [("identity", 0o555), ("relu", 0o555), ("relu2", 0o755)]:
            os.chmod(os.environ["MOIETY_CACHE_DIR"], mode)
            out = moiety.grouped_gemm(x, w, offsets, activation=activation).cpu()
            print("result", out.unique().item(), len(os.listdir(os.environ["MOIETY_CACHE_DIR"])))
    """
    expect_one_warning_and_only_the_last_kernel_stored(program, tmp_path)


def test_a_full_folder_costs_one_warning_and_is_used_again_once_it_has_room(tmp_path):
    """Under a limit on the size of files, a write fails part of the way, as it does on a full disk."""
    program = """
        import os, resource, torch, moiety
        os.dup2(1, 2)
        x, w, offsets = torch.ones(2, 8).cuda(), torch.ones(1, 8, 8).cuda(), torch.tensor([2]).cuda()
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        for activation, most_bytes in [("identity", 1024), ("relu", 1024), ("relu2", usual[0])]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, usual[1]))
            out = moiety.grouped_gemm(x, w, offsets, activation=activation).cpu()
            print("result", out.unique().item(), len(os.listdir(os.environ["MOIETY_CACHE_DIR"])))
    """
    expect_one_warning_and_only_the_last_kernel_stored(program, tmp_path)


def test_a_missing_nvrtc_says_what_to_install_and_leaves_the_process_usable(tmp_path):
    program = """
        import torch, moiety
        call = torch.ones(2, 8), torch.ones(1, 8, 8), torch.tensor([2])
        try:
            moiety.grouped_gemm(*(array.cuda() for array in call))
        except RuntimeError as error:
            print(error)
        assert moiety.grouped_gemm(*call).cuda().sum() == 128
    """
    missing = tmp_path / "libnvrtc.so"
    message = process.run(program, MOIETY_CACHE_DIR=tmp_path, MOIETY_NVRTC=missing)
    assert str(missing) in message
    assert "install" in message.lower()
    assert "nvidia-cuda-nvrtc" in message
