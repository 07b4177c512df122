"""The `moiety` command."""

import json
import os
import sys

import pytest
import torch
from support import process
from support.backends import TACTICS
from support.card import CARD, profile_in
from support.formats import FORMATS

import moiety
from moiety._cli import cases, main
from moiety._cli.model import read_model
from moiety._cli.options import any_device
from moiety.measure import Roofline, Work

SMALL = ["--experts", 8, "--top-k", 2, "--hidden", 256, "--intermediate", 128]
MIXTRAL = ["--experts", 8, "--top-k", 2, "--hidden", 4096, "--intermediate", 14336]


@pytest.fixture
def command(capsys):
    """Runs it in this process, and returns what it printed: parsed, if that is JSON."""

    def run(*arguments, status=0):
        returned = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert returned == status, printed
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run


def in_a_process(*arguments, **environment):
    program = f"""
        import runpy, sys
        sys.argv[1:] = {[*map(str, arguments), "--json"]!r}
        runpy.run_module("moiety", run_name="__main__")
    """
    return json.loads(process.run(program, **environment))


def test_importing_moiety_imports_nothing_of_the_command():
    program = "import sys, moiety; print({'typer', 'rich', 'numpy', 'matplotlib'} & set(sys.modules))"
    assert process.run(program) == "set()"


def test_help_lists_the_subcommands(command):
    assert all(name in command() for name in ("doctor", "tactics", "tune", "warm", "selftest", "bench"))


def test_the_usual_flags(command):
    assert command("--version") == f"moiety {moiety.__version__}\n"
    assert "--top-k" in command("tactics", "-h")


def test_cuda_names_the_first_gpu():
    assert any_device("cuda") == "cuda:0"


def test_doctor_shows_every_place_it_looked(command):
    facts, text = command("doctor", "--json"), command("doctor")
    assert facts["version"] == moiety.__version__
    assert len(facts["gpus"]) >= torch.cuda.device_count()
    assert all(place["path"] in text for place in facts["nvrtc"]["looked"])


def test_doctor_says_what_to_install(tmp_path):
    facts = in_a_process("doctor", MOIETY_NVRTC=tmp_path / "libnvrtc.so")
    assert [place["path"] for place in facts["nvrtc"]["looked"]] == [str(tmp_path / "libnvrtc.so")]
    assert any("pip install -U nvidia-cuda-nvrtc" in line for line in facts["advice"])


@pytest.mark.parametrize(
    ("device", "dtype", "family", "shared_limit"),
    [
        ("V100", "float16", "simt", 98_304),
        ("T4", "bfloat16", "simt", 65_536),
        ("T4", "float16", "mma", 65_536),
        ("a100", "bfloat16", "mma", 166_912),
        ("L40S", "bfloat16", "mma", 101_376),
        ("H100", "bfloat16", "wgmma", 232_448),
        ("RTX 5090", "bfloat16", "mma", 101_376),
    ],
)
def test_tactics_for_a_card_that_is_not_here(command, device, dtype, family, shared_limit):
    listed = command("tactics", "--device", device, *MIXTRAL, "--dtype", dtype, "--tokens", 1024, "--json")
    chosen = [(tactic["gemm"], tactic["family"], tactic["refused"]) for tactic in listed if tactic["chosen"]]
    assert chosen == [("up", family, None), ("down", family, None)]
    for tactic in (tactic for tactic in listed if tactic["refused"] is None):
        assert tactic["name"].startswith(tactic["family"])
        assert tactic["shared_bytes"] <= shared_limit
        assert tactic["blocks_per_sm"] > 0 and tactic["estimated_us"] > 0


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("device", "family"), [("V100", "simt"), ("T4", "mma"), ("L40S", "mma"), ("H100", "wgmma")]
)
def test_tactics_for_quantized_weights(command, format, device, family):
    options = ["--format", format, "--dtype", "float16", "--tokens", 1024, "--json"]
    listed = command("tactics", "--device", device, *MIXTRAL, *options)
    assert [tactic["family"] for tactic in listed if tactic["chosen"]] == [family, family]


