"""The self-test's work, as a stream of events. So if it is cut short, it is known where."""

import json
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from moiety import _native
from moiety._activation import Activation
from moiety._cli.cases import Case, Fp8CopyOf, cases
from moiety._cli.family_cases import family_cases
from moiety._cli.memory import Memory, memory_of
from moiety._cli.model import Model
from moiety._explain import Explanation, Kernel, explain
from moiety._fp8_copy import fp8_copy
from moiety._layer import MoE, SharedExpert
from moiety._lora import LoRA
from moiety._quantized import QuantizedWeights

_FAILURES = (MemoryError, RuntimeError, TypeError, ValueError)
_MOST_COMPILERS = 16  # each takes a few hundred megabytes

# Its weights outgrow any L2, and fit any card. The first batch is bound by memory, the second by arithmetic.
_TIMED_LAYER = Model(32, 4, 4096, 1024, "bfloat16", Activation("swiglu"), False, False, None)
_TIMED_TOKENS = (128, 4096)
_TIMED_FORMATS: tuple[dict[str, Any], ...] = (
    {},
    {"format": "fp8_block"},
    {"format": "fp8_channel"},
    {"format": "int4"},
    {"format": "mxfp4"},
    {"format": "mxfp8", "precision": "fp8"},
    {"format": "mxfp4", "precision": "fp8"},
    {"format": "nvfp4", "precision": "fp4"},
)


class Step(NamedTuple):
    """What begins now."""

    title: str
    done: int
    total: int


class Finding(NamedTuple):
    kind: str  # library, checks or timings
    value: Any


Events = Iterator[Step | Finding]


class _Trial:
    """A case whose arrays are on the device. With a family, only the calls that reach it count."""

    def __init__(self, case: Case, memory: Memory, device: str, family: str | None) -> None:
        def upload(value: Any) -> Any:
            if isinstance(value, SharedExpert | LoRA):
                return type(value)(*map(upload, value))
            if isinstance(value, QuantizedWeights):
                return value.to(device)
            if isinstance(value, Fp8CopyOf):
                return fp8_copy(upload(value.w))
            if isinstance(value, list):
                return [upload(matrix) for matrix in value]
            return memory.upload(value) if isinstance(value, np.ndarray) else value

        self.case, self._memory, self._family = case, memory, family
        self._arguments = {name: upload(value) for name, value in case.arguments.items()}

    def _call(self, tactic: str | None) -> tuple[Callable[..., Any], dict[str, Any]]:
        if self.case.operation is not MoE:
            return self.case.operation, self._arguments | {"tactic": tactic}
        settings = dict(self._arguments)
        x = settings.pop("x")
        return MoE(**settings), {"x": x}

    def _plan(self, tactic: str | None) -> Explanation:
        operation, arguments = self._call(tactic)
        return explain(operation, **arguments)

    def tactics(self) -> list[str | None]:
        """None is the planner's choice. If planning fails, `check` fails too, and says why."""
        try:
            gemms = _gemms(self._plan(None))
        except _FAILURES:
            return [None]
        if not self.case.every_tactic:
            return [None] if any(self._family in (None, kernel.family) for kernel in gemms) else []
        listed = [each for kernel in gemms for each in kernel.tactics if self._family in (None, each.family)]
        barred = {tactic.name for tactic in listed if tactic.refused or tactic.withheld}
        return list(dict.fromkeys(tactic.name for tactic in listed if tactic.name not in barred))

    def compile(self, tactic: str | None) -> None:
        with suppress(*_FAILURES):
            self._plan(tactic)

    def _results(self, tactic: str | None, workspace_bytes: int) -> list[Any]:
        """No memory that the call writes may still hold what the last tactic wrote there."""
        case, memory = self.case, self._memory
        operation, arguments = self._call(tactic)
        if workspace_bytes:
            arguments["workspace"] = memory.upload(np.full(workspace_bytes, 0xFF, np.uint8))
        if isinstance(case.expected, tuple):
            return [memory.take(result) for result in operation(**arguments) if result is not None]
        out = memory.upload(case.arguments.get("out", np.full(case.expected.shape, np.nan, case.dtype)))
        operation(**arguments | {"out": out})
        return [memory.take(out)]

    def check(self, tactic: str | None) -> dict[str, Any]:
        case, error = self.case, math.nan
        try:
            plan = self._plan(tactic)
            tactic_run = " + ".join(dict.fromkeys(kernel.tactic for kernel in _gemms(plan)))
            error = case.error(self._results(tactic, plan.workspace_bytes))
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


def _gemms(plan: Explanation) -> list[Kernel]:
    return [kernel for kernel in plan.kernels if kernel.tactics]


def _compile(trials: list[_Trial], checks: list[tuple[_Trial, str | None]]) -> Events:
    """Fills `checks`. Planning releases the GIL, so the threads compile side by side."""
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS))
    try:
        for done, tactics in enumerate(pool.map(_Trial.tactics, trials)):
            checks += [(trials[done], tactic) for tactic in tactics]
            yield Step("Planning", done + 1, len(trials))
        for done, _ in enumerate(pool.map(lambda check: check[0].compile(check[1]), checks), 1):
            yield Step("Compiling", done, len(checks))
    finally:
        pool.shutdown(cancel_futures=True)


def _timings(device: str, family: str) -> Events:
    layers = [
        (replace(_TIMED_LAYER, **format), tokens) for format in _TIMED_FORMATS for tokens in _TIMED_TOKENS
    ]
    for done, (model, tokens) in enumerate(layers):
        operands = " by ".join(filter(None, [model.format or model.dtype, model.precision]))
        name = f"{operands}, {tokens} tokens"
        yield Step(f"Timing {name}", done, len(layers))
        yield Finding(
            "timings", {"layer": name} | json.loads(_native.time_family(model, device, tokens, family))
        )


def run_checks(device: str, family: str | None) -> Events:
    """Checks the tactics that the planner may choose. With a family, checks and times only its own."""
    memory = memory_of(device)
    yield Finding("library", memory.library)
    yield Step("Preparing", 0, 1)
    trials = [_Trial(case, memory, device, family) for case in cases() + (family_cases() if family else [])]
    checks: list[tuple[_Trial, str | None]] = []
    yield from _compile(trials, checks)
    if not checks:
        raise RuntimeError(f"no case reaches {family}, so nothing shows that it is right")
    failures = 0
    for done, (trial, tactic) in enumerate(checks):
        yield Step(f"Checking {tactic or 'the default'} on {trial.case.name}", done, len(checks))
        check = trial.check(tactic)
        failures += check["failure"] is not None
        yield Finding("checks", check)
    if family and not failures:
        yield from _timings(device, family)
