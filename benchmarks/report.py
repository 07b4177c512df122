"""Summarise a run of run.py by regime: Moiety's share of the floor, and its speed against the best peer."""

import argparse
import csv
import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean
from typing import Any

RECORDED = Path(__file__).with_name("recorded-h100.csv")
READ_MIB = (16, 2048)  # reading time is the line through these two sizes
CASE_KEYS = ("suite", "model", "format", "tokens", "gemm")
ERRORS = {
    "error": "the unquantized weights",
    "dequantized_error": "the dequantized weights",
    "gradient_error": "float32 gradients",
}
LAYER_REGIMES = {
    "single": 4,
    "decode": 128,
    "mixed": 2048,
    "prefill": float("inf"),
}  # the most tokens of each


@dataclass(frozen=True)
class Peer:
    name: str
    us: float


@dataclass(frozen=True)
class Case:
    label: str
    suite: str
    regime: str
    floor_us: float
    moiety_us: float
    invariant_us: float | None
    mma_us: float | None
    plain_us: float | None
    best: Peer | None
    recorded: Peer | None


def label(row: Mapping[str, Any]) -> str:
    return " ".join(str(row[key]) for key in CASE_KEYS if row.get(key))


def model_of(row: Mapping[str, Any]) -> str:
    """With its format, where the suite does not name one."""
    return " ".join(row[key] for key in ("model", "format") if key in row)


def regime(row: Mapping[str, Any]) -> str:
    """Each file of workloads has its own means."""
    suite, workloads = row["suite"], row.get("workloads")
    if suite == "gemm":
        name = "one GEMM"
    elif suite == "train":
        name = "bf16 layer, forward and backward"
    elif suite == "fp8-train":
        name = "bf16 layer in FP8, forward and backward; its peer is BF16"
    elif suite == "lora-train":
        name = "frozen layer with adapters, forward and backward"
    else:
        name = f"{suite} layer, " + next(
            size for size, most in LAYER_REGIMES.items() if row["tokens"] <= most
        )
    return f"{name} ({workloads})" if workloads else name


def best_peer(times: Mapping[str, Any]) -> Peer | None:
    peers = [
        Peer(name, float(us))
        for name, us in times.items()
        if us and name not in ("moiety", "invariant", "mma", "copies", *CASE_KEYS)
    ]
    return min(peers, key=lambda peer: peer.us, default=None)


class Run:
    def __init__(self, path: Path) -> None:
        self.ceilings, *self.rows = map(json.loads, path.read_text().splitlines())
        heading, *table = RECORDED.read_text().splitlines()
        self.recorded_with = heading.removeprefix("# ")
        same_card = self.recorded_with.startswith(f"{self.ceilings['card']};")
        recorded = {label(row): best_peer(row) for row in csv.DictReader(table) if same_card}
        self.cases = [
            Case(
                label(row),
                row["suite"],
                regime(row),
                self.floor_us(row),
                us,
                row["us"].get("invariant"),
                row["us"].get("mma"),
                row.get("plain_us"),
                best_peer(row["us"]),
                recorded.get(label(row)),
            )
            for row in self.rows
            if (us := row["us"].get("moiety"))
        ]

    def floor_us(self, row: Mapping[str, Any]) -> float:
        """The slower of reading the case's bytes once and doing its arithmetic at dense cuBLAS speed."""
        small, large = READ_MIB
        small_us, large_us = (self.ceilings["read_us_by_mib"][str(mib)] for mib in READ_MIB)
        read_us = small_us + (row["bytes"] / 2**20 - small) * (large_us - small_us) / (large - small)
        in_fp8 = row.get("format", row["suite"]).startswith("fp8") and "fp8_tflops" in self.ceilings
        return float(
            max(read_us, row["flops"] / self.ceilings["fp8_tflops" if in_fp8 else "bf16_tflops"] / 1e6)
        )


def speedup(case: Case, peer: Peer | None) -> float | None:
    return None if peer is None else peer.us / case.moiety_us


FIGURES: dict[str, tuple[Callable[[Case], float | None], str]] = {
    "share of the floor": (lambda case: case.floor_us / case.moiety_us, "{:.1%}"),
    "over this run's best peer": (lambda case: speedup(case, case.best), "{:.2f}x"),
    "over the recorded best peer": (lambda case: speedup(case, case.recorded), "{:.2f}x"),
    "mma's share of the floor": (lambda case: case.mma_us and case.floor_us / case.mma_us, "{:.1%}"),
    "over plain weight-only": (lambda case: case.plain_us and case.plain_us / case.moiety_us, "{:.2f}x"),
    "speed kept, batch-invariant": (
        lambda case: case.invariant_us and case.moiety_us / case.invariant_us,
        "{:.1%}",
    ),
}


def regime_lines(cases: list[Case]) -> Iterable[str]:
    for title, (figure, style) in FIGURES.items():
        values = {case.label: value for case in cases if (value := figure(case))}
        if values:
            worst = min(values, key=values.__getitem__)
            mean, least = style.format(geometric_mean(values.values())), style.format(values[worst])
            yield f"  {title:28}{mean:>6} in {len(values):2} cases; worst {least:>5}, {worst}"


def loss_lines(cases: list[Case]) -> Iterable[str]:
    for case in cases:
        for peer, when in ((case.best, "in this run"), (case.recorded, "as recorded")):
            if peer and peer.us < case.moiety_us:
                yield f"  {case.label}: {speedup(case, peer):.3f}x {peer.name} {when}"


