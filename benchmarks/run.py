"""Time Moiety and its peers on the GPU, write one JSON line a case, and print the report."""

import argparse
import importlib.metadata
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import act_order
import adapters
import glue
import report
import serving
import torch
import training
from contenders import GEMMS, LAYERS, MODULES, ROUTERS, Call, LayerCall
from torch import Tensor
from work import BF16, BF16_BYTES, WEIGHT_BYTES, WORKLOADS, Batch, Layer, Workloads, error, normal, reference

Row = dict[str, Any]

REPLAYS = 7
FP8_CAPABILITY = (8, 9)


@dataclass(frozen=True)
class Quantization:
    format: str
    multiple: int = 1  # a model whose widths are not multiples of it is left out
    quantize: Callable[[Tensor], Any] | None = None  # in place of moiety.quantize
    precision: str | None = None
    plain_suite: str | None = None  # that is timed beside it


QUANTIZED = {
    "fp8": Quantization("fp8_block", multiple=128),
    "int4": Quantization("int4", multiple=128),
    "act-order": Quantization("int4", multiple=128, quantize=act_order.quantize, plain_suite="int4"),
    **{
        f"fp8x{name}": Quantization(name, 128 if name == "int4" else 1, precision="fp8", plain_suite=name)
        for name in ("int4", "mxfp4", "nvfp4")
    },
    **{name: Quantization(name) for name in ("mxfp4", "fp8_channel", "int8", "mxfp8", "nvfp4")},
}
LORA_SUITES = ["lora-train", "lora-serve"]
SUITES = ["bf16", "gemm", *QUANTIZED, "train", "fp8-train", "invariant", *serving.SUITES, *LORA_SUITES]
USUAL_SUITES = ["bf16", "gemm", "fp8", "int4", "mxfp4", "nvfp4", "train", "invariant", *serving.SUITES]


def replay_us(calls: Sequence[Call]) -> float:
    """Median microseconds a call, over replays of one CUDA graph that holds them all."""
    calls[0]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # torch.cuda.graph would also collect garbage, which is slow
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    graph.replay()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks[:-1]:
        mark.record()
        graph.replay()
    marks[-1].record()
    torch.cuda.synchronize()
    return (
        float(statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))) * 1e3 / len(calls)
    )


def rested_us(calls: Sequence[Call]) -> float:
    torch.cuda.synchronize()
    time.sleep(0.05)  # every contender starts from the same power state
    return replay_us(calls)


def ceilings() -> Row:
    """The card's dense cuBLAS rates and its time to read memory, from which the report derives each floor."""
    side = 8192
    a, b = normal(side, side), normal(side, side)
    products: dict[str, Call] = {"bf16_tflops": lambda: a @ b.T}
    if torch.cuda.get_device_capability() >= FP8_CAPABILITY:
        a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
        products["fp8_tflops"] = lambda: torch._scaled_mm(a8, b8.T, one, one, out_dtype=BF16)
    rates = {}
    for name, product in products.items():
        rates[name] = 2 * side**3 / replay_us([product]) / 1e6
        time.sleep(0.5)
    pool, sums = torch.randn(2**30, device="cuda"), torch.empty(2**17, device="cuda")
    read_us = {
        mib: replay_us([partial(glue.read, part, sums) for part in pool.split(mib * 2**18)[:32]])
        for mib in report.READ_MIB
    }
    return {"card": torch.cuda.get_device_name(), **rates, "read_us_by_mib": read_us}


def measured(names: list[str], measure: Callable[[str], dict[str, float]]) -> Row:
    """Each figure by contender. One that fails is recorded as such, and the others go on."""
    row: Row = {"us": {}}
    for name in names:
        try:
            figures: dict[str, Any] = {key: round(value, 6) for key, value in measure(name).items()}
        except Exception as failure:
            figures = {"failed": f"{type(failure).__name__}: {failure}"[:200]}
        for key, value in figures.items():
            row.setdefault(key, {})[name] = value
    return row


