"""`moiety::combine` and its backward pass, which is made of torch's own gathers and sums."""

from typing import Any

import torch
from torch import Tensor

from moiety import _operations
from moiety._torch.named import deliver, empty_gradients, named, parameters_of
from moiety._torch.table import Given


@named([*parameters_of("combine"), "out_dtype"], "Tensor")
def combine(given: Given) -> Tensor:
    y, out_dtype = given["y"], given.pop("out_dtype")
    out = None if out_dtype is None else y.new_empty(len(given["rows"]), y.shape[1], dtype=out_dtype)
    result: Tensor = _operations.combine(**given, out=out)
    return result


@combine.fake
def _(given: Given) -> Tensor:
    y: Tensor = given["y"]
    return y.new_empty(given["rows"].shape[0], y.shape[1], dtype=given["out_dtype"])


@named(["dout", "y", "weights", "rows", "needs"])
def combine_backward(given: Given) -> list[Tensor]:
    dout, y, weights, rows, needs = (given[name] for name in ("dout", "y", "weights", "rows", "needs"))
    found = {"weights": weights.new_zeros(weights.shape)}
    if y.numel() == 0 or rows.numel() == 0:
        found["y"] = y.new_zeros(y.shape)
        return [found[name] for name in needs]
    live = (rows >= 0) & (rows < len(y))
    if "y" in needs:
        by_slot = torch.mul(weights[..., None], dout[:, None], out=y.new_empty(*rows.shape, y.shape[1]))
        # It sums repeated rows in a fixed order, and skips the padding row.
        padded = torch.ops.aten.embedding_dense_backward(
            by_slot, rows.where(live, len(y)), len(y) + 1, len(y), False
        )
        found["y"] = padded[:-1]
    if "weights" in needs:
        dout = dout.float()
        for slot, chosen in enumerate(rows.where(live, 0).unbind(1)):
            found["weights"][:, slot] = (y.index_select(0, chosen) * dout).sum(1)
        found["weights"].masked_fill_(~live, 0)
    return [found[name] for name in needs]


combine_backward.fake(empty_gradients)
combine.differentiate(combine_backward, ("y", "weights"))


def call(given: Given, grad: bool) -> Any:
    """The public function, from its arguments by name."""
    out = given["out"]
    return deliver("combine", combine(given | {"out_dtype": None if out is None else out.dtype}), out)
