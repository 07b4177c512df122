"""One of two ranks of vLLM. test_vllm.py gives it a folder of checkpoints, and what they should compute."""

import os
import sys
from pathlib import Path

import loading
import models
import torch
from support.compare import assert_close
from vllm.distributed import destroy_model_parallel, tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context

folder = Path(sys.argv[1])
expected = torch.load(folder / "expected.pt")
engines = []  # one that is freed ends the process groups

for by_experts in (False, True):
    ranks = {
        "tensor_parallel_size": 2,
        "enable_expert_parallel": by_experts,
        "distributed_executor_backend": "external_launcher",
    }
    for format, (batch, values) in expected["calls"].items():
        loaded = loading.Loaded(folder / format, **ranks)
        assert loaded.layer.local_num_experts == (2 if by_experts else 4)
        assert_close(tensor_model_parallel_all_reduce(loaded.experts(*batch)), values, roundings=3)
    engines.append(
        loading.LLM(**models.arguments(folder / "whole", dtype="float32", **loading.EAGER | ranks))
    )
    assert models.tokens(engines[-1]) == expected["tokens"]
    settings = loading.EAGER | models.LORA | ranks
    engines.append(loading.LLM(**models.arguments(folder / "base", dtype="float32", **settings)))
    assert models.tokens(engines[-1], models.request(1, folder / "adapter")) == expected["adapted"]

# Each rank has tokens of its own, which vLLM's dispatcher gathers and scatters.
destroy_model_parallel()
batch, values = expected["calls"]["awq"]
own = slice(4) if os.environ["RANK"] == "0" else slice(4, None)
loaded = loading.Loaded(folder / "awq", **ranks | {"tensor_parallel_size": 1, "data_parallel_size": 2})
assert loaded.layer.local_num_experts == 2
with (
    loaded.running(len(values[own]), num_tokens_across_dp=torch.tensor([4, len(values) - 4])),
    get_forward_context().dp_metadata.sp_local_sizes(1),
):
    assert_close(loaded.experts(*(each[own] for each in batch)), values[own], roundings=3)
print("agreed")
