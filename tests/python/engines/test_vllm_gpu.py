"""vLLM's life cycle on a GPU, under CUDA graphs. Each engine has a process of its own."""

import json
from contextlib import contextmanager

import models
import pytest
import torch
import transformers
from support import stored
from vllm import LLM

pytestmark = pytest.mark.gpu
every_kind_of_memory = pytest.mark.parametrize("format", ["plain", "fp8-block", "w4a16"])
SETTINGS = {
    "attention_backend": "TRITON_ATTN",
    "kernel_config": {"enable_jit_warmup": False},  # of vLLM's own kernels, most of which no test needs
}
GRAPHS = {"cudagraph_capture_sizes": [1, 2, 4, 8]}
ONLY_GRAPHS = GRAPHS | {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
# In nats. On a CPU, rounding gives errors under 0.01, and the wrong experts give over 0.15.
LIMIT = 0.05


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """Those that have been compiled."""
    monkeypatch.setenv("MOIETY_SERVE", "1")
    monkeypatch.setenv("MOIETY_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    return lambda: {path for path in (tmp_path / "kernels").rglob("*") if path.is_file()}


@contextmanager
def engine_on(folder, compiled=True, **settings):
    """torch.compile takes half of an engine's start, and sees every format as the same opaque operator."""
    settings |= SETTINGS | {"compilation_config": GRAPHS if compiled else ONLY_GRAPHS}
    engine = LLM(**models.arguments(folder, **settings))
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()


def saved(folder, format):
    """Returns transformers' model with the same values, in float32. Only the experts differ between calls."""
    experts = stored.experts(format)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        tensors = models.save_with(folder, experts, stored.FORMATS[format].config)
    settings = json.loads((folder / "config.json").read_text())
    settings.pop("quantization_config", None)
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**settings)).float().eval()
    model.set_experts_implementation("eager")
    others = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    stacked = {
        f"{models.BLOCK}experts.gate_up_proj": experts.w1,
        f"{models.BLOCK}experts.down_proj": experts.w2,
    }
    model.load_state_dict(others | stacked)
    return model


def answers(engine, prompts=models.PROMPTS, adapters=None):
    """For each prompt, its next tokens with their log-probabilities."""
    return [
        [(token, step[token].logprob) for token, step in zip(output.token_ids, output.logprobs, strict=True)]
        for output in models.generate(engine, prompts, adapters, logprobs=0)
    ]


def one_by_one(engine):
    """The scheduler cannot then batch them in another way."""
    return [answer for prompt in models.PROMPTS for answer in answers(engine, [prompt])]


@torch.no_grad()
def error(found, model):
    """The median, since a token at a tie may take other experts."""
    errors = []
    for prompt, answer in zip(models.PROMPTS, found, strict=True):
        tokens, values = (torch.tensor(each) for each in zip(*answer, strict=True))
        logits = model(torch.cat([torch.tensor(prompt), tokens])[None]).logits[0, len(prompt) - 1 : -1]
        errors.append(logits.log_softmax(1).gather(1, tokens[:, None])[:, 0] - values)
    return float(torch.cat(errors).abs().median())


def reload(engine, folder):
    engine.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})


@every_kind_of_memory
def test_graphs_follow_a_reload_and_a_sleep_and_no_request_compiles(format, kernels, tmp_path):
    first, second = (saved(tmp_path / name, format) for name in ("first", "second"))
    with engine_on(tmp_path / "first", compiled=format == "w4a16", enable_sleep_mode=True) as engine:
        at_start, before = kernels(), one_by_one(engine)
        assert error(before, first) < LIMIT < error(before, second)
        assert error(answers(engine), first) < LIMIT
        assert kernels() == at_start != set()

        engine.sleep(level=1)
        engine.wake_up()
        assert one_by_one(engine) == before

        reload(engine, tmp_path / "second")
        assert error(answers(engine), second) < LIMIT

        engine.sleep(level=2)
        engine.wake_up(tags=["weights"])
        reload(engine, tmp_path / "first")
        engine.wake_up()
        assert one_by_one(engine) == before


@every_kind_of_memory
def test_a_prompts_bits_do_not_depend_on_its_batch(format, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model = saved(tmp_path / "model", format)
    with engine_on(tmp_path / "model", compiled=False) as engine:
        alone = one_by_one(engine)
        assert answers(engine, models.PROMPTS * 2) == alone * 2
    assert error(alone, model) < LIMIT
    assert kernels()


def test_the_shared_expert_is_in_the_graphs(kernels, tmp_path):
    model = models.save(tmp_path / "model", "qwen2_moe")
    with engine_on(tmp_path / "model", dtype="bfloat16") as engine:
        at_start, found = kernels(), one_by_one(engine)
    assert kernels() == at_start != set()
    assert error(found, model) < LIMIT
    for layer in model.model.layers:
        layer.mlp.shared_expert.down_proj.weight.data.zero_()
    assert error(found, model) > LIMIT


def test_graphs_follow_each_requests_adapter(kernels, tmp_path):
    model = models.save(tmp_path / "model", "qwen3_moe", num_hidden_layers=1)
    adapted = models.adapted(tmp_path / "adapter", model, 4)
    with engine_on(tmp_path / "model", dtype="bfloat16", **models.LORA) as engine:
        at_start = kernels()
        found = answers(engine, adapters=models.request(1, tmp_path / "adapter"))
        assert error(found, adapted) < LIMIT < error(found, model)
        assert error(answers(engine), model) < LIMIT
    assert kernels() == at_start != set()
