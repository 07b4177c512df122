"""autotune: what is measured, what a saved winner is applied to, and what a bad file costs.

The layer is plain BF16 SwiGLU, whose kernels other tests compile too. Its variants take only their defaults.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import oracle, process
from support.arrays import BF16, FP16, place
from support.backends import gemm_kernels
from support.calls import random_gemm, random_ids, random_layer
from support.card import half
from support.compare import assert_close, assert_exact, assert_layer_close

import moiety

gpu = pytest.mark.gpu

EXPLAINED_LAYER = """
    import torch, moiety
    shapes = (16, 256), (8, 512, 256), (8, 256, 256)
    x, w1, w2 = (torch.ones(shape, dtype=torch.bfloat16).cuda() for shape in shapes)
    ids, weights = torch.ones(16, 2, dtype=torch.int32).cuda(), torch.ones(16, 2).cuda()
    print(*(k.tactic for k in moiety.explain(moiety.fused_moe, x, w1, w2, ids, weights).kernels if k.tuned))
"""


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.delenv("MOIETY_LOG", raising=False)
    moiety.forget_tuning()
    yield
    moiety.forget_tuning()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.txt"


@pytest.fixture
def tuned_file(path):
    """A file with the layer's two winners, which this process no longer knows."""
    with moiety.autotune(path):
        run(layer())
    moiety.forget_tuning()
    return path


def layer(tokens=16, experts=8, top_k=2, dtype=BF16, device="cuda"):
    return random_layer(device, random_ids(tokens, top_k, experts), experts, 256, 256, dtype=dtype)


def run(call):
    """Checks the result, and returns the tactic of each GEMM that is tuned."""
    assert_layer_close(moiety.fused_moe(**call), oracle.fused_moe(**call))
    return [
        kernel.tactic for kernel in gemm_kernels(moiety.explain(moiety.fused_moe, **call)) if kernel.tuned
    ]


def warnings_in(capfd):
    return [line for line in capfd.readouterr().err.splitlines() if line.startswith("moiety: warning")]


def rewrite_first_entry(path, name, value):
    """With the right checksum, as another release would have written it."""
    first, entry, *rest = path.read_text().splitlines()
    fields = dict(word.split("=") for word in entry.split()[:-1]) | {name: value}
    entry = " ".join(map("=".join, fields.items()))
    checksum = 0xCBF29CE484222325
    for byte in entry.encode():
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    path.write_text("\n".join([first, f"{entry} check={checksum:016x}", *rest]))


def test_the_cpu_is_not_tuned(path):
    with moiety.autotune(path) as tuning:
        assert run(layer(device="cpu")) == []
    assert tuning.problems == []
    assert not path.exists()


@gpu
@pytest.mark.slow
def test_each_gemm_is_measured_once_a_bucket_and_its_winner_stays(path, capfd):
    assert run(layer()) == []  # so that an untuned plan is cached
    with moiety.autotune(path) as tuning:
        winners = run(layer(tokens=13))
        assert run(layer()) == winners
    problems = tuning.problems
    assert [(problem["rows"], problem["n"]) for problem in problems] == [(32, 512), (32, 256)]
    assert [problem["winner"] for problem in problems] == winners
    for problem in problems:
        times = {t["name"]: t["microseconds"] for t in problem["tactics"] if "skipped" not in t}
        assert len(times) > 1
        assert 0 < times[problem["winner"]] <= times[problem["default"]]
    assert warnings_in(capfd) == []

    assert run(layer()) == winners
    assert process.run(EXPLAINED_LAYER, MOIETY_TUNING_FILE=path).split() == winners
    moiety.forget_tuning()
    assert run(layer()) == []


@gpu
def test_a_saved_winner_serves_no_other_problem(tuned_file, capfd):
    transposed = layer()
    transposed |= {name: place(transposed[name].cpu(), BF16, "cuda", "column") for name in ("w1", "w2")}
    with moiety.autotune(tuned_file, measure=False):
        assert len(run(layer())) == 2
        for other in (layer(dtype=FP16), transposed, layer(experts=16), layer(top_k=4)):
            assert run(other) == []
    assert warnings_in(capfd) == []