def test_the_settings_of_a_format_reach_the_planner(command):
    def refusals(*options):
        listed = command("tactics", "--device", "H100", *MIXTRAL, "--tokens", 1024, *options, "--json")
        return " ".join(tactic["refused"] or "" for tactic in listed)

    assert "fast accumulation" in refusals("--format", "fp8_channel")
    assert "fast accumulation" not in refusals("--format", "fp8_channel", "--fast-accumulation")
    assert "runs of 16 columns" in refusals("--format", "int4", "--group-size", 24)
    assert "runs of 16 columns" not in refusals("--format", "int4", "--group-size", 32, "--zero-points")


@pytest.mark.parametrize(("device", "family"), [("B200", "tcgen05"), ("RTX5090", "scaled_mma")])
def test_a_cards_name_alone_lists_its_tactics(command, device, family):
    listed = command("tactics", "--device", device, "--json")
    assert {tactic["family"] for tactic in listed if not tactic["refused"]} == {family, "mma", "simt"}
    assert {tactic["family"] for tactic in listed if tactic["chosen"]} == {"mma"}


def test_the_table_of_tactics_gives_each_reason(command):
    arguments = ["tactics", "--device", "L40S", *MIXTRAL, "--tokens", 16]
    lines = command(*arguments).splitlines()
    for tactic in command(*arguments, "--json"):
        words = (tactic["gemm"], tactic["name"], tactic["refused"] or "")
        assert any(all(word in line for word in words) for line in lines)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["tactic"], 2, "tactic"),
        (["tactics", *SMALL, "--tokens", "many"], 2, "integer"),
        (["tactics", *SMALL, "--tokens", 2**70], 1, "tokens"),
        (["tactics", *SMALL, "--tokens", 1, "--experts", 0], 2, "--experts"),
        (["tactics", *SMALL, "--tokens", 1, "--experts", 5000], 1, "5000"),
        (["tactics", *SMALL, "--tokens", 1, "--top-k", 9], 1, "--top-k must be at most --experts"),
        (["tactics", *SMALL[:-2], "--tokens", 1], 1, "--intermediate is missing"),
        (["tactics", *SMALL, "--tokens", 1, "--device", "Voodoo"], 1, "L40S"),
        (["tactics", *SMALL, "--tokens", 1, "--dtype", "fp8"], 1, "bfloat16"),
        (["tactics", *SMALL, "--tokens", 1, "--format", "int3"], 1, "nvfp4"),
        (["tactics", *SMALL, "--tokens", 1, "--format", "mxfp4", "--group-size", 64], 1, "blocks of its own"),
        (["tactics", *SMALL, "--tokens", 1, "--format", "int4", "--column-major"], 1, "does not apply"),
        (["tactics", *SMALL, "--tokens", 1, "--format", "int4", "--group-size", 0], 1, "--group-size must"),
        (["tactics", *SMALL, "--tokens", 1, "--zero-points"], 1, "expected the format int8 or int4"),
        (["tactics", *SMALL, "--tokens", 1, "--activation", "mish"], 1, "swiglu"),
        (["tactics", "--tokens", 1, "--config", "absent.json"], 1, "cannot read absent.json"),
        (["tactics", "--tokens", 1, "--config", "."], 1, "cannot read config.json"),
        (["tactics", "--tokens", 1, "--config", __file__], 1, "is not JSON"),
        (["tune", *SMALL, "--out", "a", "--device", "cpu"], 1, "needs an NVIDIA GPU"),
        (["tune", *SMALL, "--out", "a", "--tokens", 1, "--max-tokens", 2], 1, "not both"),
        (["warm", *SMALL, "--out", "absent/a", "--device", "T4"], 1, "--out must be in a folder"),
        (["warm", *SMALL, "--out", "a", "--device", "cpu"], 1, "name a card"),
        (["selftest", "--device", "L40S"], 1, "this machine's"),
        (["selftest", "--out", "."], 1, "--out must be a file"),
        (["bench", *SMALL, "--tokens", "1,x"], 1, "--tokens must be"),
        (["bench", *SMALL, "--plot", "a.doc"], 1, ".png"),
        (
            [
                "bench",
                *SMALL,
                "--experts",
                4096,
                "--hidden",
                2**20,
                "--intermediate",
                2**20,
                "--device",
                "cpu",
            ],
            1,
            "25,165,824.0 GiB",
        ),
    ],
)
def test_bad_input_gets_one_line(capsys, monkeypatch, tmp_path, arguments, status, message):
    monkeypatch.chdir(tmp_path)
    assert main([*map(str, arguments), "--json"]) == status
    printed = capsys.readouterr()
    [line] = printed.err.splitlines()
    assert line.startswith("moiety: ") and message in line
    assert printed.out == "" and not list(tmp_path.iterdir())