def layer_rows(
    layer: Layer,
    tokens: int,
    names: list[str],
    *,
    oracles: dict[str, Layer],
    weight_bytes: float,
    contenders: Mapping[str, Callable[[Layer, Batch], LayerCall]] = LAYERS,
) -> Iterator[Row]:
    """`oracles` names each error to record, and the float weights that it is measured against."""
    batches = [Batch(layer, tokens) for _ in range(8 if tokens <= 128 else 2)]  # new routing keeps L2 cold
    touched = statistics.mean(batch.touched for batch in batches)
    expected = {key: reference(oracle, batches[0]) for key, oracle in oracles.items()}

    def measure(name: str) -> dict[str, float]:
        calls = [contenders[name](layer, batch) for batch in batches]
        first = calls[0]()
        errors = {key: error(first, values) for key, values in expected.items()}
        for warm in calls[1:]:
            warm()
        return errors | {"us": rested_us(calls)}

    expert_size = 3 * layer.hidden * layer.intermediate
    yield {
        "flops": 2 * tokens * layer.top_k * expert_size,
        "bytes": weight_bytes * touched * expert_size + BF16_BYTES * 2 * tokens * layer.hidden,
        **measured([name for name in contenders if name in names], measure),
    }


def gemm_rows(layer: Layer, tokens: int, names: list[str]) -> Iterator[Row]:
    batch = Batch(layer, tokens)

    def measure(w: Tensor, name: str) -> dict[str, float]:
        return {"us": rested_us([GEMMS[name](w, batch)] * 2)}

    for which, w in (("up", layer.w1), ("down", layer.w2)):
        (_, n, k), rows = w.shape, batch.ids.numel()
        yield {
            "gemm": which,
            "flops": 2 * rows * n * k,
            "bytes": BF16_BYTES * (batch.touched * n * k + rows * (n + k)),
            **measured([name for name in GEMMS if name in names], partial(measure, w)),
        }


def train_rows(
    layer: Layer, workloads: Workloads, model: str, names: list[str], in_fp8: bool
) -> Iterator[Row]:
    expert_size = 3 * layer.hidden * layer.intermediate
    names = [name for name in (["moiety"] if in_fp8 else ROUTERS) if name in names]
    for tokens in workloads.train_tokens[model] if names else ():
        torch.manual_seed(tokens)
        step = training.Step(layer, tokens, workloads.train_router)
        yield {
            "tokens": tokens,
            "flops": 3 * 2 * tokens * layer.top_k * expert_size,
            "bytes": 3 * BF16_BYTES * layer.experts * expert_size,  # read in each pass, and the gradient
            **(
                measured(training.PRECISIONS, step.measure_precision)
                if in_fp8
                else measured(names, step.measure)
            ),
        }


def suite_rows(suite: str, layer: Layer, workloads: Workloads, names: list[str]) -> Iterator[Row]:
    rows: Callable[[Layer, int, list[str]], Iterator[Row]] = gemm_rows
    if suite == "bf16":
        rows = partial(layer_rows, oracles={"error": layer}, weight_bytes=BF16_BYTES)
    elif suite == "invariant":
        if "moiety" not in names:
            return
        invariant = {"moiety": LAYERS["invariant"]}
        rows = partial(layer_rows, oracles={"error": layer}, weight_bytes=BF16_BYTES, contenders=invariant)
    elif quantization := QUANTIZED.get(suite):
        names = [name for name in names if MODULES[name] == "moiety"]
        if not names or layer.hidden % quantization.multiple or layer.intermediate % quantization.multiple:
            return
        import moiety

        quantize = quantization.quantize or partial(moiety.quantize, format=quantization.format)
        original, layer = layer, layer.converted(quantize)
        oracles = {"error": original, "dequantized_error": layer.converted(lambda w: w.dequantize())}
        rows = partial(layer_rows, oracles=oracles, weight_bytes=WEIGHT_BYTES[quantization.format])
        if quantization.precision:
            rows = partial(
                rows, contenders={"moiety": partial(LAYERS["moiety"], precision=quantization.precision)}
            )
    for tokens in workloads.tokens["gemm" if suite == "gemm" else "layer"]:
        torch.manual_seed(tokens)
        for row in rows(layer, tokens, names):
            yield {"tokens": tokens, **row}


def compared_rows(
    suite: str, plain_suite: str, layer: Layer, workloads: Workloads, names: list[str]
) -> Iterator[Row]:
    """Each case is followed at once by the same batches in the plain suite, whose time it carries."""
    for row, plain in zip(
        *(suite_rows(s, layer, workloads, names) for s in (suite, plain_suite)), strict=True
    ):
        yield row | {"plain_us": plain["us"].get("moiety")}


