"""Python's signal handlers run during a long call on the CPU, and one that raises ends it."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest

import moiety

WIDTH = 4096


def ones(*shape):
    """With no memory to speak of."""
    return np.broadcast_to(np.ones(shape[-1], np.float32), shape)


@contextmanager
def on_next_signal(handler):
    """The signal comes once the process has computed for a moment, and so during the call."""
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


# Each takes a core many minutes, and writes its last element last.
def gemm():
    rows, depth = 2**17, 2**18
    out = np.zeros((rows, 1024), np.float32)
    return out, lambda: moiety.grouped_gemm(
        ones(rows, depth), ones(1, 1024, depth), np.array([rows]), out=out
    )


def wgrad():
    rows = 2**24
    out = np.zeros((1, WIDTH, WIDTH), np.float32)
    return out, lambda: moiety.grouped_wgrad(ones(rows, WIDTH), ones(rows, WIDTH), np.array([rows]), out=out)


def layer_in_chunks():
    tokens = 2**17
    out = np.zeros((tokens, 1024), np.float32)
    experts = ones(1, 8 * WIDTH, 1024), ones(1, 1024, 4 * WIDTH)
    routing = np.zeros((tokens, 4), np.int32), ones(tokens, 4)
    return out, lambda: moiety.fused_moe(
        ones(tokens, 1024), *experts, *routing, out=out, max_workspace_bytes=2**23
    )


def small_gemm():
    return moiety.grouped_gemm(ones(300, 512), ones(1, 64, 512), np.array([300]))


@pytest.mark.parametrize("make", [gemm, wgrad, layer_in_chunks])
def test_ctrl_c_ends_a_long_call_and_the_next_one_works(make):
    out, call = make()
    with pytest.raises(KeyboardInterrupt), on_next_signal(signal.default_int_handler):
        call()
    assert out.flat[-1] == 0
    assert (small_gemm() == 512).all()


def test_a_handler_that_returns_may_itself_call_moiety_and_leaves_the_result_right():
    rows, during = 4096, []
    x = np.broadcast_to(np.arange(rows, dtype=np.float32)[:, None] % 7 + 1, (rows, WIDTH)).copy()
    out = np.zeros((rows, 1024), np.float32)

    def handler(*_):
        during.append(out[-1, -1] == 0 and (small_gemm() == 512).all())

    # More columns, until the call is long enough on this machine.
    while not any(during):
        out = np.zeros((rows, 2 * out.shape[1]), np.float32)
        assert out.nbytes <= 2**32
        with on_next_signal(handler):
            moiety.grouped_gemm(x, ones(1, out.shape[1], WIDTH), np.array([rows]), out=out)
        assert (out == x[:, :1] * WIDTH).all()
