"""Checkpoint folders that the tests write: a dense layer 0, and three experts in layer 1."""

import json

import torch
from safetensors.torch import save_file

from support.arrays import BF16
from support.checkpoints import E

HIDDEN, WIDTH = 256, 128
BLOCK = "model.layers.1.mlp."
SHAPES = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
CONFIG = {
    "model_type": "qwen3_moe",
    "num_experts": E,
    "num_experts_per_tok": 2,
    "hidden_size": HIDDEN,
    "moe_intermediate_size": WIDTH,
    "norm_topk_prob": True,
    "torch_dtype": "bfloat16",
}
INDEX = "model.safetensors.index.json"


def random(*shape):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(BF16)


def others():
    return {"model.layers.0.mlp.up_proj.weight": random(8, HIDDEN), BLOCK + "gate.weight": random(E, HIDDEN)}


def per_expert(projection, stacks):
    return {
        f"{BLOCK}experts.{expert}.{projection}.{part}": stack[expert]
        for part, stack in stacks.items()
        for expert in range(E)
    }


def plain():
    tensors = others()
    for projection, shape in SHAPES.items():
        tensors |= per_expert(projection, {"weight": random(E, *shape)})
    return tensors


def shard(number):
    return f"model-{number:05}-of-{E + 2:05}.safetensors"


def write(folder, tensors, *, sharded=False, **config):
    """Shard 1 has the dense layer, 2 the router, and each later one an expert."""
    (folder / "config.json").write_text(json.dumps(CONFIG | config))

    def file(name):
        if not sharded:
            return "model.safetensors"
        return shard(3 + int(name.split(".")[5]) if ".experts." in name else 1 + name.startswith(BLOCK))

    places = {name: file(name) for name in tensors}
    for each in set(places.values()):
        own = {name: tensors[name].contiguous().clone() for name in places if places[name] == each}
        save_file(own, folder / each)
    if sharded:
        (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder
