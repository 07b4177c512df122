"""What the tests of PEFT's adapters share."""

import peft
import torch
from torch.nn.utils import parametrize

from moiety import _dispatch
from moiety.transformers import MoietyConfig, from_pretrained
from support import families
from support.experts import FP32

IDS = torch.arange(3, 21).view(2, 9)
ERROR = 10 * FP32  # of a whole model
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
ALL_LINEAR = {"target_modules": "all-linear", "target_parameters": None}


def lora(**settings):
    """Neither of its factors starts as zeros."""
    usual = {"r": 4, "lora_alpha": 6, "target_modules": [], "target_parameters": BOTH}
    return peft.LoraConfig(**usual | {"init_lora_weights": False} | settings)


@torch.no_grad()
def logits(model):
    return model(IDS, use_cache=False).logits


def watch_calls(monkeypatch):
    """The names of the operations that ran. PEFT may not form the weights of Moiety's experts."""
    names, call, register = [], _dispatch.call, parametrize.register_parametrization

    def checked(module, name, *more):
        is_ours = hasattr(module, "config") and module.config._experts_implementation == "moiety"
        assert getattr(module, name).ndim < 3 or not is_ours
        return register(module, name, *more)

    monkeypatch.setattr(_dispatch, "call", lambda name, *more: names.append(name) or call(name, *more))
    monkeypatch.setattr(parametrize, "register_parametrization", checked)
    return names


def loaded_in_int4(folder):
    families.build("qwen3_moe").save_pretrained(folder)
    return from_pretrained(folder, quantization_config=MoietyConfig("int4", group_size=32))
