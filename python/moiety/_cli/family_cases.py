"""What an unproven family must pass besides the usual cases: every epilogue and every kind of operand.

The CPU gives the results, in float32. It shares no main loop with a GPU.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from moiety._activation import Activation
from moiety._backward import fused_moe_backward
from moiety._cli.cases import FP8_ROUNDING, GROUPS, Case, Fp8CopyOf, rows_in_fp8
from moiety._gradients import grouped_dglu, grouped_wgrad
from moiety._lora import LoRA
from moiety._operations import batched_moe, fused_moe, grouped_gemm
from moiety._quantized import QuantizedWeights, quantize
from moiety._scales import quantize_mxfp8
from moiety.measure import Cpu

_FP4_ROUNDING = 64  # times bfloat16's
_ENDS = np.cumsum(GROUPS, dtype=np.int32)
_ROWS, _EXPERTS = int(_ENDS[-1]), len(GROUPS)
_N, _K = 576, 1184  # neither fills its last tile, and K goes round a ring of stages
_TOKENS, _TOP_K, _HIDDEN, _WIDTH = 700, 3, 384, 256


def _widened(value: Any) -> Any:
    if isinstance(value, QuantizedWeights):
        return value.dequantize()
    if isinstance(value, LoRA):
        return LoRA(*map(_widened, value))
    if isinstance(value, np.ndarray) and value.dtype.name in ("bfloat16", "float16", "float32"):
        return value.astype(np.float32)
    return value


def _case(
    name: str,
    operation: Callable[..., Any],
    roundings: int,
    *,
    every_tactic: bool = True,
    gpu_only: dict[str, Any] | None = None,
    **arguments: Any,
) -> Case:
    """`gpu_only` has the arguments that the reference goes without, or has in another form."""
    expected = operation(**{name: _widened(value) for name, value in arguments.items()})
    if isinstance(expected, tuple):
        expected = tuple(part for part in expected if part is not None)
    return Case(name, operation, arguments | (gpu_only or {}), expected, roundings, every_tactic)


def _epilogues(host: Cpu) -> Iterator[Case]:
    def operands(dtype: str, column_major: bool = False) -> dict[str, Any]:
        w = host.experts(_EXPERTS, _N, _K, dtype, column_major)
        return {"x": host.matrix(_ROWS, _K, dtype), "w": w, "offsets": _ENDS}

    yield _case("GEMM, bfloat16", grouped_gemm, 1, **operands("bfloat16"))
    yield _case(
        "GEMM, bfloat16, column-major, interleaved gates, bias",
        grouped_gemm,
        1,
        **operands("bfloat16", column_major=True),
        activation=Activation("swiglu", layout="interleaved"),
        bias=host.matrix(_EXPERTS, _N, "bfloat16"),
    )
    yield _case(
        "GEMM, float16, gates in runs of 32, preactivation",
        grouped_gemm,
        1,
        **operands("float16"),
        activation=Activation("geglu_tanh", layout="interleaved32"),
        return_preactivation=True,
    )
    yield _case(
        "GEMM, bfloat16, column-major, gates in runs of 32",
        grouped_gemm,
        1,
        **operands("bfloat16", column_major=True),
        activation=Activation("swiglu", layout="interleaved32"),
    )
    yield _case(
        "GEMM, float16, scaled, added to float32",
        grouped_gemm,
        1,
        **operands("float16"),
        alpha=host.uniform(_EXPERTS) + 1,
        row_bias=host.matrix(_ROWS, _N, "float16"),
        row_scale=host.uniform(_ROWS) + 1,
        out=host.matrix(_ROWS, _N, "float32"),
        accumulate=True,
    )


def _layer(host: Cpu) -> dict[str, Any]:
    return {
        "x": rows_in_fp8(host, _TOKENS, _HIDDEN, "bfloat16"),
        "w1": host.experts(_EXPERTS, 2 * _WIDTH, _HIDDEN, "bfloat16"),
        "w2": host.experts(_EXPERTS, _HIDDEN, _WIDTH, "bfloat16"),
        "ids": (host.uniform(_TOKENS, _TOP_K) * _EXPERTS).astype(np.int32),
        "weights": host.uniform(_TOKENS, _TOP_K),
    }


def _quantized(layer: dict[str, Any], format: str) -> dict[str, Any]:
    return layer | {name: quantize(layer[name], format) for name in ("w1", "w2")}


def _formats(host: Cpu) -> Iterator[Case]:
    def gemm(format: str, dtype: str = "bfloat16", **options: Any) -> Case:
        x, w = rows_in_fp8(host, _ROWS, _K, dtype), quantize(host.experts(_EXPERTS, _N, _K, dtype), format)
        name = ", ".join(["GEMM", dtype, format, *options])
        return _case(name, grouped_gemm, 2, x=x, w=w, offsets=_ENDS, gpu_only=options)

    yield from map(gemm, ["fp8_channel", "int8", "int4", "mxfp8", "mxfp4"])
    yield gemm("fp8", fast_accumulation=True)
    yield gemm("nvfp4", "float16")
    yield _case("layer, fp8_block", fused_moe, FP8_ROUNDING, **_quantized(_layer(host), "fp8_block"))
    yield _case(
        "layer, fp8, fast", fused_moe, FP8_ROUNDING, **_quantized(_layer(host), "fp8"), fast_accumulation=True
    )
    yield _case("layer, nvfp4", fused_moe, 3, **_quantized(_layer(host), "nvfp4"))


def _rows_in_fp4(host: Cpu, rows: int, columns: int) -> Any:
    """Block scales lose nothing of them: each 16 hold a 6, and each 32 have a power of two."""
    codes = host.matrix(rows, columns, "float32", 9).astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    codes[:, ::16] = 6
    scales = 2 ** -np.floor(4 * host.uniform(rows, columns // 32) + 1)
    return host.cast(codes * scales.repeat(32, axis=1), "bfloat16")


def _block_scaled(host: Cpu) -> Iterator[Case]:
    x, w = _rows_in_fp4(host, _ROWS, _K), host.experts(_EXPERTS, _N, _K, "bfloat16")
    layer = _layer(host) | {"x": _rows_in_fp4(host, _TOKENS, _HIDDEN)}
    for format, precision in [("mxfp8", "fp8"), ("mxfp4", "fp8"), ("mxfp4", "fp4"), ("nvfp4", "fp4")]:
        name, gemm = f"{format}, precision {precision}", {"x": x, "w": quantize(w, format), "offsets": _ENDS}
        allowed, roundings = {"precision": precision}, FP8_ROUNDING if precision == "fp8" else _FP4_ROUNDING
        yield _case(f"GEMM, {name}", grouped_gemm, 1, **gemm, gpu_only=allowed)
        yield _case(f"layer, {name}", fused_moe, roundings, **_quantized(layer, format), gpu_only=allowed)
    swizzled = dict(zip(("x", "x_scale"), quantize_mxfp8(x, _ENDS, swizzled=True), strict=True))
    gemm = {"x": x, "w": quantize(w, "mxfp8"), "offsets": _ENDS}
    yield _case("GEMM, mxfp8, swizzled scales", grouped_gemm, 1, **gemm, gpu_only=swizzled)


def _adapter(host: Cpu, n: int, k: int, count: int | None = None) -> LoRA:
    """With a count, it holds that many."""
    rank, outer = 24, (_EXPERTS,) if count is None else (count, _EXPERTS)
    a, b = (
        host.experts(math.prod(outer), *shape, "bfloat16").reshape(*outer, *shape)
        for shape in [(rank, k), (n, rank)]
    )
    return LoRA(a, b, 0.5)


def _adapted(host: Cpu) -> Iterator[Case]:
    """Each kind of main loop has its own way to add an adapter's product."""
    x, w = _rows_in_fp4(host, _ROWS, _K), host.experts(_EXPERTS, _N, _K, "bfloat16")
    gemm = {"x": x, "offsets": _ENDS, "lora": _adapter(host, _N, _K)}
    yield _case("GEMM, int4, adapter", grouped_gemm, 2, **gemm, w=quantize(w, "int4"))
    yield _case(
        "GEMM, nvfp4, precision fp4, adapter",
        grouped_gemm,
        2,
        **gemm,
        w=quantize(w, "nvfp4"),
        gpu_only={"precision": "fp4"},
    )
    gemm["x"] = rows_in_fp8(host, _ROWS, _K, "bfloat16")
    yield _case("GEMM, fp8_block, adapter", grouped_gemm, 2, **gemm, w=quantize(w, "fp8_block"))
    yield _case(
        "layer, an adapter for each token",
        fused_moe,
        3,
        **_layer(host),
        lora1=_adapter(host, 2 * _WIDTH, _HIDDEN, 3),
        lora2=_adapter(host, _HIDDEN, _WIDTH, 3),
        adapters=(host.uniform(_TOKENS) * 4).astype(np.int32) - 1,
    )


