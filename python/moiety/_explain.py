"""What a call would do."""

import inspect
import json
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ParamSpec, TypeVar

from moiety._arrays import LIBRARIES
from moiety._backward import fused_moe_backward, grouped_sum, route_backward
from moiety._dispatch import OPERATIONS
from moiety._fp8_copy import fp8_copy, with_first_matrix
from moiety._gradients import grouped_dglu, grouped_wgrad
from moiety._layer import MoE
from moiety._operations import batched_moe, combine, fused_moe, grouped_gemm, permute, route
from moiety._scales import quantize_mxfp8, swizzle_scales, unswizzle_scales

P = ParamSpec("P")
T = TypeVar("T", "Tactic", "Kernel", "Explanation")

_OPERATIONS = (
    grouped_gemm,
    grouped_dglu,
    grouped_wgrad,
    route,
    fused_moe,
    fused_moe_backward,
    batched_moe,
    route_backward,
    grouped_sum,
    permute,
    combine,
    swizzle_scales,
    unswizzle_scales,
    quantize_mxfp8,
    fp8_copy,
)


@dataclass(frozen=True)
class Tactic:
    """One way to run a step. `refused` is None, or why this call cannot use it.

    `withheld` is None, or why the call uses it only if it is named.
    """

    name: str
    family: str
    shared_bytes: int
    refused: str | None
    blocks_per_sm: int | None = None
    estimated_us: float | None = None
    withheld: str | None = None

    def __str__(self) -> str:
        if self.refused is not None:
            return f"{self.name} (refused: {self.refused})"
        return self.name if self.withheld is None else f"{self.name} (withheld: {self.withheld})"


@dataclass(frozen=True)
class Kernel:
    """One step: the tactic chosen for it, and all that were considered. `tuned` choices were measured.

    A GEMM's `dtype` is that of the rows that it multiplies, after any quantizing.
    """

    step: str
    family: str
    tactic: str
    shared_bytes: int
    tactics: tuple[Tactic, ...]
    blocks: int | None = None
    tuned: bool = False
    dtype: str | None = None

    def __str__(self) -> str:
        details = [self.family]
        if self.tactic:
            details.append(f"tactic {self.tactic}{' (tuned)' * self.tuned}")
        if self.dtype:
            details.append(f"in {self.dtype}")
        if self.blocks:
            details.append(f"{self.blocks} block{'s' * (self.blocks > 1)}")
        if self.shared_bytes:
            details.append(f"{self.shared_bytes:,} bytes of shared memory")
        return f"{self.step}: {', '.join(details)}"


@dataclass(frozen=True)
class Explanation:
    """A call's plan. The kernels are in launch order, and run once for each chunk of tokens."""

    operation: str
    device: str
    workspace_bytes: int
    chunks: int
    kernels: tuple[Kernel, ...]

    def __str__(self) -> str:
        chunks = f" in {self.chunks} chunks" if self.chunks > 1 else ""
        title = f"{self.operation} on {self.device}{chunks}, {self.workspace_bytes:,} bytes of workspace"
        withheld = dict.fromkeys(
            f"The {tactic.family} family {tactic.withheld}."
            for kernel in self.kernels
            for tactic in kernel.tactics
            if tactic.withheld and tactic.family != kernel.family
        )
        return "\n  ".join([title, *map(str, self.kernels), *withheld])


def _from_json(kind: type[T], values: dict[str, Any], **parsed: Any) -> T:
    """A later library may say more than these classes hold."""
    values = values | parsed
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})


def parse_explanation(text: str) -> Explanation:
    def kernel(values: dict[str, Any]) -> Kernel:
        return _from_json(
            Kernel, values, tactics=tuple(_from_json(Tactic, each) for each in values["tactics"])
        )

    plan = json.loads(text)
    return _from_json(Explanation, plan, kernels=tuple(map(kernel, plan["kernels"])))


def explain(op: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs) -> Explanation:
    """The kernels, tactics and workspace that `op(*args, **kwargs)` would use.

    It checks the arguments and compiles what is missing, but runs nothing.
    """
    if not isinstance(op, MoE) and not any(op is operation for operation in _OPERATIONS):
        names = ", ".join(f"moiety.{operation.__name__}" for operation in _OPERATIONS)
        raise TypeError(f"explain: op must be one of {names} or a moiety.MoE, got {reprlib.repr(op)}")
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = tuple(bound.arguments.values())
    if op is fp8_copy:
        arguments = with_first_matrix(*arguments)
    name, arguments = ("MoE", op._arguments(arguments)) if isinstance(op, MoE) else (op.__name__, arguments)
    return parse_explanation(OPERATIONS[name].explain(LIBRARIES[type(arguments[0])], arguments))
