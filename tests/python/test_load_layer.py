"""`load_layer`: what it reads and fetches, what it refuses, and the commands that take a checkpoint."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from support import oracle, process
from support.arrays import BF16, FP16
from support.backends import every_device
from support.checkpoints import MAKERS, E
from support.compare import assert_layer_close, raises
from support.folders import (
    BLOCK,
    HIDDEN,
    INDEX,
    SHAPES,
    WIDTH,
    others,
    per_expert,
    plain,
    random,
    shard,
    write,
)

import moiety
from moiety._cli import main
from moiety.measure import Roofline


def expected_of(tensors, x):
    gate, up, down = (
        torch.stack([tensors[f"{BLOCK}experts.{e}.{projection}.weight"] for e in range(E)])
        for projection in SHAPES
    )
    logits, ids = (x.double() @ tensors[BLOCK + "gate.weight"].double().T).topk(2)
    return oracle.fused_moe(x, torch.cat([gate, up], 1), down, ids, logits.softmax(1))


def without(tensors, words):
    return {name: tensor for name, tensor in tensors.items() if words not in name}


def refused(checkpoint, error, words, *arguments, **settings):
    with raises(error, words) as caught:
        moiety.load_layer(checkpoint, *arguments, **settings)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("sharded", [False, True])
@every_device
def test_the_first_layer_with_experts(backend, tmp_path, sharded):
    tensors, x = plain(), torch.randn(5, HIDDEN).to(BF16)
    layer = moiety.load_layer(write(tmp_path, tensors, sharded=sharded), device=backend.device)
    assert_layer_close(layer(x.to(backend.device)), expected_of(tensors, x))


def test_shards_with_no_index(tmp_path):
    tensors, x = plain(), torch.randn(5, HIDDEN).to(BF16)
    (write(tmp_path, tensors, sharded=True) / INDEX).unlink()
    assert_layer_close(moiety.load_layer(tmp_path)(x), expected_of(tensors, x))
    (tmp_path / shard(4)).unlink()
    refused(tmp_path, FileNotFoundError, f"lacks the shard {shard(4)}")


def test_the_layer_outlives_its_files(tmp_path):
    stacks = {"gate_up_proj": random(E, 2 * WIDTH, HIDDEN), "down_proj": random(E, HIDDEN, WIDTH)}
    layer = moiety.load_layer(
        write(tmp_path, others() | {f"{BLOCK}experts.{n}": t for n, t in stacks.items()})
    )
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.write(bytes(os.path.getsize(file.name)))
    assert torch.equal(layer.w2, stacks["down_proj"])


def test_settings_replace_the_checkpoints(tmp_path):
    write(tmp_path, plain(), hidden_act="mish", num_experts_per_tok=None)
    layer = moiety.load_layer(tmp_path, dtype=FP16, top_k=1, activation="geglu", renormalize=False, max_sms=8)
    assert (layer.w1.dtype, layer.dtype) == (FP16, FP16)
    assert (layer.top_k, layer.activation, layer.renormalize, layer.max_sms) == (1, "geglu", False, 8)


def test_expert_parallel_parts_sum_to_the_layer(tmp_path):
    tensors = plain() | {
        f"{BLOCK}shared_expert.{name}.weight": random(*shape) for name, shape in SHAPES.items()
    }
    write(tmp_path, tensors, torch_dtype="float32")
    x, parts = (
        torch.randn(5, HIDDEN),
        [moiety.load_layer(tmp_path, expert_parallel=(rank, 2)) for rank in (0, 1)],
    )
    assert sorted(len(part.w1) for part in parts) == [1, 2]
    torch.testing.assert_close(sum(part(x) for part in parts), moiety.load_layer(tmp_path)(x))


def test_the_names_of_step(tmp_path):
    """Three stacks, and a shared expert beside the block."""
    stacks = {name: random(E + 1, *shape) for name, shape in SHAPES.items()}
    tensors = {"moe.gate.weight": random(E, HIDDEN), "moe.router_bias": random(E)}
    for name, stack in stacks.items():
        tensors |= {f"moe.{name}.weight": stack[:E], f"share_expert.{name}.weight": stack[E]}
    write(tmp_path, {f"model.layers.4.{name}": t for name, t in tensors.items()}, model_type="step3p5")
    layer, w1 = moiety.load_layer(tmp_path), torch.cat([stacks["gate_proj"], stacks["up_proj"]], 1)
    assert torch.equal(layer.w1, w1[:E]) and torch.equal(layer.shared.w1, w1[E])
    assert torch.equal(layer.selection_bias, tensors["moe.router_bias"].float())
    assert moiety.load_layer(tmp_path, shared=None).shared is None


def test_draft_layers_are_not_the_language_models(tmp_path):
    tensors = plain()
    tensors |= {name.replace("model.layers.1", "mtp.layers.0"): tensor for name, tensor in plain().items()}
    assert torch.equal(
        moiety.load_layer(write(tmp_path, tensors)).router_weight, tensors[BLOCK + "gate.weight"]
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_nested_config_with_other_keys_saved_on_windows(tmp_path, encoding):
    write(tmp_path, plain(), sharded=True)
    text = {"model_type": "new", "n_routed_experts": E, "moe_top_k": 2, "score_function": "sigmoid"}
    text |= {"route_norm": False, "route_scale": 2, "dtype": "float16", "hidden_act": "silu"}
    files = {"config.json": {"model_type": "new_vl", "text_config": text}}
    files[INDEX] = json.loads((tmp_path / INDEX).read_text())
    for name, values in files.items():
        (tmp_path / name).write_text(json.dumps(values, indent=2), encoding, newline="\r\n")
    layer = moiety.load_layer(tmp_path)
    assert (layer.top_k, layer.score, layer.renormalize, layer.scale, layer.dtype) == (
        2,
        "sigmoid",
        False,
        2,
        FP16,
    )


def test_the_router_of_an_unknown_family_is_not_guessed(tmp_path):
    write(tmp_path, plain(), model_type="new", hidden_act="silu", norm_topk_prob=None)
    refused(tmp_path, ValueError, "model_type new|scoring_func is not set|pass score=")
    refused(tmp_path, ValueError, "norm_topk_prob is not set|pass renormalize=", score="softmax")
    assert not moiety.load_layer(tmp_path, score="softmax", renormalize=False).renormalize


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves tmp_path as owner/model, and lists the files that were fetched."""
    client, fetched = pytest.importorskip("huggingface_hub"), []

    def download(name, file, *, revision):
        if name != "owner/model" or revision not in (None, "v2"):
            raise RuntimeError("404 Client Error.\n\nRepository Not Found")
        if not (tmp_path / file).exists():
            raise client.errors.EntryNotFoundError("404 Client Error.\n\nEntry Not Found")
        fetched.append(file)
        return str(tmp_path / file)

    monkeypatch.setattr(client, "hf_hub_download", download)
    return fetched


