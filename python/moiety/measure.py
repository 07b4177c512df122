"""Random data, timings, and the roofline of this machine. It needs NumPy, and torch for a GPU."""

import math
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np

from moiety._arrays.numpy import numpy_dtype

Calls = Sequence[Callable[[], object]]

_TIMINGS = 5


class Machine(ABC):
    """An array library and a device."""

    xp: Any

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: str) -> Any: ...

    @abstractmethod
    def uniform(self, *shape: int) -> Any:
        """float32 values in [0, 1)."""

    @abstractmethod
    def cast(self, array: Any, dtype: str) -> Any:
        """It also brings a NumPy array to the device."""

    @abstractmethod
    def seconds(self, calls: Calls) -> float:
        """The time of one call: the median over several runs through them all, after one to warm up."""

    @abstractmethod
    def peak_product(self, dtype: str) -> tuple[int, str]:
        """The size and dtype of a dense product that reaches the library's peak rate for work in `dtype`."""

    def matrix(self, rows: int, columns: int, dtype: str, variance: float = 1) -> Any:
        return self.cast((self.uniform(rows, columns) - 0.5) * math.sqrt(12 * variance), dtype)

    def experts(self, count: int, n: int, k: int, dtype: str, column_major: bool = False) -> Any:
        """[count,n,k] weights that keep the variance of their input."""
        shape = (k, n) if column_major else (n, k)
        stacked = self.empty((count, *shape), dtype)
        for expert in range(count):
            stacked[expert] = self.matrix(*shape, dtype, 1 / k)
        return stacked.swapaxes(1, 2) if column_major else stacked


class Cpu(Machine):
    xp = np

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return np.empty(shape, numpy_dtype(dtype))

    def uniform(self, *shape: int) -> Any:
        return self._random.random(shape, np.float32)

    def cast(self, array: Any, dtype: str) -> Any:
        return array.astype(numpy_dtype(dtype))

    def seconds(self, calls: Calls) -> float:
        timings = []
        for _ in range(1 + _TIMINGS):
            start = time.perf_counter()
            for call in calls:
                call()
            timings.append(time.perf_counter() - start)
        return statistics.median(timings[1:]) / len(calls)

    def peak_product(self, dtype: str) -> tuple[int, str]:
        return 2048, "float32"  # NumPy has no fast product in 16 bits


class Gpu(Machine):
    """It makes `device` torch's current one."""

    def __init__(self, device: str = "cuda:0") -> None:
        self.xp = import_module("torch")
        self.xp.cuda.set_device(device)
        self._random = self.xp.Generator(device).manual_seed(0)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.xp.empty(shape, dtype=getattr(self.xp, dtype), device="cuda")

    def uniform(self, *shape: int) -> Any:
        return self.xp.rand(shape, generator=self._random, device="cuda")

    def cast(self, array: Any, dtype: str) -> Any:
        return self.xp.as_tensor(array, dtype=getattr(self.xp, dtype), device="cuda")

    def seconds(self, calls: Calls) -> float:
        """The calls are replayed as one CUDA graph, so the host's time does not count."""
        cuda = self.xp.cuda
        calls[0]()
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            for call in calls:
                call()
        marks = [cuda.Event(enable_timing=True) for _ in range(1 + _TIMINGS)]
        for mark in marks:
            graph.replay()
            mark.record()
        cuda.synchronize()
        milliseconds: float = statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))
        return milliseconds / 1e3 / len(calls)

    def peak_product(self, dtype: str) -> tuple[int, str]:
        return 8192, dtype


@dataclass(frozen=True)
class Work:
    flops: float
    bytes: float

    @classmethod
    def of_layer(cls, x: Any, w1: Any, w2: Any, ids: Any) -> "Work":
        """At the least, each chosen expert's weights, the input and the output cross the bus once."""
        expert_values = math.prod(w1.shape[1:]) + math.prod(w2.shape[1:])
        chosen = len(set(ids.flatten().tolist()))
        return cls(
            flops=2 * math.prod(ids.shape) * expert_values,
            bytes=chosen * (w1.nbytes + w2.nbytes) / w1.shape[0] + 2 * x.nbytes,
        )


@dataclass(frozen=True)
class Roofline:
    """What the array library's dense products reach."""

    bytes_per_second: float
    flops_per_second: float
    dtype: str  # of the arithmetic

    @classmethod
    def measure(cls, machine: Machine, dtype: str) -> "Roofline":
        # A matrix-vector product reads its matrix once, on every core. At 1 GiB, no cache holds it.
        matrix, vector = machine.uniform(16384, 16384), machine.uniform(16384)
        bandwidth = int(matrix.nbytes) / machine.seconds([lambda: matrix @ vector])
        size, dtype = machine.peak_product(dtype)
        a, b = (machine.matrix(size, size, dtype) for _ in range(2))
        return cls(bandwidth, 2 * size**3 / machine.seconds([lambda: a @ b.T]), dtype)

    def floor(self, work: Work) -> tuple[float, str]:
        """The least seconds that the work can take, and whether "memory" or "arithmetic" decides them."""
        return max(
            (work.bytes / self.bytes_per_second, "memory"), (work.flops / self.flops_per_second, "arithmetic")
        )

    def __str__(self) -> str:
        read, dense = self.bytes_per_second / 1e9, self.flops_per_second / 1e9
        return f"{read:,.0f} GB/s read, {dense:,.0f} GFLOP/s dense {self.dtype}"
