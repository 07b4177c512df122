"""Whole models against their eager experts: every family, FP8 checkpoints, training, and the example."""

import copy
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import families

from moiety import load_layer
from moiety.transformers import activation_of, pack_experts

ROOT = Path(__file__).parents[2]
ERROR = 1e-4  # relative L2 between two float32 runs of a whole model


@pytest.mark.parametrize("family", [*families.folders(), "llama4"])
def test_a_family_matches_eager_in_logits_and_gradients(family):
    model, ids = families.build(family), torch.randint(3, families.VOCABULARY, (2, 9))
    expected = families.outputs_and_gradients(model, "eager", ids)
    actual = families.outputs_and_gradients(model, "moiety", ids)

    modules = families.experts_of(model)
    assert modules
    assert any(module.down_proj.grad is not None and module.down_proj.grad.any() for module in modules)
    for module in modules:
        assert module.config._experts_implementation == "moiety"
        assert activation_of(module) is not None

    assert actual.keys() == expected.keys()
    # A gradient whose terms cancel keeps their rounding errors.
    least = 1e-3 * max(value.norm() for name, value in expected.items() if name != "output")
    for name, value in expected.items():
        size = value.norm() if name == "output" else max(value.norm(), least)
        assert (actual[name] - value).norm() <= ERROR * size, name


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_an_fp8_checkpoint_through_from_pretrained_and_save_pretrained(tmp_path, family):
    first, second, plain = (tmp_path / name for name in ("first", "second", "plain"))
    model, ids = families.build(family), torch.randint(3, families.VOCABULARY, (2, 9))
    model.save_pretrained(plain)
    save_file(families.save_in_fp8(model, first), plain / "model.safetensors")
    eager = type(model).from_pretrained(plain, experts_implementation="eager")
    expected = eager(ids).logits

    loaded = families.load_fp8(first)
    assert {module.down_proj.dtype for module in families.experts_of(loaded)} == {torch.float8_e4m3fn}
    assert not any(p.requires_grad for module in families.experts_of(loaded) for p in module.parameters())
    logits = loaded(ids).logits
    assert (logits - expected).norm() <= ERROR * expected.norm()
    assert torch.equal(*(m.generate(ids, max_new_tokens=4, do_sample=False) for m in (loaded, eager)))

    loaded.save_pretrained(second)
    again = families.load_fp8(second)
    assert torch.equal(again(ids).logits, logits)
    pack_experts(again)
    assert torch.equal(again(ids).logits, logits)
    for name in ("w1", "w2"):
        assert torch.equal(*(getattr(load_layer(f), name).dequantize() for f in (first, second)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_fine_tuning_under_autocast_and_checkpointing_then_saving(tmp_path, reentrant):
    model, ids = families.build("qwen3_moe"), torch.randint(3, families.VOCABULARY, (2, 9))
    model.set_experts_implementation("moiety")
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    trained = [parameter for module in families.experts_of(model) for parameter in module.parameters()]
    optimizer, losses = torch.optim.Adam(trained, lr=1e-2), []
    for _ in range(8):
        with torch.autocast("cpu", torch.bfloat16):
            losses.append(model(ids, labels=ids, use_cache=False).loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]

    model.eval().save_pretrained(tmp_path)
    expected = type(model).from_pretrained(tmp_path, experts_implementation="eager")(ids).logits
    assert (copy.deepcopy(model)(ids).logits - expected).norm() <= ERROR * expected.norm()


@pytest.fixture
def example(monkeypatch, capsys):
    def run(*arguments, script="examples/generate.py"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        monkeypatch.syspath_prepend((ROOT / script).parent)
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def save(model, folder):
    families.tokenizer().save_pretrained(folder)
    model.save_pretrained(folder)


def test_the_example_on_a_saved_model(example, tmp_path):
    save(families.build("granitemoe"), tmp_path)
    arguments = "w5 w6 w7", "--model", tmp_path, "--tokens", 8, "--dtype", "float32"
    printed = example(*arguments, "--compare")
    assert "moiety: 8 tokens" in printed
    assert "The texts are equal." in printed
    assert "moiety: 8 tokens" in example(*arguments, "--quantize", "int8")


def test_the_example_refuses_a_dense_model(example, tmp_path):
    save(transformers.LlamaForCausalLM(families.small_config("llama")), tmp_path)
    with pytest.raises(SystemExit, match="is it a dense model"):
        example("--model", tmp_path)


def test_the_fine_tuning_example_learns_saves_and_reloads(example, tmp_path):
    save(families.build("granitemoe", num_hidden_layers=1), tmp_path)
    (data := tmp_path / "lessons.jsonl").write_text('{"prompt": "w5 w6", "completion": "w9 w8 w7"}\n\n')
    arguments = "--model", tmp_path, "--out", tmp_path / "adapter", "--data", data, "--learning-rate", 0.05
    printed = example(*arguments, "--steps", 20, "--batch", 1, script="examples/qlora.py")
    first, *_, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 2
    assert "Trained: w9 w8 w7\nReloaded: w9 w8 w7\n" in printed


@pytest.mark.parametrize("text", ["", '{"text": "w5"}', "[]"])
def test_the_fine_tuning_example_refuses_other_data_before_it_loads(example, tmp_path, text):
    (data := tmp_path / "lessons.jsonl").write_text(text)
    with pytest.raises(SystemExit, match='each with a "prompt" and a "completion"'):
        example("--model", tmp_path, "--data", data, script="examples/qlora.py")


def test_the_fine_tuning_benchmark_trains_one_model_in_each_way(example):
    sizes = "--layers", 1, "--whole", 1, "--tokens", 8, "--steps", 1
    printed = example("--tiny", *sizes, script="benchmarks/lora.py")
    losses = [(float(first), float(last)) for first, last in re.findall(r"([\d.]+) to ([\d.]+)", printed)]
    assert losses == [pytest.approx(losses[0], rel=0.01)] * 7
    assert all(last < first for first, last in losses)


@pytest.mark.skipif(not os.environ.get("MOIETY_TEST_HUB"), reason="downloads 2.7 GB: set MOIETY_TEST_HUB=1")
def test_a_public_checkpoint_gives_eagers_text(example):
    assert "The texts are equal." in example("--compare", "--dtype", "float32", "--tokens", 48)
