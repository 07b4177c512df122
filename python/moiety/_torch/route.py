"""`moiety::route` and its backward pass."""

from typing import Any

import torch
from torch import Tensor

from moiety import _backward, _operations
from moiety._torch.named import empty_gradients, named, parameters_of
from moiety._torch.table import Given

SCORING = ("score", "renormalize", "scale", "max_sms")
"""The router's settings that its backward pass takes."""


@named(parameters_of("route"), "(Tensor, Tensor)")
def route(given: Given) -> tuple[Tensor, Tensor]:
    """The weights come before the ids, since torch's checks add all outputs onto the first."""
    ids, weights = _operations.route(**given)
    return weights, ids


@route.fake
def _(given: Given) -> tuple[Tensor, Tensor]:
    logits = given["logits"]
    shape = logits.shape[0], given["top_k"]
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@named(["dout", "logits", "ids", "needs", *SCORING], "Tensor")
def route_backward(given: Given) -> Tensor:
    """Not a list, for which torch could not vectorize a Jacobian."""
    scoring = {name: given[name] for name in SCORING}
    d_logits: Tensor = _backward.route_backward(given["dout"], given["logits"], given["ids"], **scoring)
    return d_logits


route_backward.fake(lambda given: empty_gradients(given)[0])
route.differentiate(route_backward, ["logits"], ("weights", "ids"))  # the bias only selects


def call(given: Given, grad: bool) -> Any:
    """The public function, from its arguments by name."""
    weights, ids = route(given)
    return ids, weights