@gpu
@pytest.mark.parametrize(
    ("spoil", "complaint", "still_tuned"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "cut short", 1),
        (lambda path: rewrite_first_entry(path, "tactic", "9999"), "'9999' is unknown", 1),
        (lambda path: rewrite_first_entry(path, "sources", "0" * 16), "another release", 1),
        (lambda path: path.write_text("{}"), "neither used nor changed", 0),
    ],
    ids=["truncated", "unknown-tactic", "stale", "foreign"],
)
def test_a_bad_file_costs_one_warning_and_the_default(tuned_file, capfd, spoil, complaint, still_tuned):
    spoil(tuned_file)
    with moiety.autotune(tuned_file, measure=False):
        assert len(run(layer())) == still_tuned
    [warning] = warnings_in(capfd)
    assert complaint in warning


@gpu
def test_a_named_tactic_is_not_measured(path):
    call = random_gemm("cuda")
    [default] = gemm_kernels(moiety.explain(moiety.grouped_gemm, **call))
    with moiety.autotune(path) as tuning:
        [kernel] = gemm_kernels(moiety.explain(moiety.grouped_gemm, **call, tactic=default.tactic))
    assert not kernel.tuned
    assert tuning.problems == []


@gpu
def test_every_epilogue_term_is_measured_with_operands_of_its_own(path, capfd):
    call = random_gemm("cuda", n=136, k=72, dtype=torch.float32)  # one family, so few kernels
    terms = {"bias": (4, 136), "alpha": (4,), "row_scale": (512,)}
    call |= {name: torch.randn(shape).cuda() for name, shape in terms.items()}
    with moiety.autotune(path) as tuning:
        assert_close(moiety.grouped_gemm(**call), oracle.grouped_gemm(**call))
    assert len(tuning.problems) == 1
    assert warnings_in(capfd) == []


@gpu
@pytest.mark.parametrize("out_dtype", [None, torch.float32])
def test_a_wgrad_is_priced_and_measured_and_its_winner_is_saved(path, capfd, out_dtype):
    dy, x = (torch.randint(-2, 3, (4096, 256)).to("cuda", half("cuda")) for _ in range(2))
    call = {"dy": dy, "x": x, "offsets": torch.tensor([1000, 4096]).int().cuda(), "out_dtype": out_dtype}
    untuned = moiety.grouped_wgrad(**call)  # sums of small integers are exact in any order
    with moiety.autotune(path) as tuning:
        assert_exact(moiety.grouped_wgrad(**call), untuned)
    [problem] = tuning.problems
    assert problem["operation"] == "wgrad"

    moiety.forget_tuning()
    with moiety.autotune(path, measure=False):
        [kernel] = gemm_kernels(moiety.explain(moiety.grouped_wgrad, **call))
    assert kernel.tuned and kernel.tactic == problem["winner"]
    assert all(tactic.estimated_us > 0 for tactic in kernel.tactics if not tactic.refused)
    assert warnings_in(capfd) == []


@gpu
def test_another_thread_measures_in_the_scope(path):
    call = layer()
    with moiety.autotune(path), ThreadPoolExecutor() as pool:
        assert len(pool.submit(run, call).result()) == 2


@gpu
def test_measuring_leaves_a_capture_intact(path, capfd):
    calls = [layer(), layer(experts=64)]  # the second needs more memory, so the first's is freed
    graph = torch.cuda.CUDAGraph()
    with moiety.autotune(path) as tuning, torch.cuda.graph(graph):
        outputs = [moiety.fused_moe(**call) for call in calls]
    graph.replay()
    for output, call in zip(outputs, calls, strict=True):
        assert_layer_close(output, oracle.fused_moe(**call))
    assert len(tuning.problems) == 4
    assert warnings_in(capfd) == []


@gpu
def test_too_little_memory_costs_a_warning_and_the_default(path, capfd):
    """The experts share one matrix, but the tuner's own would take 512 GiB."""
    x, w = (torch.ones(shape, dtype=BF16, device="cuda") for shape in [(2, 8192), (8192, 8192)])
    offsets = torch.full((4096,), 2, dtype=torch.int32, device="cuda")
    with moiety.autotune(path):
        assert moiety.grouped_gemm(x, [w] * 4096, offsets).unique().tolist() == [8192]
    [warning] = warnings_in(capfd)
    assert "out of memory" in warning
