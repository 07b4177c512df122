"""Train a small MoE model with expert parallelism and FSDP2, and resume it from a distributed checkpoint.

    torchrun --standalone --nproc-per-node 4 examples/sharded_training.py --checkpoint run

The ranks form a mesh. The experts are spread along its dimension "ep", and FSDP2 shards each rank's share
further along "dp". It shards the other parameters over all ranks. The model imitates a fixed random function.
It uses NCCL if there is a GPU for each process, and otherwise gloo on the CPU.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import moiety
import moiety.distributed

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE, LAYERS = 16, 2, 64, 64, 2
TOKENS = 256  # on each rank


class Experts(nn.Module):
    """A module of their own, since FSDP2 shards them over other ranks than the rest."""

    def __init__(self) -> None:
        super().__init__()
        self.w1 = nn.Parameter(torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN) * HIDDEN**-0.5)
        self.w2 = nn.Parameter(torch.randn(EXPERTS, HIDDEN, INTERMEDIATE) * INTERMEDIATE**-0.5)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return moiety.distributed.fused_moe(
            x, self.w1, self.w2, ids, weights, EXPERTS, max_tokens=TOKENS, chunks=2
        )


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, EXPERTS, bias=False)
        self.experts = Experts()

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        return x + self.experts(normed, *moiety.route(self.router(normed), TOP_K))


def build() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(LAYERS)), nn.Linear(HIDDEN, HIDDEN))


def shard(model: nn.Sequential, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """`dtype` is for the products. The parameters stay in float32."""
    everyone = init_device_mesh(mesh.device_type, (mesh.size(),))
    policy = MixedPrecisionPolicy(dtype, torch.float32)
    as_given = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)  # the routing weights
    for block in model[:LAYERS]:
        for name, values in block.experts.named_parameters():
            setattr(block.experts, name, nn.Parameter(distribute_tensor(values.data, mesh["ep"], [Shard(0)])))
        experts = fully_shard(block.experts, mesh=mesh["dp"], mp_policy=as_given)
        # FSDP2 averages their gradients over "dp", and they are still sums over "ep". In torch 2.11,
        # set_gradient_divide_factor would divide twice where "dp" has one rank.
        experts.set_all_reduce_hook(lambda gradients: gradients.div_(mesh["ep"].size()))
        fully_shard(block, mesh=everyone, mp_policy=policy)
    fully_shard(model, mesh=everyone, mp_policy=policy)


def batch(step: int, rank: int) -> tuple[Tensor, Tensor]:
    """It follows from the step, so a checkpoint needs no more than that of the data's state."""
    task = torch.randn(HIDDEN, HIDDEN, generator=torch.Generator().manual_seed(0)) * HIDDEN**-0.5
    own = torch.Generator().manual_seed(1 + step * dist.get_world_size() + rank)
    x = torch.randn(TOKENS, HIDDEN, generator=own)
    return x, (x @ task).tanh()


def loss_of(model: nn.Module, x: Tensor, target: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(x).float(), target)


def state_of(model: nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict[str, Any]:
    of_model, of_optimizer = get_state_dict(model, optimizer)
    return {"model": of_model, "optimizer": of_optimizer, "step": step}


def train(mesh: DeviceMesh, steps: int, checkpoint: Path | None) -> list[float]:
    """Up to that step, from the checkpoint if there is one, which it then replaces. It returns the losses."""
    model, first = build(), 0
    shard(model, mesh, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, foreach=False)  # they lie on two meshes
    if checkpoint is not None and (checkpoint / ".metadata").exists():
        state = state_of(model, optimizer, first)
        dcp.load(state, checkpoint_id=checkpoint)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        first = state["step"]

    losses = []
    for step in range(first, steps):
        loss = loss_of(model, *(values.to(mesh.device_type) for values in batch(step, dist.get_rank())))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / mesh.size())
        if dist.get_rank() == 0 and (step % 20 == 0 or step == steps - 1):
            print(f"step {step} on {mesh.size()} x {mesh.device_type}: loss {losses[-1]:.6f}", flush=True)

    if checkpoint is not None and losses:
        dcp.save(state_of(model, optimizer, steps), checkpoint_id=checkpoint)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=100, help="in all, with those of the checkpoint")
    parser.add_argument("--expert-ranks", type=int, default=2, help='the length of "ep"')
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from, and to save to at the end")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, such as: torchrun --standalone --nproc-per-node 4 FILE")
    ranks, expert_ranks = int(os.environ["WORLD_SIZE"]), options.expert_ranks
    if expert_ranks < 1 or ranks % expert_ranks or EXPERTS % ranks:
        parser.error(f"--expert-ranks must divide the {ranks} ranks, and they the {EXPERTS} experts")

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    shape = ranks // expert_ranks, expert_ranks
    mesh = init_device_mesh("cuda" if on_gpu else "cpu", shape, mesh_dim_names=("dp", "ep"))
    train(mesh, options.steps, options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
