"""What `save_pretrained` does to a folder, and how `from_pretrained` finds one."""

import errno
import json
from unittest import mock

import pytest
import torch
from support import families
from support.whole_models import logits
from transformers import modeling_utils

from moiety.transformers import from_pretrained, quantize_experts

SHARDS, WHOLE = {"max_shard_size": "40KB"}, {}


def quantized():
    model = families.build("qwen3_moe")
    quantize_experts(model, "int4")
    return model


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("variant", [None, "v2"])
@pytest.mark.parametrize(("before", "after"), [(SHARDS, WHOLE), (WHOLE, SHARDS), (SHARDS, SHARDS)])
def test_a_save_replaces_the_earlier_weights_and_nothing_else(tmp_path, before, after, variant):
    used, new, model = tmp_path / "used", tmp_path / "new", quantized()
    families.build("qwen3_moe", num_hidden_layers=3).save_pretrained(used, variant=variant, **before)
    others = dict.fromkeys(["tokenizer.json", "model.other.safetensors", "model_head.safetensors"], b"mine")
    for name, data in others.items():
        (used / name).write_bytes(data)
    for folder in (used, new):
        model.save_pretrained(folder, variant=variant, **after)
    assert contents(used) == contents(new) | others
    assert torch.equal(logits(from_pretrained(used, variant=variant)), logits(model))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")], ids=repr)
@pytest.mark.parametrize("is_quantized", [False, True])
def test_an_interrupted_save_leaves_the_earlier_checkpoint(tmp_path, monkeypatch, is_quantized, error):
    (quantized() if is_quantized else families.build("qwen3_moe")).save_pretrained(tmp_path, **SHARDS)
    before = contents(tmp_path)
    write = mock.Mock(wraps=modeling_utils.safe_save_file, side_effect=[mock.DEFAULT, error])
    monkeypatch.setattr(modeling_utils, "safe_save_file", write)
    with pytest.raises(type(error)):
        quantized().save_pretrained(tmp_path, **SHARDS)
    assert contents(tmp_path) == before


def test_a_process_that_writes_nothing_removes_nothing(tmp_path):
    quantized().save_pretrained(tmp_path, **SHARDS)
    before = contents(tmp_path)
    quantized().save_pretrained(tmp_path, is_main_process=False)
    assert contents(tmp_path) == before


def test_a_failed_upload_leaves_the_saved_model(tmp_path, monkeypatch):
    model, hub = quantized(), mock.Mock()
    families.build("qwen3_moe").save_pretrained(tmp_path, **SHARDS)
    monkeypatch.setattr(modeling_utils, "hf_api", lambda: hub)
    monkeypatch.setattr(modeling_utils, "create_and_tag_model_card", mock.Mock())
    monkeypatch.setattr(type(model), "_upload_modified_files", upload := mock.Mock(side_effect=TimeoutError))
    with pytest.raises(TimeoutError):
        model.save_pretrained(tmp_path, push_to_hub=True)
    assert hub.create_repo.call_args.args == (tmp_path.name,) and upload.call_args.args[0] == tmp_path
    assert contents(tmp_path).keys() == {"config.json", "generation_config.json", "model.safetensors"}
    assert torch.equal(logits(from_pretrained(tmp_path)), logits(model))


def test_saving_to_a_file_is_an_error(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(FileExistsError, match="notes"):
        quantized().save_pretrained(tmp_path / "notes")
    assert contents(tmp_path) == {"notes": b"mine"}


def test_a_name_may_begin_with_a_tilde(tmp_path, monkeypatch):
    (model := quantized()).save_pretrained(tmp_path / "my model")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert torch.equal(logits(from_pretrained("~/my model")), logits(model))


def test_a_missing_folder_is_named(tmp_path):
    gone = tmp_path / "gone"
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(gone)}))
    for name in (gone, tmp_path):
        with pytest.raises(FileNotFoundError, match="gone is neither a folder nor a Hub id"):
            from_pretrained(name)