def measure_case(case: serving.Case, _: str) -> dict[str, float]:
    figures = {"error": error(case.checked(), case.expected), "us": rested_us(case.calls)}
    if case.experts_alone:
        figures["experts_us"] = rested_us(case.experts_alone)
    if case.workspace_bytes:
        figures["workspace_mib"] = case.workspace_bytes() / 2**20
    return figures


def serving_rows(suite: str, workloads: Workloads, model: str, names: list[str]) -> Iterator[Row]:
    section, _ = serving.SUITES[suite]
    if "moiety" in names and (listed := workloads.serving[section].get(model)):
        for case in serving.cases(suite, serving.Model(**listed), workloads.tokens["layer"]):
            yield case.work | measured(["moiety"], partial(measure_case, case))


def lora_rows(suite: str, workloads: Workloads, model: str, names: list[str]) -> Iterator[Row]:
    if "moiety" not in names or not (listed := workloads.serving["adapted"].get(model)):
        return
    if suite == "lora-train":
        for work, step in adapters.training_steps(serving.Model(**listed)):
            yield work | measured(list(step.calls), step.measure)
    else:
        for case in adapters.serving_cases(serving.Model(**listed), workloads.tokens["layer"]):
            yield case.work | measured(["moiety"], partial(measure_case, case))


def case_rows(workloads: Workloads, model: str, contenders: dict[str, list[str]]) -> Iterator[Row]:
    """`contenders` are by suite. A suite whose section lacks the model has no rows."""
    layer = cache(partial(workloads.layer, model))
    for suite, names in contenders.items():
        if suite in serving.SUITES:
            rows = serving_rows(suite, workloads, model, names)
        elif suite in LORA_SUITES:
            rows = lora_rows(suite, workloads, model, names)
        elif model not in workloads.models:
            continue
        elif suite in ("train", "fp8-train"):
            rows = train_rows(layer(), workloads, model, names, suite == "fp8-train")
        elif suite in QUANTIZED and (plain_suite := QUANTIZED[suite].plain_suite):
            rows = compared_rows(suite, plain_suite, layer(), workloads, names)
        else:
            rows = suite_rows(suite, layer(), workloads, names)
        for row in rows:
            yield {"workloads": workloads.name, "suite": suite, "model": model, **row}
        torch.cuda.empty_cache()  # quantized weights take their memory from the driver


def versions() -> dict[str, str | None]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {"CUDA": torch.version.cuda} | {
        name: installed[name] for name in MODULES.values() if name in installed
    }


def main() -> None:
    importable = [
        name for name, module in MODULES.items() if module == "moiety" or importlib.util.find_spec(module)
    ]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="scorecard.jsonl", help="is overwritten")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=USUAL_SUITES)
    parser.add_argument("--only", nargs="+", choices=importable, help="contenders")
    parser.add_argument("--models", nargs="+", help="names from the workloads; by default all")
    parser.add_argument("--tokens", nargs="+", type=int, help="by default the workloads' own")
    parser.add_argument("--workloads", nargs="+", type=Path, default=[WORKLOADS])
    args = parser.parse_args()
    files = [Workloads(path) for path in args.workloads]
    for workloads in files if args.tokens else ():
        workloads.tokens = dict.fromkeys(workloads.tokens, args.tokens)
        workloads.train_tokens = dict.fromkeys(workloads.train_tokens, args.tokens)
    listed = {model: workloads for workloads in files for model in workloads.names()}
    if unknown := set(args.models or ()) - set(listed):
        parser.error(f"no model is named {', '.join(unknown)}; expected one of {', '.join(listed)}")
    if not torch.cuda.is_available():
        sys.exit("the scorecard needs an NVIDIA GPU")

    contenders = {
        suite: args.only or (["moiety"] if suite in QUANTIZED else importable) for suite in args.suites
    }
    failed = False
    with args.out.open("w", buffering=1) as out:
        print(json.dumps({"suite": "ceilings", **ceilings(), "versions": versions()}), file=out)
        for model in args.models or listed:
            for row in case_rows(listed[model], model, contenders):
                print(json.dumps(row), file=out)
                print(report.label(row), {name: round(us, 1) for name, us in row["us"].items()}, flush=True)
                failed |= "moiety" in row.get("failed", {})
            torch.cuda.empty_cache()
    print(f"\n{report.summary(report.Run(args.out))}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
