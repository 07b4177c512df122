"""What autograd costs the host: calls on the CPU that are too small for their arithmetic to count."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

import moiety

WARM_UP, CALLS = 100, 1000


def microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(WARM_UP + CALLS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[WARM_UP:])


def report(name: str, function: Callable[..., Tensor], *arguments: object) -> None:
    leaves = [array for array in arguments if isinstance(array, Tensor) and array.requires_grad]
    dout = torch.ones_like(function(*arguments))
    with torch.no_grad():
        unrecorded = microseconds(lambda: function(*arguments))
    forward = microseconds(lambda: function(*arguments))
    both = microseconds(lambda: torch.autograd.grad(function(*arguments), leaves, dout))
    print(f"| {name} | {unrecorded:.0f} | {forward:.0f} | {both:.0f} |")


def main() -> None:
    x, w1, w2, weights = (
        torch.randn(shape, requires_grad=True) for shape in ((2, 16), (2, 16, 16), (2, 16, 8), (2, 1))
    )
    print("| Microseconds | No gradient | Forward | Forward and backward |\n|---|--:|--:|--:|")
    report("`fused_moe`", moiety.fused_moe, x, w1, w2, torch.tensor([[0], [1]]), weights)
    report("`grouped_gemm`", moiety.grouped_gemm, x, w1, torch.tensor([1, 2]))
    report("`route`", lambda logits: moiety.route(logits, 2)[1], x)
    report("torch's `linear`", torch.nn.functional.linear, x, w1[0].detach().requires_grad_())


if __name__ == "__main__":
    main()
