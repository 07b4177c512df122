"""One conformance suite for every back end. `-m gpu` selects the GPU instances; `-n` spreads them over cores.

A GPU run is mostly compilation: each combination of tactic, dtypes, activation, gate layout, weight order,
gather, store mode and epilogue terms is a kernel, while shapes, routing and activation parameters are free
(but mma has a second kernel for rows that are no multiple of 16 bytes).
So the set is chosen in two parts:
- `every_tactic` tests use only the five variants of test_gemm_tiles.py, a plain SwiGLU GEMM, and the two
  layers of support/calls.py: about 14 kernels a tactic, which between them reach every load and store path.
- `every_family` tests try each remaining option alone, on one tactic of each GPU family.

With MOIETY_EMULATE=T4, A100 or L40S, `-m "gpu and per_card"` runs the part whose code differs between cards.
"""

import gc
import os

import pytest
import torch

# Every five seconds, a thread of JAX's CUDA back end spoils any graph that its process is capturing.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # or JAX takes most of the card
pytest.register_assert_rewrite("support")

WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, default=600, help="of test_properties.py in all, on each device")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "per_card: worth running again as each emulated card")
    config.addinivalue_line("markers", "sanitizer: the small pass for compute-sanitizer")
    config.addinivalue_line("markers", "slow: takes seconds, so it starts early")
    torch.set_num_threads(max(1, torch.get_num_threads() // WORKERS))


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


@pytest.fixture(autouse=True)
def seeded():
    """Data is drawn on the CPU, so every back end sees the same values."""
    torch.default_generator.manual_seed(0)


@pytest.fixture
def collects_graphs():
    """Graphed callables lie in cycles. Freed during a later test's capture, they would spoil it."""
    yield
    gc.collect()
