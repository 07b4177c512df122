"""How fast quantized weights are imported, cut, joined and copied, and the memory that it takes.

The speed is the result's bytes over the time that the host waits. Extra memory is the peak of torch's
allocator above the inputs and the result, as a share of the result.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from moiety import QuantizedWeights

Call = Callable[[], QuantizedWeights]
GROUP = 128
REPEATS = 5


def checkpoints(
    e: int, n: int, k: int, device: str
) -> Iterator[tuple[str, Callable[..., Any], list[torch.Tensor]]]:
    """A name, an importer, and its stacked tensors."""

    def integers(
        *shape: int, low: int = 0, high: int = 120, dtype: torch.dtype = torch.uint8
    ) -> torch.Tensor:
        return torch.randint(low, high, (e, *shape), dtype=dtype, device=device)

    def words(*shape: int) -> torch.Tensor:
        return integers(*shape, high=2**31, dtype=torch.int32)

    def scales(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
        return torch.rand(e, *shape, device=device).to(dtype)

    w, e4m3, groups = QuantizedWeights, torch.float8_e4m3fn, k // GROUP
    g_idx = (torch.arange(k, device=device) // GROUP).int().repeat(e, 1)
    shuffled = g_idx[:, torch.randperm(k)].contiguous()
    shape = torch.tensor([n, k], device=device).repeat(e, 1)
    yield (
        "fp8_block",
        w.from_fp8,
        [integers(n, k).view(e4m3), scales(n // 128, k // 128, dtype=torch.float32)],
    )
    yield "mxfp8", w.from_fp8, [integers(n, k).view(e4m3), integers(n, k // 32)]
    yield "gptq", w.from_gptq, [words(k // 8, n), words(groups, n // 8), scales(groups, n), g_idx]
    yield (
        "gptq, act-order",
        w.from_gptq,
        [words(k // 8, n), words(groups, n // 8), scales(groups, n), shuffled],
    )
    yield "awq", w.from_awq, [words(k, n // 8), words(groups, n // 8), scales(groups, n)]
    yield "compressed int4", w.from_compressed_tensors, [words(n, k // 8), scales(n, k // 32), shape]
    yield "mxfp4", w.from_mxfp4, [integers(n, k // 2), integers(n, k // 32)]
    yield (
        "nvfp4",
        w.from_nvfp4,
        [integers(n, k // 2), integers(n, k // 16).view(e4m3), scales(dtype=torch.float32)],
    )
    yield "int8", w.from_integers, [integers(n, k, dtype=torch.int8), scales(n)]
    yield (
        "int4",
        partial(w.from_integers, bits=4),
        [integers(n, k, high=8, dtype=torch.int8), scales(n, groups)],
    )


def calls(importer: Callable[..., Any], tensors: list[torch.Tensor]) -> dict[str, Call]:
    lists = [[matrix.clone() for matrix in tensor] for tensor in tensors]
    w = importer(*tensors)
    experts, other = [w[expert] for expert in range(len(w))], w.clone()
    return {
        "stacked": partial(importer, *tensors),
        "list": partial(importer, *lists),
        "cut rows": partial(w.shard, 1, (1, 2), "swiglu"),
        "cut columns": partial(w.shard, 2, (1, 2)),
        "join rows": partial(QuantizedWeights.concatenate, [w, other], 1),
        "join experts": partial(QuantizedWeights.concatenate, experts),
        "copy_": partial(other.copy_, w),
    }


def measure(call: Call, on_gpu: bool) -> str:
    size, seconds, extra = call().nbytes, [], 0
    for _ in range(REPEATS):
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        result = call()
        if on_gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
        if on_gpu:
            extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del result
    speed = size / sorted(seconds)[REPEATS // 2] / 1e9
    return f"{speed:.0f} ({extra / size:.1%})" if on_gpu else f"{speed:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=(128, 1536, 2048), metavar=("E", "N", "K"))
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    on_gpu = options.device != "cpu"
    print(
        f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, {list(options.shape)}: GB/s (extra memory)\n"
    )
    experts, rows, columns = options.shape
    for index, (name, importer, tensors) in enumerate(checkpoints(experts, rows, columns, options.device)):
        timed = calls(importer, tensors)
        if index == 0:
            print(" " * 16, *(f"{title:>13}" for title in timed))
        print(f"{name:16}", *(f"{measure(call, on_gpu):>13}" for call in timed.values()), flush=True)


if __name__ == "__main__":
    main()
