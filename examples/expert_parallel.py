"""Train one MoE layer whose experts are spread over the ranks, to imitate a fixed random function.

    torchrun --standalone --nproc-per-node 2 examples/expert_parallel.py

It uses NCCL if there is a GPU for each process, and otherwise gloo on the CPU.
"""

import argparse
import os

import torch
import torch.distributed as dist

import moiety
import moiety.distributed

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 16, 2, 64, 64


def parameter(values: torch.Tensor, device: torch.device) -> torch.nn.Parameter:
    return torch.nn.Parameter((values * values.shape[-1] ** -0.5).to(device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=512, help="on each rank")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, such as: torchrun --standalone --nproc-per-node 2 FILE")

    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # every rank has the same router and task
    own = moiety.distributed.own_experts(EXPERTS)
    router = parameter(torch.randn(EXPERTS, HIDDEN), device)
    w1 = parameter(torch.randn(EXPERTS, 2 * INTERMEDIATE, HIDDEN)[own], device)
    w2 = parameter(torch.randn(EXPERTS, HIDDEN, INTERMEDIATE)[own], device)
    task = torch.randn(HIDDEN, HIDDEN).to(device) * HIDDEN**-0.5
    optimizer = torch.optim.Adam([router, w1, w2], lr=1e-2)
    torch.manual_seed(1 + rank)  # and its own tokens

    for step in range(options.steps):
        x = torch.randn(options.tokens, HIDDEN, device=device)
        ids, weights = moiety.route(x @ router.T, TOP_K)
        with torch.autocast(device.type, torch.bfloat16):
            out = moiety.distributed.fused_moe(x, w1, w2, ids, weights, EXPERTS)
        loss = (out - (x @ task).tanh()).square().mean() / ranks  # this rank's share of the mean
        optimizer.zero_grad()
        loss.backward()
        dist.all_reduce(router.grad)  # the experts' gradients already cover every rank's tokens
        optimizer.step()

        if step % 20 == 0 or step == options.steps - 1:
            total = loss.detach().clone()
            dist.all_reduce(total)
            if rank == 0:
                print(f"step {step} on {ranks} x {device.type}: loss {total.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