def test_a_plot_without_matplotlib_says_what_to_install(command, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "moiety[plot]" in command("bench", *SMALL, "--plot", tmp_path / "a.png", status=1)


@pytest.mark.parametrize(("card", "family"), [("B200", "tcgen05"), ("DGX Spark", "scaled_mma")])
def test_an_unproven_family_is_listed_but_not_chosen(command, monkeypatch, card, family):
    def listed():
        options = ["--device", card, "--format", "fp8_block", "--tokens", 4096, "--json"]
        return [
            t for t in command("tactics", *MIXTRAL, *options) if t["family"] == family and not t["refused"]
        ]

    monkeypatch.delenv("MOIETY_FAMILIES", raising=False)
    assert listed() and all("`moiety selftest`" in t["withheld"] and not t["chosen"] for t in listed())
    model = read_model(experts=8, top_k=2, hidden=4096, intermediate=4096, format="fp8_block")
    assert f"The {family} family is not enabled until `moiety selftest`" in str(model.plan(card, 4096))

    monkeypatch.setenv("MOIETY_FAMILIES", family)
    assert any(t["chosen"] for t in listed()) and not any(t["withheld"] for t in listed())
    assert "selftest" not in str(model.plan(card, 4096))


BOTH_DEVICES = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, pytest.mark.slow])]
)


@BOTH_DEVICES
def test_selftest_passes_on_every_offered_tactic(command, tmp_path, device):
    report = command("selftest", "--device", device, "--out", tmp_path / "report.json", "--json")
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert report["passed"] and report["doctor"]["version"] == moiety.__version__
    assert all(0 < check["error"] <= check["limit"] for check in report["checks"])
    offered = {backend.tactic for backend in TACTICS[torch.device(device).type]}
    assert offered <= {check["tactic"] for check in report["checks"]}
    gemms = {check["case"] for check in report["checks"] if check["case"].startswith("GEMM")}
    assert {"MXFP4", "NVFP4", "MXFP8"} <= {name.split(", ")[-1] for name in gemms}


@pytest.mark.parametrize("fault", [1.02, float("nan")])
def test_selftest_fails_on_one_wrong_row(command, monkeypatch, fault):
    right = cases._swiglu

    def wrong(both):
        result = right(both)
        result[40:41] *= fault
        return result

    monkeypatch.setattr(cases, "_swiglu", wrong)
    report = command("selftest", "--device", "cpu", "--json", status=1)
    failed = {check["case"] for check in report["checks"] if check["failure"]}
    assert not report["passed"] and "GEMM, bfloat16, separate weights, SwiGLU" in failed
    assert "GEMM, float32, odd sizes" not in failed


def test_the_floor_counts_only_the_chosen_experts():
    x, w1, w2 = (torch.empty(shape, dtype=torch.float16) for shape in [(3, 8), (5, 4, 8), (5, 8, 2)])
    work = Work.of_layer(x, w1, w2, torch.tensor([[0, 4], [4, 0], [0, 4]]))
    assert work == Work(flops=2 * 6 * 48, bytes=2 * (2 * 48 + 2 * 24))
    assert Roofline(144, 576, "float16").floor(work) == (2, "memory")
    assert Roofline(144, 144, "float16").floor(work) == (4, "arithmetic")