def _batched(host: Cpu) -> Case:
    layer, capacity = _layer(host), max(GROUPS)
    x = host.matrix(_EXPERTS * capacity, _HIDDEN, "bfloat16").reshape(_EXPERTS, capacity, _HIDDEN)
    filled = {"x": x, "counts": np.array(GROUPS, np.int32), "out": np.zeros_like(x)}
    return _case("batched layer", batched_moe, 2, w1=layer["w1"], w2=layer["w2"], **filled)


def _gradients(host: Cpu) -> Iterator[Case]:
    yield _case(
        "dGLU",
        grouped_dglu,
        2,
        dy=host.matrix(_ROWS, _K, "bfloat16"),
        w=host.experts(_EXPERTS, _K, _N, "bfloat16"),
        offsets=_ENDS,
        preactivation=host.matrix(_ROWS, 2 * _N, "bfloat16"),
        row_scale=host.uniform(_ROWS) + 1,
    )

    ends = np.cumsum([*GROUPS, 2500], dtype=np.int32)  # the last is long enough to be split

    def operands(dtype: str) -> dict[str, Any]:
        dy, x = (rows_in_fp8(host, ends[-1], columns, dtype) for columns in (416, 288))
        return {"dy": dy, "x": x, "offsets": ends}

    yield _case("wgrad, bfloat16", grouped_wgrad, 1, **operands("bfloat16"))
    onto = host.experts(len(ends), 416, 288, "float32")
    yield _case(
        "wgrad, float16, added to float32", grouped_wgrad, 1, **operands("float16"), out=onto, accumulate=True
    )
    plain = operands("bfloat16")
    for name, swizzled in [("wgrad, MXFP8", False), ("wgrad, MXFP8, swizzled scales", True)]:
        layout = {"columnwise": True, "swizzled": swizzled}
        (dy, dy_scale), (x, x_scale) = (quantize_mxfp8(plain[rows], ends, **layout) for rows in ("dy", "x"))
        scaled = {"dy": dy, "x": x, "dy_scale": dy_scale, "x_scale": x_scale, "offsets": ends} | layout
        yield _case(name, grouped_wgrad, 1, **scaled, out_dtype="float32", gpu_only={"out_dtype": None})

    layer = _layer(host)
    yield _case(
        "the layer's backward pass",
        fused_moe_backward,
        4,
        every_tactic=False,
        dout=host.matrix(_TOKENS, _HIDDEN, "bfloat16"),
        preactivation=fused_moe(**layer, return_preactivation=True)[1],
        needs=("x", "w1", "w2"),
        **layer,
    )


