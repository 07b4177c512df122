"""`moiety tune`."""

import math
import statistics
from pathlib import Path
from typing import Annotated, Any

import typer

from moiety._cli.checkpoint import Checkpoint, plan_experts
from moiety._cli.command import Report, progress, table
from moiety._cli.model import Model
from moiety._cli.options import TokenCounts, check_writable, real_device, token_counts
from moiety._explain import Kernel
from moiety._files import autotune

_STEP = 1.1  # finer than the tuner's buckets, so none is missed; it measures each only once


def _is_tunable(model: Model, kernel: Kernel) -> bool:
    """The small-batch kernel has no variants, and a quantized GEMM is tuned only on tensor cores."""
    families = {tactic.family for tactic in kernel.tactics if not tactic.refused}
    return kernel.tactic != "small_batch" and (model.format is None or families != {"simt"})


def _ladder(most: int) -> list[int]:
    counts = [1]
    while counts[-1] < most:
        counts.append(min(most, max(counts[-1] + 1, math.floor(counts[-1] * _STEP))))
    return counts


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _with_gap(problem: dict[str, Any]) -> dict[str, Any]:
    """The gap is how much longer the default takes than the winner."""
    times = {tactic["name"]: tactic.get("microseconds") for tactic in problem["tactics"]}
    default, winner = times.get(problem["default"]), times.get(problem["winner"])
    gap = default / winner - 1 if default and winner else None
    return problem | {"default_us": default, "winner_us": winner, "gap": gap}


def _cells(problem: dict[str, Any]) -> list[str]:
    formats = {"n": "", "k": "", "rows": ",", "default": "", "default_us": ",.1f"}
    formats |= {"winner": "", "winner_us": ",.1f", "gap": ".1%"}
    return ["" if problem[key] is None else format(problem[key], form) for key, form in formats.items()]


def tune(
    *,
    source: Model | Checkpoint,
    out: Annotated[Path, typer.Option(help="The tuning file. What it already holds is kept.")],
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="Tune every token count up to this; 8192 by default.")
    ] = None,
    tokens: TokenCounts = None,
    device: Annotated[str | None, typer.Option(help="cuda:N; the first GPU by default.")] = None,
) -> Report:
    """Measure the tactics for a model's GEMMs, and keep the winners in a file."""
    if tokens is not None and max_tokens is not None:
        raise ValueError("give --tokens or --max-tokens, not both")
    counts = _ladder(max_tokens or 8192) if tokens is None else token_counts(tokens)
    check_writable("--out", out)
    device = real_device(device)
    if device == "cpu":
        raise RuntimeError("tune needs an NVIDIA GPU; `moiety doctor` shows which were found")

    model, loaded = source.load(device) if isinstance(source, Checkpoint) else (source, None)
    before = _content(out)
    with autotune(out) as tuning, progress("Tuning") as show:
        for done, count in enumerate(counts):
            show(done, len(counts))
            plan = model.plan(device, count) if loaded is None else plan_experts(loaded, device, count)
            gemms = [kernel for kernel in plan.kernels if kernel.step in ("up", "down")]
            if any(_is_tunable(model, kernel) and not kernel.tuned for kernel in gemms):
                raise RuntimeError(f"{count} tokens could not be tuned; the winners for fewer are in {out}")
    problems = sorted(map(_with_gap, tuning.problems), key=lambda p: (-p["n"], p["k"], p["rows"]))
    if problems and _content(out) == before:
        raise OSError(f"the winners could not be written to {out}")

    gaps = [problem["gap"] for problem in problems if problem["gap"] is not None]
    mean, worst = (statistics.mean(gaps), max(gaps)) if gaps else (None, None)
    data = {"device": plan.device, "model": model.data(), "file": str(out), "problems": problems}
    headers = [">N", ">K", ">rows", "default", ">µs", "winner", ">µs", ">gap"]
    measured = (
        [
            table(headers, map(_cells, problems)),
            f"The default's gap is {mean:.1%} on average, {worst:.1%} at worst.",
        ]
        if gaps
        else ["There was nothing new to measure."]
    )
    usage = f"Use {out} with MOIETY_TUNING_FILE or moiety.autotune."
    return Report(
        data | {"mean_gap": mean, "worst_gap": worst}, [f"{plan.device}: {model}", *measured, usage]
    )
