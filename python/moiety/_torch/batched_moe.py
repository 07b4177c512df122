"""`moiety::batched_moe`, and a form that writes to `out`. Neither has a backward pass.

A copy into `out` would take as long as if every row were filled, so that form mutates its input.
"""

from typing import Any

from torch import Tensor

from moiety import _operations
from moiety._torch.named import named, parameters_of, result_dtype
from moiety._torch.table import Given


@named(parameters_of("batched_moe"), "Tensor")
def batched_moe(given: Given) -> Tensor:
    result: Tensor = _operations.batched_moe(**given)
    return result


@batched_moe.fake
def _(given: Given) -> Tensor:
    x: Tensor = given["x"]
    return x.new_empty(x.shape, dtype=result_dtype(x, None))


@named([*parameters_of("batched_moe"), "out"], "()")
def batched_moe_into(given: Given) -> None:
    _operations.batched_moe(**given)


def call(given: Given, grad: bool) -> Any:
    """The public function, from its arguments by name."""
    if given["out"] is None:
        return batched_moe(given)
    batched_moe_into(given)
    return given["out"]
