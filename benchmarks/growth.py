"""Time and workspace at the usual size and at ten times the tokens or the experts, on a GPU or the CPU.

The experts are small, so that 4,096 of them fit, and so that what they cost besides arithmetic shows.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import moiety

TOP_K, REPEATS = 8, 3
SIZES = [(8192, 410), (81920, 410), (8192, 4096), (81920, 4096)]  # tokens and experts
SHAPES = {"cuda": (2048, 256), "cpu": (256, 64)}  # hidden size and width


def milliseconds(call: Callable[[], object], device: str) -> float:
    wait = getattr(torch, device).synchronize
    times = []
    for _ in range(1 + REPEATS):
        wait()
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def measure(tokens: int, experts: int, device: str) -> list[float]:
    hidden, width = SHAPES[device]
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
    x, logits = normal(tokens, hidden), normal(tokens, experts)
    w1, w2 = normal(experts, 2 * width, hidden) * hidden**-0.5, normal(experts, hidden, width) * width**-0.5
    route = partial(moiety.route, logits, TOP_K)
    layer = (x, w1, w2, *route())
    out, preactivation = moiety.fused_moe(*layer, return_preactivation=True)
    passes = (
        partial(moiety.fused_moe, *layer),
        partial(moiety.fused_moe_backward, out, *layer, preactivation=preactivation),
    )
    workspaces = [moiety.explain(call.func, *call.args, **call.keywords).workspace_bytes for call in passes]
    return [milliseconds(call, device) for call in (route, *passes)] + [size / 2**20 for size in workspaces]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print("{}: top-{}, hidden size {}, width {}\n".format(name, TOP_K, *SHAPES[device]))
    print("| Tokens | Experts | `route`, ms | Forward | Backward | Forward's workspace, MiB | Backward's |")
    print("|--:" * 7 + "|")
    for tokens, experts in SIZES:
        figures = " | ".join(f"{figure:,.2f}" for figure in measure(tokens, experts, device))
        print(f"| {tokens:,} | {experts:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
