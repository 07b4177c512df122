"""A model over two gloo processes. support/parallel_models.py is what each of them runs."""

import peft
import pytest
import torch
from safetensors.torch import load_file
from support import families
from support.compare import raises
from support.experts import FP32, assert_near
from support.parallel_models import RANKS, adapted, adapter_results, results
from support.ranks import python


@pytest.mark.slow
def test_transformers_parallelism_equals_one_process_and_bare_shards_are_refused(tmp_path):
    model = families.build("qwen3_moe")
    model.save_pretrained(tmp_path)
    python("-m", "support.parallel_models", tmp_path, CUDA_VISIBLE_DEVICES="")
    expected = results(model)
    model.zero_grad()
    with_adapter = adapter_results(model := adapted(model))
    saved = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert_near(saved, peft.get_peft_model_state_dict(model), 0)
    with raises(ValueError, "meta device|cpu_ram_efficient_loading"):
        model.to("meta")
    for rank in range(RANKS):
        found = torch.load(tmp_path / f"{rank}.pt")
        for name in ("tensor", "expert", "fsdp", "replicated"):
            assert_near(found[name], expected, 5 * FP32)
        for name in ("adapted layers", "adapted experts", "resumed"):
            assert_near(found[name], with_adapter, 5 * FP32)
        for name in ("by_expert", "by_row", "partial"):
            assert "gate_up_proj is a DTensor placed as" in found[name]
