"""The ranks of test_distributed.py. They meet through a file, run every case, and save what they got.

python -m support.ranks FOLDER BACKEND DEVICE RANKS...
"""

import importlib
import os
import re
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import moiety
import moiety.distributed
from support.process import PATIENCE

HERE = Path(__file__).parents[1]
HIDDEN, WIDTH = 64, 32
OF_TOKENS, OF_EXPERTS = ("x", "weights"), ("w1", "w2", "bias1", "bias2")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def python(*arguments, **environment):
    """What the program printed. If it hangs, its children end with it."""
    paths = [str(HERE), str(Path(moiety.__file__).parents[1]), *os.environ.get("PYTHONPATH", "").split(":")]
    paths = ":".join(os.path.abspath(path) for path in paths if path)
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | LOOPBACK | {"PYTHONPATH": paths} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            printed, errors = process.communicate(timeout=PATIENCE)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 0, errors
    return printed


class Case(NamedTuple):
    tokens: tuple[int, ...] = (37, 5, 64, 20)  # of each rank
    experts: int = 8
    top_k: int = 3
    ids: tuple[int, int] | None = None  # their range, if it is not all the experts
    dtype: torch.dtype = torch.float32
    trained: tuple[str, ...] = OF_TOKENS + OF_EXPERTS
    way: str = "fused"


CASES = {
    "plain": Case(),
    "bfloat16": Case(dtype=torch.bfloat16),
    "uneven_experts": Case(experts=7),
    "a_rank_has_no_experts": Case(experts=1),
    "top_1": Case(top_k=1),
    "a_rank_has_no_tokens": Case(tokens=(9, 0, 0, 30)),
    "a_rank_receives_none": Case(ids=(0, 2)),
    "a_rank_has_and_receives_none": Case(tokens=(0, 11, 3, 0), ids=(4, 6)),
    "no_tokens_at_all": Case(tokens=(0, 0, 0, 0)),
    "absent_experts": Case(ids=(-6, 14)),
    "only_experts_train": Case(trained=OF_EXPERTS),
    "only_the_router_trains": Case(trained=("weights",)),
    "inference": Case(trained=()),
    "checkpointed": Case(way="checkpointed"),
    "an_idle_rank_skips_its_layer": Case(ids=(0, 2), trained=OF_TOKENS, way="parts"),
}


def whole(case, ranks):
    """The layer and all ranks' tokens, and a gradient for its output."""
    torch.manual_seed(0)
    tokens = sum(counts(case, ranks))
    values = {
        "x": torch.randn(tokens, HIDDEN),
        "w1": torch.randn(case.experts, 2 * WIDTH, HIDDEN) * HIDDEN**-0.5,
        "w2": torch.randn(case.experts, HIDDEN, WIDTH) * WIDTH**-0.5,
        "bias1": torch.randn(case.experts, 2 * WIDTH),
        "bias2": torch.randn(case.experts, HIDDEN),
        "dout": torch.randn(tokens, HIDDEN),
    }
    ids = torch.randint(*case.ids or (0, case.experts), (tokens, case.top_k))
    ids[ids == 13] = 2**32 + 1  # 1 in 32 bits
    return {name: v.to(case.dtype) for name, v in values.items()} | {
        "ids": ids,
        "weights": torch.rand(ids.shape),
    }


def counts(case, ranks):
    return [case.tokens[rank % len(case.tokens)] for rank in range(ranks)]


def in_parts(x, ids, weights, num_experts, group, **experts):
    here = moiety.distributed.dispatch(x, ids, weights, num_experts, group=group)
    if len(here.x) == 0:
        return moiety.distributed.combine(x.new_empty(0, HIDDEN), here)
    layer = moiety.MoE(**experts, top_k=ids.shape[1], first_expert=here.first_expert, num_experts=num_experts)
    return moiety.distributed.combine(layer(here.x, ids=here.ids, weights=here.weights), here)


def checkpointed(**call):
    return checkpoint(moiety.distributed.fused_moe, **call, use_reentrant=False)


WAYS = {"fused": moiety.distributed.fused_moe, "parts": in_parts, "checkpointed": checkpointed}