def error_lines(suite: str, rows: list[dict[str, Any]]) -> Iterable[str]:
    for key, oracle in ERRORS.items():
        errors = {label(row): row[key]["moiety"] for row in rows if "moiety" in row.get(key, {})}
        if errors:
            worst = max(errors, key=lambda case: (math.isnan(errors[case]), errors[case]))
            yield f"{suite} layer, largest relative error against {oracle}: {errors[worst]:.1e}, {worst}"


def block_lines(rows: list[dict[str, Any]]) -> Iterable[str]:
    for row in rows:
        for name, experts_us in row.get("experts_us", {}).items():
            rest_us = row["us"][name] - experts_us
            yield f"  {label(row):40} {experts_us:7.1f} us for the experts {rest_us:+6.1f} for the rest"


def workspace_lines(suite: str, rows: list[dict[str, Any]]) -> Iterable[str]:
    if sizes := {label(row): row["workspace_mib"]["moiety"] for row in rows if "workspace_mib" in row}:
        largest = max(sizes, key=sizes.__getitem__)
        yield f"{suite} layer, largest workspace: {sizes[largest]:,.0f} MiB, {largest}"


def train_lines(rows: list[dict[str, Any]]) -> Iterable[str]:
    """A third of a step's arithmetic is in the forward pass, or half if the weights are frozen."""
    for row in rows:
        share = 1 / 2 if row["suite"] == "lora-train" else 1 / 3
        for name in row.get("forward_us", {}):
            forward = row["flops"] * share / row["forward_us"][name] / 1e6
            backward = row["flops"] * (1 - share) / row["backward_us"][name] / 1e6
            peak = f", {row['peak_mib'][name]:.0f} at the peak" if "peak_mib" in row else ""
            yield (
                f"  {label(row):30} {name:12} {row['us'][name]:7.0f} us; TFLOP/s {forward:3.0f} forward, "
                f"{backward:3.0f} backward; {row['saved_mib'][name]:5.0f} MiB saved{peak}"
            )


def summary(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run.ceilings["versions"].items())
    lines = [f"{run.ceilings['card']}; {versions}; dense BF16 at {run.ceilings['bf16_tflops']:.0f} TFLOP/s"]
    if "fp8_tflops" in run.ceilings:
        lines[0] += f", FP8 at {run.ceilings['fp8_tflops']:.0f}"
    if any(case.recorded for case in run.cases):
        lines.append(f"Recorded peers: {run.recorded_with}")
    for suite in dict.fromkeys(row["suite"] for row in run.rows):
        for name in dict.fromkeys(case.regime for case in run.cases if case.suite == suite):
            lines += [name, *regime_lines([case for case in run.cases if case.regime == name])]
        rows = [row for row in run.rows if row["suite"] == suite]
        lines += [
            *train_lines(rows),
            *block_lines(rows),
            *error_lines(suite, rows),
            *workspace_lines(suite, rows),
        ]
    compared = sum(1 for case in run.cases if case.best or case.recorded)
    lines += [f"Where a peer is faster, of {compared} cases that have one:"]
    lines += list(loss_lines(run.cases)) or ["  nowhere"]
    for row in run.rows:
        lines += [f"{name} FAILED on {label(row)}: {why}" for name, why in row.get("failed", {}).items()]
    return "\n".join(lines)


def markdown(run: Run) -> str:
    def against(case: Case, peer: Peer | None) -> list[str]:
        return [f"{peer.us:.1f} ({peer.name})", f"{speedup(case, peer):.2f}x"] if peer else ["", ""]

    titles = ["case", "Moiety, us", "of floor", "best peer, us", "speed-up", "recorded peer, us", "speed-up"]
    table = [titles, ["---", *["---:"] * (len(titles) - 1)]]
    for case in sorted(run.cases, key=lambda case: case.suite):
        own = [case.label, f"{case.moiety_us:.1f}", f"{case.floor_us / case.moiety_us:.0%}"]
        table.append(own + against(case, case.best) + against(case, case.recorded))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def plot(run: Run, path: Path) -> None:
    """The share of the floor against the tokens: a panel for each layer suite, and a line for each model."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    layers = [
        row
        for row in run.rows
        if row["suite"] not in ("gemm", "train", "fp8-train", "lora-train") and "moiety" in row["us"]
    ]
    suites, models = (
        list(dict.fromkeys(row["suite"] for row in layers)),
        list(dict.fromkeys(map(model_of, layers))),
    )
    columns = min(len(suites), 2)
    figure = Figure(figsize=(4 + 4 * columns, 1 + 3 * math.ceil(len(suites) / columns)), layout="constrained")
    colours = colormaps["tab10" if len(models) <= 10 else "tab20"]
    lines = {}
    for place, suite in enumerate(suites, 1):
        axes = figure.add_subplot(math.ceil(len(suites) / columns), columns, place)
        for model, group in groupby((row for row in layers if row["suite"] == suite), model_of):
            rows = list(group)
            shares = [100 * run.floor_us(row) / row["us"]["moiety"] for row in rows]
            [lines[model]] = axes.plot(
                [row["tokens"] for row in rows], shares, ".-", color=colours(models.index(model))
            )
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set(title=suite, xlabel="tokens", ylabel="share of the floor (%)")
        axes.grid(alpha=0.3)
    figure.suptitle(run.ceilings["card"])
    figure.legend(list(lines.values()), list(lines), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the JSON lines that run.py wrote")
    parser.add_argument("--markdown", action="store_true", help="also print a table of every case")
    parser.add_argument(
        "--plot", type=Path, help="also draw the layer's share of the floor; needs matplotlib"
    )
    args = parser.parse_args()
    run = Run(args.run)
    if args.plot:
        plot(run, args.plot)
    print(summary(run))
    if args.markdown:
        print(f"\n{markdown(run)}")


if __name__ == "__main__":
    main()