def test_only_the_shards_needed_are_downloaded(tmp_path, hub):
    write(tmp_path, plain(), sharded=True)
    moiety.load_layer("owner/model", revision="v2")
    assert sorted(hub) == ["config.json", *map(shard, range(2, 6)), INDEX]
    hub.clear()
    moiety.load_layer("owner/model", expert_parallel=(2, 3), experts_only=True)
    assert hub == ["config.json", INDEX, shard(5)]


def test_what_the_hub_lacks(tmp_path, hub):
    (write(tmp_path, plain(), sharded=True) / shard(3)).unlink()
    refused("owner/model", FileNotFoundError, f"did not give its {shard(3)}|Entry Not Found")
    refused("owner/other", OSError, "owner/other is no file or folder|Repository Not Found")
    (tmp_path / INDEX).unlink()
    refused("owner/model", FileNotFoundError, "neither model.safetensors nor")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "llama", "num_experts": None}, "a dense model|llama"),
        ({"quantization_config": {"quant_method": "hqq"}}, "unsupported quantization|hqq"),
    ],
)
def test_the_config_is_refused_before_any_weights_are_downloaded(tmp_path, hub, config, words):
    write(tmp_path, plain(), **config)
    refused("owner/model", ValueError, f"owner/model: |{words}")
    assert hub == ["config.json"]


def test_a_missing_shard_matters_only_if_it_is_needed(tmp_path):
    (write(tmp_path, plain(), sharded=True) / shard(1)).unlink()
    assert len(moiety.load_layer(tmp_path).w1) == E
    (tmp_path / shard(4)).unlink()
    refused(tmp_path, FileNotFoundError, f"{tmp_path} lacks the shard {shard(4)}")


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_truncated_file(tmp_path, kept):
    path = write(tmp_path, plain(), sharded=True) / shard(3)
    path.write_bytes(path.read_bytes()[:kept])
    refused(tmp_path, ValueError, f"{shard(3)} is truncated or damaged, at {path.stat().st_size:,} bytes")