@BOTH_DEVICES
def test_bench_reports_each_token_count(command, device):
    options = ["--column-major", "--biases", "--dtype", "float16", "--tokens", "200,1"]
    report = command("bench", *SMALL, *options, "--device", device, "--json")
    assert [row["tokens"] for row in report["rows"]] == [1, 200]
    for row in report["rows"]:
        assert row["tflops"] * row["us"] * 1e6 == pytest.approx(2 * row["tokens"] * 2 * 3 * 256 * 128)
        assert row["roofline_share"] == pytest.approx(row["floor_us"] / row["us"])
        assert row["up"] and row["down"]


@BOTH_DEVICES
def test_bench_counts_the_bytes_of_quantized_weights(command, monkeypatch, device):
    monkeypatch.setattr(Roofline, "measure", lambda machine, dtype: Roofline(1e10, 1e11, dtype))
    [row] = command("bench", *SMALL, "--format", "mxfp4", "--tokens", 1, "--device", device, "--json")["rows"]
    bounds = (
        0 if device == "cpu" else 2 * (8 + 256 / 8)
    )  # packed matrices have two words, and a bit for each row
    assert row["gb_per_second"] * row["us"] * 1e3 == pytest.approx(
        2 * (3 * 256 * 128 * 17 / 32 + bounds) + 2 * 512
    )


def test_bench_draws_a_plot(command, monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(Roofline, "measure", lambda machine, dtype: Roofline(1e10, 1e11, dtype))
    text = command("bench", *SMALL, "--device", "cpu", "--tokens", "1,64", "--plot", tmp_path / "a.png")
    assert "TFLOP/s" in text and "10 GB/s read" in text
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
@pytest.mark.slow
def test_tune_measures_every_bucket_once(tmp_path):
    """In processes of their own, since winners would change the plans of later tests."""
    arguments = ["tune", *SMALL, "--max-tokens", 32, "--out", tmp_path / "tuned"]
    report = in_a_process(*arguments)
    measured = [(problem["n"], problem["k"], problem["rows"]) for problem in report["problems"]]
    rows_tuned = [2, 4, 6, 8, 12, 16] * (CARD.architecture < 80) + [24, 32, 48, 64]  # past the small batches
    assert measured == [(256, k, rows) for k in (128, 256) for rows in rows_tuned]
    assert report["worst_gap"] >= report["mean_gap"] >= 0
    assert in_a_process(*arguments)["problems"] == []


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "format", ["fp8_block", "fp8_channel --fast-accumulation", "int4 --zero-points", "int8", "nvfp4"]
)
def test_the_tactics_of_a_format_agree_when_it_is_tuned(tmp_path, format):
    options = ["--format", *format.split(), "--dtype", "float16", "--hidden", 4096, "--tokens", 64]
    problems = in_a_process("tune", *SMALL, *options, "--out", tmp_path / "tuned")["problems"]
    assert len(problems) == 2
    assert not [tactic for problem in problems for tactic in problem["tactics"] if "failed" in tactic]


def test_warm_needs_no_gpu(tmp_path):
    bundle = tmp_path / "bundle"
    arguments = ["warm", *SMALL, "--dtype", "float32", "--device", "T4", "--max-tokens", 1, "--out", bundle]
    report = in_a_process(*arguments, CUDA_VISIBLE_DEVICES="")
    [listed] = in_a_process("doctor", MOIETY_BUNDLE=bundle)["bundles"]
    assert (listed["kernels"], listed["stale"], listed["error"]) == (report["kernels"], 0, None)
    assert report["kernels"] >= 4  # a sort, two GEMMs and a combine


def test_warm_refuses_a_pair_of_adapters_with_no_gates(command, tmp_path):
    options = ["--activation", "relu2", "--lora-pair", "--device", "T4", "--out", tmp_path / "bundle"]
    assert "no gated activation" in command("warm", *SMALL, *options, status=1)


