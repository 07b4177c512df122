"""`moiety quantize`, which rewrites a checkpoint's folder."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from support import families
from support.whole_models import (
    WIDE,
    assert_same_experts,
    logits,
    rewrite,
    stacks,
    tensors_in,
)

from moiety._cli import main
from moiety.transformers import MoietyConfig, from_pretrained, quantize_experts


def wide():
    return families.build("qwen3_moe", num_hidden_layers=1, **WIDE)


def test_the_command_copies_the_other_files_and_overwrites_nothing(tmp_path, capsys):
    source, out = tmp_path / "source", tmp_path / "new/out"
    families.build("qwen3_moe").save_pretrained(source)
    (source / "tokenizer.json").write_text("{}")
    (source / "pytorch_model.bin").write_text("other weights")

    def run(target, *options):
        status = main(["quantize", str(source), str(target), "--format=mxfp4", *options])
        return status, "".join(capsys.readouterr())

    capsys.readouterr()
    status, printed = run(out, "--json")
    weights = 2 * 4 * 3 * 32 * 64
    expected = {"layers": 2, "bytes_before": 4 * weights, "bytes_after": weights * 17 // 32}
    assert status == 0 and json.loads(printed).items() >= expected.items()
    others = {path.name for path in out.iterdir() if "safetensors" not in path.name}
    assert others == {"config.json", "generation_config.json", "tokenizer.json"}

    for target in (out, source, source / "config.json"):
        assert run(target) == (1, f"moiety: {target} exists already; name a new or empty folder\n")
    tensors = tensors_in(source)
    tensors["model.layers.1.mlp.experts.2.down_proj.weight"][5, 0] = torch.nan
    rewrite(source, tensors)
    status, printed = run(tmp_path / "new/failed")
    assert status == 1 and re.search(r"model.layers.1.mlp.experts.*w\[2, 5\] holds NaN", printed)
    assert list(out.parent.iterdir()) == [out]


def test_the_command_keeps_chat_templates_and_an_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    source, out = tmp_path / "source", tmp_path / "out"
    (model := families.build("qwen3_moe", num_hidden_layers=1)).save_pretrained(source)
    model.save_pretrained(source / "checkpoint-1")
    (source / ".git").mkdir()
    (source / ".git/HEAD").touch()
    tokenizer = families.tokenizer()
    tokenizer.chat_template = {"default": "plain", "tool_use": "with tools"}
    tokenizer.save_pretrained(source)
    adapter = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, adapter).save_pretrained(source)

    assert main(["quantize", str(source), str(out), "--format=int4"]) == 0
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tokenizer.chat_template
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["additional_chat_templates"]
    expected = from_pretrained(source, quantization_config=MoietyConfig("int4"))
    assert torch.equal(logits(from_pretrained(out)), logits(expected))


def test_the_command_fills_an_empty_folder_and_does_not_replace_it(tmp_path, monkeypatch):
    wide().save_pretrained(tmp_path / "source")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    assert main(["quantize", "../source", ".", "--format=int8"]) == 0
    assert not list(Path().glob(".*"))
    assert len(stacks(from_pretrained("."))) == 2


def test_the_command_takes_the_weights_dtype_if_the_config_has_none(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    (model := wide().half()).save_pretrained(source)
    rewrite(source, tensors_in(source), dtype=None)
    assert main(["quantize", str(source), str(out), "--format=int4"]) == 0
    quantize_experts(model, "int4")
    assert_same_experts(from_pretrained(out), model)