def test_other_wrong_files(tmp_path):
    write(tmp_path, plain(), sharded=True)
    (tmp_path / shard(3)).write_bytes((tmp_path / shard(4)).read_bytes())
    refused(tmp_path, ValueError, f"cannot read {BLOCK}experts.0|from {shard(3)}")
    (tmp_path / shard(3)).write_text("version https://git-lfs.github.com/spec/v1\n")
    refused(tmp_path, ValueError, f"{shard(3)} is a Git LFS pointer")
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "../a.safetensors"}}))
    refused(tmp_path, ValueError, "outside the checkpoint")
    (tmp_path / INDEX).write_text("{}")
    refused(tmp_path, ValueError, "must have a weight_map")
    refused(tmp_path / INDEX, NotADirectoryError, "is a file")
    for absent in (tmp_path / "absent", "~no-such-user/model"):
        refused(absent, FileNotFoundError, "neither a folder nor a Hub id")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": "FP8"}')
    refused(tmp_path, ValueError, "quantization in hf_quant_config.json must be a JSON object")
    (tmp_path / "config.json").write_text("[" * 100_000)
    refused(tmp_path, ValueError, "config.json is not JSON")


def test_a_null_or_none_sets_nothing(tmp_path):
    write(tmp_path, plain(), swiglu_limits=[0, None], swiglu_limits_shared=[None, 16])
    layer = moiety.load_layer(tmp_path, score=None, renormalize=None, top_k=None)
    assert (layer.score, layer.renormalize, layer.top_k) == ("softmax", True, 2)
    assert layer.activation == moiety.Activation("swiglu_step", limit=float("inf"))


@pytest.mark.parametrize(
    ("dropped", "config", "words"),
    [
        ("experts.1.", {}, f"expert 1 is missing from {BLOCK}experts|gives 3"),
        ("experts.2.", {"num_experts": 6}, "experts 2-5 are missing"),
        ("experts.1.up_proj", {}, f"{BLOCK}experts.1.up_proj is missing"),
        ("experts.", {}, "none of its tensors is named as an expert's"),
        ("gate.weight", {}, "the router|is missing"),
        ("layers.0", {"num_experts": 2}, "has 3 experts|gives 2"),
        ("layers.0", {"n_shared_experts": 1}, "the shared expert|is missing"),
        ("layers.0", {"model_type": "deepseek_v3"}, "the selection bias|is missing"),
        ("layers.0", {"norm_topk_prob": "false"}, 'norm_topk_prob must be true or false, got "false"'),
        ("layers.0", {"hidden_act": "mish"}, 'got "mish"; or pass activation='),
        ("layers.0", {"swiglu_limit": "7"}, 'swiglu_limit must be a number, got "7"'),
        ("layers.0", {"hidden_act": "swigluoai", "swiglu_alpha": [1]}, "swiglu_alpha must be a number"),
        ("layers.0", {"swiglu_limits": [0, "7"]}, "swiglu_limits must be a list of numbers"),
        ("layers.0", {"swiglu_limits": [7]}, "swiglu_limits must be long enough for layer 1"),
        ("layers.0", {"hidden_act": "gelu", "swiglu_limit": 7}, "swiglu_limit must be null|gelu"),
        ("layers.0", {"swiglu_alpha": 1.702}, "swiglu_alpha must be null|silu"),
        ("layers.0", {"route_norm": False}, "norm_topk_prob to true and route_norm to false|one setting"),
        ("layers.0", {"topk_method": "sinkhorn"}, "topk_method must be greedy or"),
        ("layers.0", {"num_experts": 10**12}, f"experts 3-{10**12 - 1} are missing"),
        ("layers.0", {"model_type": "gpt_oss"}, "the bias of|experts.0.gate_proj is missing"),
    ],
)
def test_tensors_that_do_not_fit_the_config(tmp_path, dropped, config, words):
    refused(write(tmp_path, without(plain(), dropped), **config), ValueError, words)


def test_other_wrong_tensors(tmp_path):
    write(tmp_path, plain() | {BLOCK + "experts.2.down_proj.weight": random(HIDDEN, 8)})
    refused(tmp_path, ValueError, "experts.2.down_proj is [256, 8], but|[256, 128]")
    write(tmp_path, plain() | {BLOCK + "experts.1.up_proj.bias": random(5)})
    refused(tmp_path, ValueError, f"experts.1.up_proj.bias has shape [5]; expected [{WIDTH}]")
    write(tmp_path, plain() | {BLOCK + "norm.weight": random(HIDDEN)})
    refused(tmp_path, ValueError, f"the block has {BLOCK}norm.weight|experts_only=True")
    write(tmp_path, others() | {BLOCK + "experts.mlp.v1": random(8, 8)})
    refused(tmp_path, ValueError, "experts.mlp.v1 is not named as an expert's matrix")
    stacks = {"gate_up_proj": random(2, 2 * WIDTH, HIDDEN), "down_proj": random(2, HIDDEN, WIDTH)}
    write(tmp_path, others() | {f"{BLOCK}experts.{name}": stack for name, stack in stacks.items()})
    refused(tmp_path, ValueError, "gate_up_proj has 2 experts|gives 3")


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"layer": 0}, ValueError, "layer 0 has no experts; those that have are 1"),
        ({"layer": "1"}, TypeError, "layer must be an integer"),
        ({"device": "gpu"}, ValueError, "device must be"),
        ({"device": "cuda:99"}, ValueError, "cuda:99|torch sees"),
        ({"dtype": "int8"}, ValueError, "dtype must be"),
        ({"revision": "main"}, ValueError, "a revision is for a Hub id"),
        ({"expert_parallel": (0, 4)}, ValueError, "4 ranks for 3 experts"),
        ({"tensor_parallel": (0, 2)}, TypeError, "no tensor_parallel|MoE.shard"),
        ({"topk": 2}, TypeError, "takes no topk"),
        ({"ignore_keys": "n_group"}, TypeError, "ignore_keys must be a list"),
    ],
)
def test_a_wrong_argument(tmp_path, settings, error, words):
    refused(write(tmp_path, plain()), error, words, **settings)


