"""`moiety selftest`."""

import math
import os
import platform
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from moiety._cli.cases import Case, cases
from moiety._cli.command import Report, progress, table
from moiety._cli.doctor import doctor
from moiety._cli.memory import Memory, memory_of
from moiety._cli.options import check_writable, real_device
from moiety._explain import Kernel, explain
from moiety._layer import MoE, SharedExpert
from moiety._quantized import QuantizedWeights

_FAILURES = (MemoryError, RuntimeError, TypeError, ValueError)
_MOST_COMPILERS = 16  # each takes a few hundred megabytes


class _Trial:
    """A case whose arrays are on the device."""

    def __init__(self, case: Case, memory: Memory, device: str) -> None:
        def upload(value: Any) -> Any:
            if isinstance(value, SharedExpert):
                return SharedExpert(*map(upload, value))
            if isinstance(value, QuantizedWeights):
                return value.to(device)
            if isinstance(value, list):
                return [upload(matrix) for matrix in value]
            return memory.upload(value) if isinstance(value, np.ndarray) else value

        self._case, self._memory = case, memory
        self._arguments = {name: upload(value) for name, value in case.arguments.items()}

    def _call(self, tactic: str | None) -> tuple[Callable[..., Any], dict[str, Any]]:
        if self._case.operation is not MoE:
            return self._case.operation, self._arguments | {"tactic": tactic}
        settings = dict(self._arguments)
        x = settings.pop("x")
        return MoE(**settings), {"x": x}

    def _gemms(self, tactic: str | None) -> list[Kernel]:
        operation, arguments = self._call(tactic)
        plan = explain(operation, **arguments)
        return [kernel for kernel in plan.kernels if kernel.step in ("gemm", "up", "down")]

    def tactics(self) -> list[str | None]:
        """None is the planner's choice. If planning fails, `check` fails too, and says why."""
        with suppress(*_FAILURES):
            listed = [tactic for kernel in self._gemms(None) for tactic in kernel.tactics]
            refused = {tactic.name for tactic in listed if tactic.refused}
            if self._case.every_tactic:
                return list(dict.fromkeys(tactic.name for tactic in listed if tactic.name not in refused))
        return [None]

    def compile(self, tactic: str | None) -> None:
        with suppress(*_FAILURES):
            self._gemms(tactic)

    def check(self, tactic: str | None) -> dict[str, Any]:
        case, error = self._case, math.nan
        try:
            tactic_run = " + ".join(dict.fromkeys(kernel.tactic for kernel in self._gemms(tactic)))
            dtype = case.arguments["x"].dtype
            out = self._memory.upload(np.full(case.expected.shape, np.nan, dtype))
            operation, arguments = self._call(tactic)
            operation(**arguments, out=out)
            error = case.error(self._memory.download(out, dtype))
            failure = None if error <= case.limit else "wrong result"
        except _FAILURES as exception:
            tactic_run, failure = tactic or "default", str(exception)
        return {
            "case": case.name,
            "tactic": tactic_run,
            "error": error if math.isfinite(error) else None,
            "limit": case.limit,
            "failure": failure,
        }


def _check_all(trials: list[_Trial]) -> list[dict[str, Any]]:
    # Planning releases the GIL, so the threads compile side by side.
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS))
    try:
        with progress("Compiling") as show:
            offered = zip(trials, pool.map(_Trial.tactics, trials), strict=True)
            checks = [(trial, tactic) for trial, tactics in offered for tactic in tactics]
            for done, _ in enumerate(pool.map(lambda check: check[0].compile(check[1]), checks), 1):
                show(done, len(checks))
    finally:
        pool.shutdown(cancel_futures=True)
    return [trial.check(tactic) for trial, tactic in checks]


def _cells(check: dict[str, Any]) -> list[str]:
    error = "" if check["error"] is None else f"{check['error']:.1e}"
    return [check["case"], check["tactic"], error, f"{check['limit']:.1e}", check["failure"] or "ok"]


def selftest(
    *,
    out: Annotated[Path | None, typer.Option(help="Write the report, as JSON, to this file too.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda:N; the first GPU by default.")] = None,
) -> Report:
    """Check every tactic that this card offers against float64, and make a report to send."""
    if out is not None:
        check_writable("--out", out)
    device = real_device(device)
    memory = memory_of(device)
    checks = _check_all([_Trial(case, memory, device) for case in cases()])
    failed = sum(check["failure"] is not None for check in checks)

    facts = doctor()
    system = f"{platform.platform()}, Python {platform.python_version()}, {memory.library}"
    verdict = f"{failed} of {len(checks)} checks FAILED" if failed else f"All {len(checks)} checks passed"
    results = table(["case", "tactic", ">error", ">limit", ""], map(_cells, checks))
    report = Report(
        {"passed": not failed, "device": device, "system": system, "doctor": facts.data, "checks": checks},
        [system, *facts.text, results, f"{verdict} on {device}."],
        passed=not failed,
    )
    if out is not None:
        out.write_text(report.json() + "\n")
    return report
