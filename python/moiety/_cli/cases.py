"""The self-test's calls, and their results in plain float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from moiety._layer import MoE, SharedExpert
from moiety._operations import fused_moe, grouped_gemm
from moiety._quantized import quantize
from moiety.measure import Cpu

GROUPS = (5, 0, 77, 1, 530, 130)  # empty, within a tile, and over several
_UNUSED_ROWS = 3
FP8_ROUNDING = 16  # times bfloat16's
_FP32_ERROR = 2e-5  # of the sums, and of a GPU's approximate exponential


@dataclass(frozen=True)
class Fp8CopyOf:
    """An argument that only the device can make."""

    w: Any


@dataclass(frozen=True)
class Case:
    name: str
    operation: Callable[..., Any]  # MoE is made from all the arguments but x
    arguments: dict[str, Any]
    expected: Any  # one array, which is written to `out`; or a tuple, for a call that returns several
    roundings: int  # to `dtype`, at their worst, that the error may amount to
    every_tactic: bool  # or else the planner's choice alone: each one costs a compilation

    @property
    def dtype(self) -> Any:
        rows = self.arguments["dy" if "dy" in self.arguments else "x"]
        return rows.dtype if rows.itemsize > 1 else ml_dtypes.bfloat16

    @property
    def limit(self) -> float:
        return self.roundings * float(ml_dtypes.finfo(self.dtype).eps) / 2 + _FP32_ERROR

    def error(self, results: list[Any]) -> float:
        """The worst row's, in relative L2. A row that should be 0 must be exactly 0."""
        expected = self.expected if isinstance(self.expected, tuple) else (self.expected,)
        return float(np.max([_worst_row(*pair) for pair in zip(results, expected, strict=True)]))


def _worst_row(actual: Any, expected: Any) -> Any:
    expected = expected.astype(np.float64)
    difference = np.linalg.norm(actual.astype(np.float64) - expected, axis=-1)
    return (difference / np.maximum(np.linalg.norm(expected, axis=-1), 1e-100)).max()


def _linear(x: Any, w: Any, bias: Any, expert: int) -> Any:
    product = x.astype(np.float64) @ w[expert].astype(np.float64).T
    return product if bias is None else product + bias[expert].astype(np.float64)


def _swiglu(both: Any) -> Any:
    gate, up = np.split(both, 2, axis=1)
    return gate / (1 + np.exp(-gate)) * up


def _mixture(x: Any, w1: Any, w2: Any, ids: Any, weights: Any) -> Any:
    total = np.zeros(x.shape)
    for expert in np.unique(ids[ids >= 0]):
        y = _linear(_swiglu(_linear(x, w1, None, expert)), w2, None, expert)
        total += np.where(ids == expert, weights.astype(np.float64), 0).sum(1, keepdims=True) * y
    return total


def _gemm(name: str, dtype: str, n: int, k: int, *, plain: bool) -> Case:
    """A plain one has column-major weights and a bias; the other has separate weights and SwiGLU."""
    host, ends = Cpu(), np.cumsum(GROUPS, dtype=np.int32)
    x = host.matrix(ends[-1] + _UNUSED_ROWS, k, dtype)
    x[ends[-1] :] = np.nan
    w = host.experts(len(ends), n, k, dtype, column_major=plain)
    bias = host.matrix(len(ends), n, dtype) if plain else None
    groups = [_linear(rows, w, bias, expert) for expert, rows in enumerate(np.split(x, ends)[:-1])]
    sums = np.concatenate([*groups, np.zeros((_UNUSED_ROWS, n))])
    arguments = {"x": x, "offsets": ends} | (
        {"w": w, "bias": bias} if plain else {"w": list(w), "activation": "swiglu"}
    )
    return Case(name, grouped_gemm, arguments, sums if plain else _swiglu(sums), 1, every_tactic=True)


def _layer(name: str, dtype: str, tokens: int, *, every_tactic: bool) -> Case:
    host, experts, top_k, hidden, width = Cpu(), 6, 3, 328, 136
    x, weights = host.matrix(tokens, hidden, dtype), host.uniform(tokens, top_k)
    w1, w2 = host.experts(experts, 2 * width, hidden, dtype), host.experts(experts, hidden, width, dtype)
    ids = (host.uniform(tokens, top_k) * (experts + 1)).astype(np.int32) - 1  # some are absent, some repeated
    arguments = {"x": x, "w1": w1, "w2": w2, "ids": ids, "weights": weights}
    return Case(name, fused_moe, arguments, _mixture(x, w1, w2, ids, weights), 2, every_tactic)


def rows_in_fp8(host: Cpu, rows: int, columns: int, dtype: str) -> Any:
    """Quantizing them loses nothing: they are e4m3 values, and every block of 128 holds the largest."""
    codes = host.matrix(rows, columns, "float32", 128**2).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    codes[:, ::128] = 448
    return host.cast(codes / 128, dtype)


