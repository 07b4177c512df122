"""Trainers that fine-tune adapters on quantized experts, and the manual's examples of that."""

import copy

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import families
from support.adapted_models import ALL_LINEAR, ERROR, IDS, loaded_in_int4, logits, lora, watch_calls
from support.experts import assert_near
from support.manual import ROOT, python_examples

from moiety.transformers import from_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:Could not find a config file")

TRAINING = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.02, "max_steps": 3}
TRAINING |= {"gradient_checkpointing": True, "logging_steps": 1}


def assert_trained_the_experts(trainer, plain, folder):
    first, *_, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert last < first
    saved = load_file(folder / "adapter_model.safetensors")
    assert [w.any() for name, w in saved.items() if ".experts." in name] == [True] * 8
    reloaded = peft.PeftModel.from_pretrained(plain, folder)
    assert torch.equal(logits(reloaded), logits(trainer.model.eval()))


def test_a_trainer_trains_saves_and_resumes(monkeypatch, tmp_path):
    watch_calls(monkeypatch)
    plain, rows = loaded_in_int4(tmp_path / "plain"), [{"input_ids": ids, "labels": ids} for ids in IDS]

    def trainer(**settings):
        model = peft.get_peft_model(copy.deepcopy(plain), lora(init_lora_weights=True))
        arguments = transformers.TrainingArguments(tmp_path, **TRAINING | settings)
        return transformers.Trainer(model, arguments, train_dataset=rows)

    trainer(max_steps=2).train()
    (resumed := trainer()).train(resume_from_checkpoint=True)
    assert_trained_the_experts(resumed, plain, tmp_path / "checkpoint-3")


def test_the_manuals_examples(tmp_path, monkeypatch):
    families.build("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path / "plain")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    names = {key: str(tmp_path / key) for key in ("folder", "merged_folder")}
    names |= {"name": tmp_path / "plain", "dataset": [{"input_ids": ids, "labels": ids} for ids in IDS]}
    for example in python_examples(ROOT / "docs/fine-tuning.md"):
        exec(example, names)
    assert all(p.any() for name, p in names["model"].named_parameters() if "lora_B" in name)
    assert_near(logits(from_pretrained(names["merged_folder"])), logits(names["merged"]), ERROR)


@pytest.mark.slow
def test_trls_trainer(tmp_path):
    import datasets
    import trl

    plain = loaded_in_int4(tmp_path / "plain")
    rows = datasets.table.InMemoryTable.from_pydict({"input_ids": IDS.tolist()})
    trainer = trl.SFTTrainer(
        copy.deepcopy(plain),
        trl.SFTConfig(tmp_path, bf16=False, **TRAINING),
        train_dataset=datasets.Dataset(rows, fingerprint="rows"),
        processing_class=families.tokenizer(),
        peft_config=lora(init_lora_weights=True, **ALL_LINEAR),
    )
    trainer.train()
    assert_trained_the_experts(trainer, plain, tmp_path / "checkpoint-3")
