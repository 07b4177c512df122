"""Looks into quantized models of transformers, and into their folders."""

import json

import torch
from safetensors.torch import load_file, save_file

from support import families
from support.checkpoints import E
from support.formats import same_bits

IDS = torch.arange(3, 21).view(2, 9)
WIDE = {"hidden_size": 256, "moe_intermediate_size": 128, "head_dim": 32, "num_local_experts": E}


@torch.no_grad()
def logits(model):
    return model(IDS.to(model.device), use_cache=False).logits


def stacks(model):
    """Every quantized projection, each up before its down."""
    held = (
        getattr(m, name, None)
        for m in families.experts_of(model)
        for name in ("gate_up_proj", "up_proj", "down_proj")
    )
    return [each.weights for each in held if hasattr(each, "weights")]


def assert_same_experts(model, other):
    pairs = list(zip(stacks(model), stacks(other), strict=True))
    assert pairs and all(same_bits(a.dequantize(), b.dequantize()) for a, b in pairs)


def tensors_in(folder):
    return {name: w.clone() for file in folder.glob("*.safetensors") for name, w in load_file(file).items()}


def settings_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def rewrite(folder, tensors, **config):
    save_file({name: w.contiguous().clone() for name, w in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