def _quantized_gemm(name: str, dtype: str, format: str, **recipe: Any) -> Case:
    """Tensor cores round the weights as well, or the sums of FP8."""
    host, ends, n, k = Cpu(), np.cumsum(GROUPS, dtype=np.int32), 544, 848
    x, w = (
        rows_in_fp8(host, ends[-1], k, dtype),
        quantize(host.experts(len(ends), n, k, dtype), format, **recipe),
    )
    values = w.dequantize()
    groups = [_linear(rows, values, None, expert) for expert, rows in enumerate(np.split(x, ends)[:-1])]
    arguments = {"x": x, "w": w, "offsets": ends, "activation": "swiglu"}
    return Case(name, grouped_gemm, arguments, _swiglu(np.concatenate(groups)), 2, every_tactic=True)


def _quantized_layer(name: str, format: str, tokens: int, roundings: int) -> Case:
    host, experts, top_k, hidden, width, dtype = Cpu(), 6, 3, 336, 144, "bfloat16"
    x, weights = rows_in_fp8(host, tokens, hidden, dtype), host.uniform(tokens, top_k)
    w1, w2 = (
        quantize(host.experts(experts, n, k, dtype), format)
        for n, k in [(2 * width, hidden), (hidden, width)]
    )
    ids = (host.uniform(tokens, top_k) * experts).astype(np.int32)
    arguments = {"x": x, "w1": w1, "w2": w2, "ids": ids, "weights": weights}
    expected = _mixture(x, w1.dequantize(), w2.dequantize(), ids, weights)
    return Case(name, fused_moe, arguments, expected, roundings, every_tactic=False)


def _routed(name: str, tokens: int) -> Case:
    """DeepSeek's router, keeping the better of two groups, and a gated shared expert."""
    host, experts, top_k, hidden, width, dtype = Cpu(), 40, 3, 328, 136, "float16"
    x, selection_bias = host.matrix(tokens, hidden, dtype), host.uniform(experts) / 4
    w1, w2 = (
        host.experts(experts + 1, 2 * width, hidden, dtype),
        host.experts(experts + 1, hidden, width, dtype),
    )
    router = host.experts(1, experts + 1, hidden, dtype)  # the last expert is the shared one
    scores = 1 / (1 + np.exp(-_linear(x, router, None, 0)))
    merits = (scores[:, :-1] + selection_bias).reshape(tokens, 2, -1)
    merits[np.arange(tokens), np.sort(merits)[..., -2:].sum(2).argmin(1)] = -np.inf
    ids = np.argsort(-merits.reshape(tokens, -1))[:, :top_k]
    weights = np.take_along_axis(scores, ids, 1)
    expected = _mixture(x, w1, w2, ids, weights / weights.sum(1, keepdims=True))
    expected += _mixture(x, w1, w2, np.full((tokens, 1), experts), scores[:, -1:])
    arguments = {
        "x": x,
        "w1": w1[:-1],
        "w2": w2[:-1],
        "shared": SharedExpert(w1[-1], w2[-1], gate=router[0, -1]),
    }
    arguments |= {"top_k": top_k, "score": "sigmoid", "groups": 2}
    arguments |= {"router_weight": router[0, :-1], "selection_bias": selection_bias}
    return Case(name, MoE, arguments, expected, 2, every_tactic=False)


def cases() -> list[Case]:
    """Most are float16, since the oldest cards have tensor cores for nothing else."""
    return [
        _gemm("GEMM, bfloat16, separate weights, SwiGLU", "bfloat16", 528, 840, plain=False),
        _gemm("GEMM, float16, column-major, bias", "float16", 264, 200, plain=True),
        _gemm("GEMM, float32, odd sizes", "float32", 203, 61, plain=True),
        _layer("layer, float16, 700 tokens", "float16", 700, every_tactic=True),
        _layer("layer, bfloat16, 3 tokens", "bfloat16", 3, every_tactic=False),
        _layer("layer, bfloat16, 4200 tokens", "bfloat16", 4200, every_tactic=False),
        _quantized_gemm("GEMM, bfloat16, FP8 in blocks", "bfloat16", "fp8_block"),
        _quantized_gemm("GEMM, float16, INT4 with zero points", "float16", "int4", zero_points=True),
        # Blackwell packs these three in an order of its own, and converts FP4 in another way for each dtype.
        _quantized_gemm("GEMM, bfloat16, MXFP4", "bfloat16", "mxfp4"),
        _quantized_gemm("GEMM, float16, NVFP4", "float16", "nvfp4"),
        _quantized_gemm("GEMM, float16, MXFP8", "float16", "mxfp8"),
        _quantized_layer("layer, FP8 in blocks, 700 tokens", "fp8_block", 700, FP8_ROUNDING),
        _quantized_layer("layer, MXFP4, 3 tokens", "mxfp4", 3, 2),
        _routed("router and shared expert, 2 tokens", 2),
        _routed("router and shared expert, 100 tokens", 100),
    ]