def share(case, device, group=None):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    own = moiety.distributed.own_experts(case.experts, group)
    return {
        name: (values[own] if name in OF_EXPERTS else values.split(counts(case, ranks))[rank])
        .to(device, copy=True)
        .requires_grad_(name in case.trained)
        for name, values in whole(case, ranks).items()
    }


def run(case, device, group=None):
    call = share(case, device, group)
    dout = call.pop("dout")
    out = WAYS[case.way](**call, num_experts=case.experts, group=group)
    if case.trained:
        out.backward(dout)
    with torch.no_grad():
        here = moiety.distributed.dispatch(call["x"], call["ids"], call["weights"], case.experts, group=group)
    found = {"out": out, "received": here.x} | {name: call[name].grad for name in case.trained}
    return {name: values.detach().cpu() for name, values in found.items()}


def manual():
    """Each example of the manual, and the same in one process, with plain and with quantized weights."""
    text = (Path(__file__).parents[3] / "docs/distributed.md").read_text()
    layer, x = whole(Case(), dist.get_world_size()), share(Case(trained=()), "cpu")["x"]
    pairs = []
    for form in (torch.clone, lambda w: moiety.quantize(w, "int8")):
        w1, w2 = form(layer["w1"]), form(layer["w2"])
        names = {"x": x, "w1": w1, "w2": w2, "router": layer["bias2"], "top_k": 2, "num_experts": 8}
        for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(example, names)
            pairs.append((names.pop("out"), moiety.fused_moe(x, w1, w2, names["ids"], names["weights"])))
    return pairs


def refusals(device):
    """The message of each bad call. Where only the last rank's is odd, all must raise."""
    call = share(Case(), device) | {"num_experts": 8}
    del call["dout"]
    is_last = dist.get_rank() == dist.get_world_size() - 1
    frozen = {name: call[name].detach() for name in OF_TOKENS + OF_EXPERTS}
    changes = {
        "width": {"x": call["x"][:, :32]} if is_last else {},
        "dtype": {"x": call["x"].half()} if is_last else {},
        "grad": {"x": frozen["x"]} if is_last else {},
        "frozen": frozen if is_last else frozen | {"w1": call["w1"]},
        "experts": {"num_experts": 16},
        "shapes": {"ids": call["ids"][:, :2]},
        "ids": {"ids": call["ids"].float()},
        "option": {"first_expert": 0},
    }
    messages = {}
    for name, change in changes.items():
        try:
            moiety.distributed.fused_moe(**call | change)
        except (TypeError, ValueError) as error:
            messages[name] = str(error)
    here = moiety.distributed.dispatch(frozen["x"], call["ids"], frozen["weights"], 8)
    y = here.x.bfloat16()
    for name, odd in {
        "y_width": y[:, :32],
        "y_dtype": y.half(),
        "y_grad": y.clone().requires_grad_(),
    }.items():
        try:
            if not y.is_cuda:  # where the check is an assertion, which ends the process
                moiety.distributed.combine(odd if is_last else y, here)
        except ValueError as error:
            messages[name] = str(error)
    return messages


def main(rank, ranks, folder, backend, device):
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    store = dist.FileStore(str(folder / f"store-{ranks}"), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    found = {"refusals": refusals(device)} if ranks > 1 else {}
    found |= {name: [run(case, device) for _ in range(2)] for name, case in CASES.items()}
    if device == "cpu":
        found["manual"] = manual()
    if ranks == 4:
        pairs = [dist.new_group(members) for members in ([0, 2], [1, 3])]
        found["pair"] = run(Case(), device, pairs[rank % 2])
    torch.save(found, folder / f"{rank}-of-{ranks}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    folder, backend, device, *sizes = sys.argv[1:]
    if device == "cpu":  # the first operator imports it, which takes seconds: forks share this one
        importlib.import_module("torch._dynamo")
    for ranks in map(int, sizes):
        torch.multiprocessing.start_processes(
            main,
            (ranks, Path(folder), backend, device),
            ranks,
            start_method="fork" if device == "cpu" else "spawn",
        )
