"""`moiety::fused_moe` and its backward pass."""

from typing import Any

from torch import Tensor

from moiety import _backward, _operations
from moiety._torch.named import (
    deliver,
    empty_gradients,
    listed,
    named,
    parameters_of,
    result_dtype,
)
from moiety._torch.table import Given


@named([*parameters_of("fused_moe"), "out_dtype", "save"], "(Tensor, Tensor)")
def fused_moe(given: Given) -> tuple[Tensor, Tensor]:
    """The result, and the preactivation, which is empty without `save`."""
    x, save, out_dtype = given["x"], given.pop("save"), given.pop("out_dtype")
    out = None if out_dtype is None else x.new_empty(x.shape, dtype=out_dtype)
    result: Any = _operations.fused_moe(**given, out=out, return_preactivation=save)
    return result if save else (result, result.new_empty(0))


@fused_moe.fake
def _(given: Given) -> tuple[Tensor, Tensor]:
    x = given["x"]
    out = x.new_empty(x.shape, dtype=result_dtype(x, given["out_dtype"]))
    return out, x.new_empty(given["ids"].numel(), given["w1"].shape[1]) if given["save"] else out.new_empty(0)


@named(name for name in parameters_of("fused_moe_backward") if name != "tactic")
def fused_moe_backward(given: Given) -> list[Tensor]:
    dout = (
        given.pop("dout").to(given["x"].dtype).contiguous()
    )  # an expanded one would take the slowest kernels
    gradients = _backward.fused_moe_backward(dout, **given)
    return listed({name: getattr(gradients, name) for name in given["needs"]}, given["needs"])


def _unused(known: Given) -> tuple[()]:
    if not known["save"]:
        raise ValueError("moiety::fused_moe needs save=True for a backward pass")
    return ()


fused_moe_backward.fake(empty_gradients)
fused_moe.differentiate(fused_moe_backward, _backward.DIFFERENTIABLE, ("out", "preactivation"), _unused)


def workspace_cap(given: Given) -> int | None:
    """An operator allocates its own workspace, and keeps within the size of the caller's."""
    cap: int | None = given["max_workspace_bytes"]
    if given["workspace"] is not None and len(given["workspace"]) > 0:
        cap = len(given["workspace"]) if cap is None else min(cap, len(given["workspace"]))
    return cap


def call(given: Given, grad: bool) -> Any:
    """The public function, from its arguments by name."""
    out, cap, both = given["out"], workspace_cap(given), bool(given["return_preactivation"])
    result, preactivation = fused_moe(
        given
        | {"save": grad or both, "out_dtype": None if out is None else out.dtype, "max_workspace_bytes": cap}
    )
    result = deliver("fused_moe", result, out)
    return (result, preactivation) if both else result
