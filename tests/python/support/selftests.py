"""`moiety selftest` on a simulated B200: the program of its process, and that of its children.

Compiling is what takes the time. So a child has one case and one tactic, and times one tiny layer.
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from moiety import _native
from moiety._cli import cases, checks, child, main
from support import simulator

CHILD = "from support.selftests import serve; serve()"


def start_card():
    return simulator.start("B200", 4, l2_bytes=4096, memory_bytes_per_second=1e9)  # little to flush


def command(*arguments, program=CHILD):
    """Prints the exit status after the command's own output."""
    start_card()
    child._PROGRAM = program
    print(main(arguments))


def without_products(ptx):
    """The family's kernels still end, but with sums that nothing wrote."""
    return "\n".join(line for line in ptx.splitlines() if "tcgen05.mma" not in line)


def sped_up(time_family, *arguments):
    """On the mock driver everything takes equally long."""
    timing = json.loads(time_family(*arguments))
    for lap in timing["laps"]:
        lap["microseconds_with"] /= 2
    return json.dumps(timing)


def serve():
    from support import simulated_torch

    simulated_torch.install(start_card())
    on_card = simulated_torch.OnCard().__enter__  # each thread has its own modes
    checks.ThreadPoolExecutor = partial(ThreadPoolExecutor, initializer=on_card)
    checks._TIMED_LAYER = replace(checks._TIMED_LAYER, experts=2, top_k=1, hidden=128, intermediate=128)
    checks._TIMED_TOKENS, checks._TIMED_FORMATS = [16], [{"format": "mxfp8", "precision": "fp8"}]
    _native.time_family = partial(sped_up, _native.time_family)
    case, offered = cases._gemm("GEMM", "float16", 72, 136, plain=True), checks._Trial.tactics
    checks.cases, checks.family_cases = lambda: [case], list
    checks._Trial.tactics = lambda trial: offered(trial)[:1]
    if "WRONG" not in os.environ:
        return child.serve()
    with simulator.edited(without_products):
        return child.serve()
