"""What four ranks do with examples/sharded_training.py."""

import runpy
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh

import moiety
from support.manual import ROOT

STEPS, PAUSE = 8, 3


def gradients(example, mesh):
    """Pairs for each parameter: sharded, and of one process with all ranks' tokens."""
    sharded, alone = example.build(), example.build()
    example.shard(sharded, mesh, torch.float32)
    example.loss_of(sharded, *example.batch(0, dist.get_rank())).backward()

    def whole_layer(experts, x, ids, weights):
        return moiety.fused_moe(x, experts.w1, experts.w2, ids, weights)

    for block in alone[: example.LAYERS]:
        block.experts.forward = partial(whole_layer, block.experts)
    batches = [example.batch(0, rank) for rank in range(mesh.size())]
    example.loss_of(alone, *map(torch.cat, zip(*batches, strict=True))).backward()
    return [
        (a.grad.full_tensor(), b.grad) for a, b in zip(sharded.parameters(), alone.parameters(), strict=True)
    ]


def run(folder):
    """It leaves two checkpoints as files: `straight.pt`, and `resumed.pt` of a run that paused."""
    example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples/sharded_training.py")))
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
    only_experts = init_device_mesh("cpu", (1, 4), mesh_dim_names=("dp", "ep"))
    found = {
        "gradients": gradients(example, mesh) + gradients(example, only_experts),
        "straight": example.train(mesh, STEPS, folder / "straight"),
        "resumed": [example.train(mesh, steps, folder / "resumed") for steps in (PAUSE, STEPS)],
    }
    if dist.get_rank() == 0:
        for name in ("straight", "resumed"):
            dcp_to_torch_save(folder / name, folder / f"{name}.pt")
    return found
