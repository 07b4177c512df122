"""The two ranks of test_transformers_parallel.py. Each saves what it got.

python -m support.parallel_models FOLDER
"""

import copy
import inspect
import os
import sys
from datetime import timedelta
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from transformers import Qwen3MoeForCausalLM
from transformers.distributed import DistributedConfig

import moiety.transformers

RANKS = 2
IDS = torch.arange(18).view(2, 9)


def whole(found):
    return {name: (a.full_tensor() if hasattr(a, "full_tensor") else a).detach() for name, a in found.items()}


def results(model):
    logits = model(IDS, use_cache=False).logits
    logits.square().mean().backward()
    experts = model.model.layers[0].mlp.experts
    found = {"logits": logits, "w2": experts.down_proj.grad, "x": model.model.embed_tokens.weight.grad}
    return whole(found)


def adapted(model):
    """With INT4 experts."""
    moiety.transformers.quantize_experts(model, "int4")
    torch.manual_seed(0)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    )


def adapter_results(model):
    logits = model(IDS, use_cache=False).logits
    logits.square().mean().backward()
    return whole(
        {"logits": logits} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    )


def save_and_resume(model, folder):
    """As Trainer does it, through accelerate."""
    options = state_dict.StateDictOptions(
        full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True, strict=False
    )
    gathered = state_dict.get_model_state_dict(model, options=options)
    if dist.get_rank() == 0:
        model.save_pretrained(folder, state_dict=gathered)
    gathered = copy.deepcopy(gathered)
    model.zero_grad()
    for parameter in model.parameters():
        parameter.detach().zero_()
    state_dict.set_model_state_dict(model, gathered, options=options)


def main(rank, folder):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS)}
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120))
    mesh = dist.init_device_mesh("cpu", (RANKS,))

    def load(**options):
        return Qwen3MoeForCausalLM.from_pretrained(folder, experts_implementation="moiety", **options)

    has_size = "ep_size" in inspect.signature(DistributedConfig).parameters
    ways = {"tensor": {}, "expert": {"ep_size": RANKS} if has_size else {"enable_expert_parallel": True}}
    found = {
        name: results(load(distributed_config=DistributedConfig(tp_size=RANKS, **settings)))
        for name, settings in ways.items()
    }
    found["fsdp"] = results(fully_shard(load(), mesh=mesh))
    for name, part in (("adapted layers", ""), ("adapted experts", "mlp.experts")):
        model = adapted(load())
        for layer in model.get_base_model().model.layers:
            fully_shard(layer.get_submodule(part), mesh=mesh)
        found[name] = adapter_results(fully_shard(model, mesh=mesh))
    save_and_resume(model, folder / "adapter")
    found["resumed"] = adapter_results(model)
    bare = {"replicated": Replicate(), "by_expert": Shard(0), "by_row": Shard(1), "partial": Partial()}
    for name, placement in bare.items():
        experts = (model := load()).model.layers[0].mlp.experts
        for key, w in list(experts.named_parameters()):
            setattr(experts, key, torch.nn.Parameter(distribute_tensor(w.detach(), mesh, [placement])))
        try:
            found[name] = results(model)
        except ValueError as error:
            found[name] = str(error)
    torch.save(found, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), RANKS, start_method="fork")
