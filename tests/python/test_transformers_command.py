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

import moiety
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


@pytest.mark.parametrize("weights", ["model.safetensors", "model-1-of-1.safetensors"])
def test_the_command_keeps_chat_templates_and_an_adapter(tmp_path, weights):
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
    expected = from_pretrained(source, quantization_config=MoietyConfig("int4"))
    (source / "model.safetensors").rename(source / weights)

    assert main(["quantize", str(source), str(out), "--format=int4"]) == 0
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tokenizer.chat_template
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["additional_chat_templates"]
    assert torch.equal(logits(from_pretrained(out)), logits(expected))


def test_the_command_fills_an_empty_folder_and_does_not_replace_it(tmp_path, monkeypatch):
    wide().save_pretrained(tmp_path / "source")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    assert main(["quantize", "../source", ".", "--format=int8"]) == 0
    assert all(path.is_file() for path in Path().iterdir())
    assert len(stacks(from_pretrained("."))) == 2


def test_the_command_takes_the_weights_dtype_if_the_config_has_none(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    (model := wide().half()).save_pretrained(source)
    rewrite(source, tensors_in(source), dtype=None)
    assert main(["quantize", str(source), str(out), "--format=int4"]) == 0
    quantize_experts(model, "int4")
    assert_same_experts(from_pretrained(out), model)


def test_the_command_leaves_out_only_copies_of_the_weights(tmp_path):
    source, out, elsewhere = (tmp_path / name for name in ("source", "out", "elsewhere"))
    wide().save_pretrained(source)
    kept = [
        "speakers.pt",
        "tokenizer.bin",
        "model_head.safetensors",
        "vocabulary.index.json",
        "linked/a.jinja",
    ]
    copies = ["pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json", "model.fp16.safetensors"]
    copies += ["consolidated.00.pth", "tf_model.h5", "q4.gguf", "optimizer.pt"]
    elsewhere.mkdir()
    (source / "linked").symlink_to(elsewhere)
    for name in kept + copies:
        (source / name).write_text(name)
    assert main(["quantize", str(source), str(out), "--format=int4"]) == 0
    assert [name for name in kept + copies if (out / name).exists()] == kept
    assert [(out / name).read_text() for name in kept] == kept


@pytest.mark.parametrize("named", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_weights_are_those_that_the_config_names(tmp_path, named):
    source, out, model = tmp_path / "source", tmp_path / "out", wide()
    model.save_pretrained(source)
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors_in(source), "tuned.safetensors")}
    (source / "model.safetensors").rename(source / "tuned.safetensors")
    if named.endswith(".json"):
        (source / named).write_text(json.dumps(index))
    wide().save_pretrained(tmp_path / "other")
    rewrite(source, tensors_in(tmp_path / "other"), transformers_weights=named)
    assert torch.equal(moiety.load_layer(source).w2, families.experts_of(model)[0].down_proj)

    assert main(["quantize", str(source), str(out), "--format=int4"]) == 0
    quantize_experts(model, "int4")
    assert_same_experts(from_pretrained(out), model)
    assert not list(out.glob("tuned.*"))

    rewrite(source, {}, transformers_weights="../other/model.safetensors")
    with pytest.raises(ValueError, match="transformers_weights names a file outside the checkpoint"):
        moiety.load_layer(source)
