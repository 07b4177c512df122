"""A model that vLLM's loader has loaded on the CPU, with no engine around it."""

import os
from contextlib import contextmanager

import models
import torch
import vllm_on_cpu  # noqa: F401
from support import stored
from vllm import LLM, EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model, reload

EAGER = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}


@contextmanager
def engine_on(folder, **settings):
    """Left to the collector, an engine would end the process groups of a later one."""
    engine = LLM(**models.arguments(folder, dtype="float32", **EAGER | settings))
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()


class Loaded:
    def __init__(self, folder, change=lambda config: None, **settings):
        self.config = EngineArgs(**models.arguments(folder, **EAGER | settings)).create_engine_config()
        change(self.config)
        rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        with set_current_vllm_config(self.config):
            init_distributed_environment(ranks, rank, f"file://{folder}/store", rank, "gloo")
            ensure_model_parallel_initialized(self.config.parallel_config.tensor_parallel_size, 1)
            self.model = get_model(vllm_config=self.config)
        self.mlp = self.model.model.layers[0].mlp
        self.layer = self.mlp.experts.routed_experts

    def running(self, tokens, **context):
        return set_forward_context(None, self.config, num_tokens=tokens, **context)

    def block(self, x, **context):
        """With its router, and summed over the ranks."""
        with torch.inference_mode(), self.running(len(x), **context):
            return self.mlp(x)

    @torch.inference_mode()
    def experts(self, x, ids, weights):
        return self.layer.quant_method.apply(self.layer, x, weights, ids)

    def reload(self, tensors):
        with set_current_vllm_config(self.config):
            reload.initialize_layerwise_reload(self.model)
            self.model.load_weights(sorted(tensors.items()))  # the order of a file
            reload.finalize_layerwise_reload(self.model, self.config.model_config)


def batch(tokens=9):
    return torch.randn(tokens, stored.HIDDEN).bfloat16(), *stored.routing(tokens)
