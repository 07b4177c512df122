"""One conformance suite for every back end. `-m gpu` selects the GPU instances; `-n` spreads them over cores.

A GPU run is mostly compilation: each combination of tactic, dtypes, activation, gate layout, weight order,
gather, store mode and epilogue terms is a kernel, while shapes, routing and activation parameters are free
(but mma has a second kernel for rows that are no multiple of 16 bytes).
So the set is chosen in two parts:
- `every_tactic` tests use only the five variants of test_gemm_tiles.py, a plain SwiGLU GEMM, and the two
  layers of support/calls.py: about 14 kernels a tactic, which between them reach every load and store path.
- `every_family` tests try each remaining option alone, on one tactic of each GPU family.

With MOIETY_EMULATE=T4, A100 or L40S, `-m "gpu and per_card"` runs the part whose code differs between cards.
With `--simulate H100` the GPU instances run with no GPU, on the simulator of tests/simulator.
On Blackwell, real or simulated, the unproven families are enabled unless MOIETY_FAMILIES says otherwise.
"""

import gc
import os
import zlib
from pathlib import Path

import pytest
import torch

# Every five seconds, a thread of JAX's CUDA back end spoils any graph that its process is capturing.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the card
pytest.register_assert_rewrite("support")

WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=600, help="of test_properties.py in all, on each device")
    parser.addoption(
        "--simulate", metavar="CARD", help="run the GPU's tests on a simulated card, such as H100"
    )
    parser.addoption("--record", type=Path, metavar="FOLDER", help="for the results of test_recorded.py")
    parser.addoption("--sms", type=int, default=8, help="of the simulated card")
    parser.addoption("--timing", type=int, help="of the simulated card; by default each test has its own")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "per_card: worth running again as each emulated card")
    config.addinivalue_line("markers", "sanitizer: the small pass for compute-sanitizer")
    config.addinivalue_line("markers", "simulator: tests the simulator, and is skipped without --simulate")
    config.addinivalue_line("markers", "slow: takes seconds, so it starts early")
    torch.set_num_threads(max(1, torch.get_num_threads() // WORKERS))
    if card := config.getoption("simulate"):
        from support import simulated_torch, simulator

        simulator.compile_to_ptx()
        simulated_torch.install(simulator.start(card, config.getoption("sms")))
    if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (10, 0):
        os.environ.setdefault("MOIETY_FAMILIES", "all")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Each worker starts on one long run of tests, and takes from the others' ends when it has finished."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Keep each tactic's tests together, so that workers seldom compile the same kernel at the same time."""

    def backend_of(item):
        return str(item.callspec.params.get("backend", "")) if hasattr(item, "callspec") else ""

    slow = [item for item in items if item.get_closest_marker("slow")]
    items[:] = sorted((item for item in items if item not in slow), key=backend_of)
    run_length = (len(items) + len(slow)) // WORKERS + 1
    for index, item in enumerate(slow):
        items.insert(index % WORKERS * run_length, item)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("simulator") and not item.config.getoption("simulate"):
        pytest.skip("needs --simulate")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A simulated kernel runs only when its results are needed, so it may fault after a test's last line."""
    if not item.config.getoption("simulate"):
        return (yield)
    from support import forms, process, simulator

    card = item.config.getoption("simulate"), item.config.getoption("sms")
    process.simulated_card = card if item.get_closest_marker("gpu") else None
    timing = item.config.getoption("timing")
    timing = zlib.crc32(item.name.encode()) % 1024 if timing is None else timing
    item.add_report_section("call", "simulator", f"--timing {timing}")
    simulator.set_timing(timing)
    try:
        return (yield)
    finally:
        simulator.synchronize()
        unwitnessed = forms.lacking(forms.take(), forms.table())
        if unwitnessed and not item.get_closest_marker("simulator"):
            pytest.fail(f"docs/simulator.md has no witness for {unwitnessed}")


@pytest.fixture(autouse=True)
def seeded():
    """Data is drawn on the CPU, so every back end sees the same values."""
    torch.default_generator.manual_seed(0)


@pytest.fixture
def collects_graphs():
    """Graphed callables lie in cycles. Freed during a later test's capture, they would spoil it."""
    yield
    gc.collect()
