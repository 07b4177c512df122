"""Whole transformers models against their eager experts: every family, and the example."""

import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support import families
from tokenizers import Tokenizer, models, pre_tokenizers

from moiety.transformers import activation_of

EXAMPLE = Path(__file__).parents[2] / "examples/generate.py"
ERROR = 1e-4  # relative L2 between two float32 runs of a whole model


@pytest.mark.parametrize("family", families.folders())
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


@pytest.fixture
def example(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr().out

    return run


def save(model, folder):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(families.VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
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


@pytest.mark.skipif(not os.environ.get("MOIETY_TEST_HUB"), reason="downloads 2.7 GB: set MOIETY_TEST_HUB=1")
def test_a_public_checkpoint_gives_eagers_text(example):
    assert "The texts are equal." in example("--compare", "--dtype", "float32", "--tokens", 48)
