"""`moiety::route` and its backward pass."""

from typing import Any

import torch
from torch import Tensor

import moiety
from moiety._torch.operator import operator

_OPTIONS = {"score": "str", "renormalize": "bool", "scale": "float", "max_sms": "int?"}  # of both passes
_OPTIONS_SCHEMA = ", ".join(f"{kind} {name}" for name, kind in _OPTIONS.items())


@operator(
    f"(Tensor logits, Tensor? bias, *, int top_k, int groups, int top_groups, {_OPTIONS_SCHEMA}) "
    "-> (Tensor, Tensor)"
)
def route(logits: Tensor, bias: Tensor | None, **options: Any) -> tuple[Tensor, Tensor]:
    """The weights come before the ids, since torch's checks add all outputs onto the first."""
    ids, weights = moiety.route(logits, bias=bias, **options)
    return weights, ids


@route.register_fake
def _(logits: Tensor, bias: Tensor | None, *, top_k: int, **options: Any) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@operator(f"(Tensor d_weights, Tensor logits, Tensor ids, *, {_OPTIONS_SCHEMA}) -> Tensor")
def route_backward(d_weights: Tensor, logits: Tensor, ids: Tensor, **options: Any) -> Tensor:
    d_logits: Tensor = moiety.route_backward(d_weights, logits, ids, **options)
    return d_logits


@route_backward.register_fake
def _(d_weights: Tensor, logits: Tensor, ids: Tensor, **options: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _setup(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Any) -> None:
    ctx.options = {name: keyword_only_inputs[name] for name in _OPTIONS}
    ctx.save_for_backward(inputs[0], output[1])


def _backward(ctx: Any, d_weights: Tensor, d_ids: Tensor) -> tuple[Tensor, None]:
    """The bias only selects, so it has no gradient."""
    return route_backward(d_weights, *ctx.saved_tensors, **ctx.options), None


route.register_autograd(_backward, setup_context=_setup)


def call(given: dict[str, Any], grad: bool) -> Any:
    """The public function, from its arguments by name."""
    options = {name: given[name] for name in ("top_k", "groups", "top_groups", "score", "scale", "max_sms")}
    weights, ids = route(given["logits"], given["bias"], renormalize=bool(given["renormalize"]), **options)
    return ids, weights