def test_it_names_the_extra_to_install(tmp_path, monkeypatch):
    write(tmp_path, plain())
    monkeypatch.setitem(sys.modules, "safetensors", None)
    refused(tmp_path, ImportError, "moiety[checkpoints]")


def test_the_manuals_examples(tmp_path, hub):
    write(tmp_path, plain(), sharded=True)
    page = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
    x = torch.randn(5, HIDDEN).to(BF16)
    routing = moiety.route(x.float() @ moiety.load_layer(tmp_path).router_weight.float().T, 2)
    whole, experts = (
        example.replace("Qwen/Qwen3-30B-A3B", "owner/model").replace('"cuda"', '"cpu"')
        for example in re.findall(r"```python\n([^`]*out = [^`]*)```", page)
    )
    results = []
    for example in (whole, experts):
        names = {"moiety": moiety, "x": x, "ids": routing.ids, "weights": routing.weights}
        exec(example, names)
        results.append(names["out"])
    assert_layer_close(results[1], results[0].double())


def in_gptq(folder):
    tensors = others()
    for projection, shape in SHAPES.items():
        tensors |= per_expert(projection, without(MAKERS["gptq"](*shape)[1], "version"))
    return write(folder, tensors, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 32})


@pytest.mark.parametrize("quantized", [False, True])
@every_device
def test_bench_takes_a_checkpoint(backend, tmp_path, monkeypatch, capsys, quantized):
    monkeypatch.setattr(Roofline, "measure", lambda machine, dtype: Roofline(1e12, 1e12, dtype))
    folder = in_gptq(tmp_path) if quantized else write(tmp_path, plain())
    options = ["--layer", "1", "--top-k", "1", "--tokens", "2", "--device", backend.device, "--json"]
    assert main(["bench", "--checkpoint", str(folder), *options]) == 0
    report = json.loads(capsys.readouterr().out)
    keys = ("experts", "top_k", "hidden", "intermediate", "format", "group_size")
    assert [report["model"][key] for key in keys] == [
        E,
        1,
        HIDDEN,
        WIDTH,
        *(["int4", 32] if quantized else [None] * 2),
    ]
    assert report["rows"][0]["us"] > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bench", "--checkpoint", ".", "--device", "cpu"], "expert 1 is missing"),
        (["bench", "--checkpoint", ".", "--format", "int4"], "--checkpoint decides --format"),
        (["bench", "--checkpoint", ".", "--row-major"], "--checkpoint decides --column-major"),
        (["bench", "--checkpoint", ".", "--config", "."], "--checkpoint or --config, not both"),
        (["tune", "--config", ".", "--layer", "0", "--out", "a"], "--layer needs --checkpoint"),
        (["tune", "--checkpoint", ".", "--out", "a", "--device", "cpu"], "needs an NVIDIA GPU"),
    ],
)
def test_a_command_gives_one_line(tmp_path, monkeypatch, capsys, arguments, words):
    monkeypatch.chdir(write(tmp_path, without(plain(), "experts.1.")))
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.gpu
@pytest.mark.slow
def test_tune_takes_a_checkpoint(tmp_path):
    """In a process of its own, since winners would change the plans of later tests."""
    program = f"""
        import contextlib, io, moiety, torch
        from moiety._cli import main
        folder = {str(in_gptq(tmp_path))!r}
        options = ["--dtype", "float16", "--tokens", "64", "--out", folder + "/tuned"]
        with contextlib.redirect_stdout(io.StringIO()):
            status = main(["tune", "--checkpoint", folder, *options])
        moiety.forget_tuning()
        with moiety.autotune(folder + "/tuned", measure=False):
            layer = moiety.load_layer(folder, device="cuda", dtype="float16")
            plan = moiety.explain(layer, torch.zeros(64, {HIDDEN}, dtype=torch.float16, device="cuda"))
        print(status, [kernel.tuned for kernel in plan.kernels if kernel.step in ("up", "down")])
    """
    assert process.run(program) == "0 [True, True]"