@pytest.fixture(params=[b"weights", b"not UTF-8 \xff"])
def weights(request, tmp_path):
    path = tmp_path / os.fsdecode(request.param)
    path.touch()
    os.truncate(path, 1 << 40)  # a hole, which takes no room
    yield path
    path.unlink()


def test_a_models_weights_are_refused_unread(command, weights):
    with pytest.raises(ValueError, match="is not a bundle"):
        moiety.load_bundle(weights)
    assert "is not a bundle" in command("warm", *SMALL, "--device", "T4", "--out", weights, status=1)
    with pytest.raises(ValueError, match="is not JSON"):
        read_model(config=str(weights))


@pytest.mark.gpu
@pytest.mark.slow
def test_a_bundle_made_without_a_gpu_runs_without_nvrtc(tmp_path):
    bundle = tmp_path / "bundle"
    profile = None if os.environ.get("MOIETY_EMULATE") else profile_in(CARD.name)  # emulation runs PTX
    device, hidden = (profile["name"], {"CUDA_VISIBLE_DEVICES": ""}) if profile else ("cuda:0", {})
    in_a_process("warm", *SMALL, "--device", device, "--max-tokens", 7000, "--out", bundle, **hidden)
    program = f"""
        import torch, moiety
        moiety.load_bundle({str(bundle)!r})
        w1, w2 = (torch.full((8, 256, k), 1 / k, dtype=torch.bfloat16).cuda() for k in (256, 128))
        shared = moiety.SharedExpert(w1[0], w2[0], gate=torch.zeros_like(w1[0, 0]))
        layer = moiety.MoE(w1, w2, 2, router_weight=w1[0, :8], scale=1.5, shared=shared)
        layer.prepare(7000)
        for tokens in (1, 100, 7000):
            x, weights = torch.ones(tokens, 256, dtype=torch.bfloat16).cuda(), torch.ones(tokens, 2).cuda()
            ids = torch.randint(8, (tokens, 2)).cuda()
            for out in [layer(x), *(moiety.fused_moe(x, w1, w2, each, weights) for each in (ids, ids.int()))]:
                print(*(f"{{value:.2f}}" for value in out.cpu().unique().tolist()))
    """
    printed = process.run(program, MOIETY_NVRTC=tmp_path / "absent.so", MOIETY_CACHE_DIR=tmp_path / "empty")
    assert printed.split() == ["1.46"] * 9  # 2 silu(1)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8_block", "int4"])
def test_a_bundle_serves_quantized_weights_under_every_tactic(tmp_path, format):
    bundle = tmp_path / "bundle"
    in_a_process("warm", *SMALL, "--format", format, "--max-tokens", 100, "--out", bundle)
    program = f"""
        import torch, moiety
        w1, w2 = (torch.full((8, 256, k), 1 / k, dtype=torch.bfloat16).cuda() for k in (256, 128))
        w1, w2 = moiety.quantize(w1, {format!r}), moiety.quantize(w2, {format!r})
        for tokens in (1, 100):
            x, weights = torch.ones(tokens, 256, dtype=torch.bfloat16).cuda(), torch.ones(tokens, 2).cuda()
            call = x, w1, w2, torch.randint(8, (tokens, 2)).cuda(), weights
            [down] = (k for k in moiety.explain(moiety.fused_moe, *call).kernels if k.step == "down")
            for name in [None, *(tactic.name for tactic in down.tactics if not tactic.refused)]:
                print(moiety.fused_moe(*call, tactic=name).mean().item())
            print(moiety.fused_moe(*call, batch_invariant=True).mean().item())
    """
    without_nvrtc = {"MOIETY_NVRTC": tmp_path / "absent.so", "MOIETY_CACHE_DIR": tmp_path / "empty"}
    for value in process.run(program, MOIETY_BUNDLE=bundle, **without_nvrtc).split():
        assert float(value) == pytest.approx(1.46, rel=0.02)  # 2 silu(1)
