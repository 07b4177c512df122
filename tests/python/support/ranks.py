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
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import moiety
import moiety.distributed
from support import sharded_training
from support.formats import mxfp8_values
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
    "and_so_saves_nothing": Case(ids=(0, 2), trained=OF_TOKENS, way="checkpointed_parts"),
    "an_empty_result_gets_no_gradient": Case(tokens=(9, 0), way="undefined"),
}
MODES = {
    "exact": {},
    "exact_in_chunks": {"chunks": 3},
    "bounded": {"max_tokens": 64},
    "bounded_in_chunks": {"max_tokens": 64, "chunks": 3},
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


def in_parts(x, ids, weights, num_experts, group, max_tokens=None, chunks=None, **experts):
    here = moiety.distributed.dispatch(x, ids, weights, num_experts, group=group, max_tokens=max_tokens)
    if (here.ids < 0).all():
        return moiety.distributed.combine(x.new_empty(here.x.shape), here)
    layer = moiety.MoE(**experts, top_k=ids.shape[1], first_expert=here.first_expert, num_experts=num_experts)
    return moiety.distributed.combine(layer(here.x, ids=here.ids, weights=here.weights), here)


class NoGradientIfEmpty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out):
        return out.clone()

    @staticmethod
    def backward(ctx, dout):
        return dout if len(dout) else None


WAYS = {
    "fused": moiety.distributed.fused_moe,
    "parts": in_parts,
    "checkpointed": partial(checkpoint, moiety.distributed.fused_moe, use_reentrant=False),
    "checkpointed_parts": partial(checkpoint, in_parts, use_reentrant=False),
    "undefined": lambda **call: NoGradientIfEmpty.apply(moiety.distributed.fused_moe(**call)),
}


def share(case, device, group=None):
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    own = moiety.distributed.own_experts(case.experts, group)
    return {
        name: (values[own] if name in OF_EXPERTS else values.split(counts(case, ranks))[rank])
        .to(device, copy=True)
        .requires_grad_(name in case.trained)
        for name, values in whole(case, ranks).items()
    }


def both_passes(layer, call, **settings):
    """The result, and the gradient of each value that requires one."""
    call = {name: v.detach().requires_grad_(v.requires_grad) for name, v in call.items()}
    dout = call.pop("dout")
    out = layer(**call, **settings)
    if out.requires_grad:
        out.backward(dout)
    found = {"out": out} | {name: v.grad for name, v in call.items() if v.requires_grad}
    return {name: values.detach().cpu() for name, values in found.items()}


def run(case, device, group=None, **mode):
    call = share(case, device, group)
    found = both_passes(WAYS[case.way], call, num_experts=case.experts, group=group, **mode)
    assert torch._C._distributed_c10d._get_work_registry_size() == 0, "nothing waited for an exchange"
    with torch.no_grad():
        tokens = call["x"], call["ids"], call["weights"], case.experts
        here = moiety.distributed.dispatch(*tokens, group=group, max_tokens=mode.get("max_tokens"))
    is_padding = (here.ids == -1).all(1)
    assert not here.x[is_padding].any() and not here.weights[is_padding].any()
    return found | {"received": here.x[~is_padding].cpu()}


def in_fp8(device):
    """Pairs: with `fp8_rows`, and without it from an x and a dout that are already rounded."""
    pairs = []
    for mode, dtype in zip(MODES.values(), (torch.float32, torch.bfloat16) * 2, strict=True):
        call = share(Case(tokens=(37, 0, 64, 20), dtype=dtype), device)
        rounded = {name: mxfp8_values(call[name].detach().cpu()).to(device, dtype) for name in ("x", "dout")}
        rounded["x"].requires_grad_()
        layer = partial(moiety.distributed.fused_moe, num_experts=8, **mode)
        pairs.append((both_passes(layer, call, fp8_rows=True), both_passes(layer, call | rounded)))
    return pairs


def at_the_bound(device, chunks):
    """With room to spare, with just the capacity that this reported, and with one less."""
    call, needed = share(Case(), device), torch.zeros((), dtype=torch.int32, device=device)
    layer = partial(moiety.distributed.fused_moe, num_experts=8, max_tokens=64, chunks=chunks)
    found = {"ample": both_passes(layer, call, needed_capacity=needed), "needed": needed.item()}
    found["just"] = both_passes(layer, call, capacity=found["needed"])
    found["short"] = both_passes(layer, call, capacity=found["needed"] - 1, needed_capacity=needed.zero_())
    found["needed_when_short"] = needed.item()
    if device == "cpu":  # a GPU's assertion ends the process
        found["error"] = message_of(both_passes, layer, call, capacity=found["needed"] - 1)
    return found


def message_of(function, *arguments, **settings):
    try:
        function(*arguments, **settings)
    except (RuntimeError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return ""


def compiled():
    """A pair: whole graphs of both passes, and eager. One rank has no tokens, and so another graph."""
    call = share(Case(tokens=(37, 0)), "cpu")
    layer = partial(moiety.distributed.fused_moe, num_experts=8, max_tokens=64, chunks=2)
    return [both_passes(f, call) for f in (torch.compile(layer, backend="aot_eager", fullgraph=True), layer)]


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
        "chunks": {"chunks": 2} if is_last else {},
        "fp8_rows": {"fp8_rows": is_last},
    }
    if device == "cpu":  # a GPU's assertion ends the process
        bounded = {name: changes[name] for name in ("width", "grad", "chunks")}
        bounded |= {
            "max_tokens": {"max_tokens": 64 + is_last},
            "capacity": {"capacity": 60} if is_last else {},
        }
        changes |= {f"bounded_{name}": {"max_tokens": 64} | change for name, change in bounded.items()}
    messages = {
        name: message_of(moiety.distributed.fused_moe, **call | change) for name, change in changes.items()
    }
    here = moiety.distributed.dispatch(frozen["x"], call["ids"], frozen["weights"], 8)
    y = here.x.bfloat16()
    for name, odd in {
        "y_width": y[:, :32],
        "y_dtype": y.half(),
        "y_grad": y.clone().requires_grad_(),
    }.items():
        if device == "cpu":
            messages[name] = message_of(moiety.distributed.combine, odd if is_last else y, here)
    if device == "cpu":
        here = moiety.distributed.dispatch(frozen["x"], call["ids"], frozen["weights"], 8, max_tokens=64)
        messages["bounded_y_width"] = message_of(moiety.distributed.combine, here.x[:, int(is_last) :], here)
    return messages


def main(rank, ranks, folder, backend, device):
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    store = dist.FileStore(str(folder / f"store-{ranks}"), ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    found = {"refusals": refusals(device)} if ranks > 1 else {}
    for mode, settings in MODES.items():
        found[mode] = {
            name: [run(case, device, **settings) for _ in range(2)] for name, case in CASES.items()
        }
    found |= {"fp8": in_fp8(device), "bound": [at_the_bound(device, chunks) for chunks in (1, 3)]}
    if device == "cpu":
        found["manual"] = manual()
    if device == "cpu" and ranks == 2:
        found["compiled"] = compiled()
    if device == "cpu" and ranks == 4:
        found["training"] = sharded_training.run(folder)
    if ranks == 4:
        pairs = [dist.new_group(members) for members in ([0, 2], [1, 3])]
        found["pair"] = run(Case(), device, pairs[rank % 2], **MODES["bounded_in_chunks"])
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