def _fp8_training(host: Cpu) -> Iterator[Case]:
    """With copies, so small a batch takes FP8. The operands are e4m3 values, of which MXFP8 loses nothing."""
    layer = _layer(host)
    for name in ("w1", "w2"):
        experts, n, k = layer[name].shape
        layer[name] = host.cast(
            rows_in_fp8(host, experts * n, k, "float32").reshape(-1, n, k) / 16, "bfloat16"
        )
    copies = {"precision": "fp8", "fp8_w1": Fp8CopyOf(layer["w1"]), "fp8_w2": Fp8CopyOf(layer["w2"])}
    yield _case("layer, FP8 copies", fused_moe, FP8_ROUNDING, **layer, gpu_only=copies)
    yield _case(
        "the layer's backward pass, FP8 copies",
        fused_moe_backward,
        FP8_ROUNDING,
        every_tactic=False,
        dout=rows_in_fp8(host, _TOKENS, _HIDDEN, "bfloat16"),
        preactivation=fused_moe(**layer, return_preactivation=True)[1],
        needs=("x",),
        **layer,
        gpu_only=copies,
    )
    dy, x = (rows_in_fp8(host, _ROWS, columns, "bfloat16") for columns in (416, 288))
    yield _case(
        "wgrad, precision fp8", grouped_wgrad, 1, dy=dy, x=x, offsets=_ENDS, gpu_only={"precision": "fp8"}
    )


def family_cases() -> list[Case]:
    host = Cpu()
    return [
        *_epilogues(host),
        *_formats(host),
        *_block_scaled(host),
        *_adapted(host),
        _batched(host),
        *_gradients(host),
        *_fp8_training(host),
    ]
