"""The `train` and `fp8-train` suites: a layer's forward and backward passes, run eagerly."""

import copy
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from contenders import LAYERS, ROUTERS, LayerCall
from torch import Tensor
from work import CHECKED_TOKENS, Batch, Layer, error, normal, swiglu

STEPS = 5
REST_SECONDS = 0.3  # so that no contender starts at the clock that the one before has left
CHECKED_EXPERTS = 2
PRECISIONS = ["bf16", "moiety", "copies"]  # the last two are FP8: weights quantized in each call, or once


def reference_gradients(layer: Layer, batch: Batch, dout: Tensor) -> list[Tensor]:
    """In float32: those of x and the routing weights for the first tokens, and of the first experts."""
    dx, d_weights = (torch.zeros_like(a[:CHECKED_TOKENS]).float() for a in (batch.x, batch.weights))
    dw1, dw2 = (torch.zeros_like(w[:CHECKED_EXPERTS]).float() for w in (layer.w1, layer.w2))
    for e in sorted({*range(len(dw1)), *batch.ids[:CHECKED_TOKENS].flatten().tolist()}):
        token, slot = (batch.ids[: None if e < len(dw1) else CHECKED_TOKENS] == e).nonzero(as_tuple=True)
        operands = batch.x[token], layer.w1[e], layer.w2[e], batch.weights[token, slot]
        x, w1, w2, weights = (operand.detach().float().requires_grad_() for operand in operands)
        (swiglu(x @ w1.T) @ w2.T * weights[:, None]).backward(dout[token].float())
        first = token < CHECKED_TOKENS
        dx.index_add_(0, token[first], x.grad[first])
        d_weights[token[first], slot[first]] = weights.grad[first]
        if e < len(dw1):
            dw1[e], dw2[e] = w1.grad, w2.grad
    return [dx, dw1, dw2, d_weights]


@contextmanager
def trained(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    try:
        yield [tensor.requires_grad_() for tensor in tensors]
    finally:
        for tensor in tensors:
            tensor.requires_grad_(False)


def saved_mib(call: LayerCall) -> float:
    """What the forward pass keeps for the backward pass, besides its inputs and its output."""
    before = torch.cuda.memory_allocated()
    out = call()
    return (torch.cuda.memory_allocated() - before - out.nbytes) / 2**20


def step_us(call: LayerCall, leaves: Sequence[Tensor], dout: Tensor) -> dict[str, float]:
    """Medians over steps that follow one another with no synchronisation, after one to warm up."""
    torch.cuda.synchronize()
    time.sleep(REST_SECONDS)
    steps = [[torch.cuda.Event(enable_timing=True) for _ in range(3)] for _ in range(1 + STEPS)]
    for start, middle, end in steps:
        start.record()
        out = call()
        middle.record()
        torch.autograd.grad(out, leaves, dout)
        end.record()
    torch.cuda.synchronize()
    return {
        key: 1e3 * statistics.median(marks[first].elapsed_time(marks[last]) for marks in steps[1:])
        for key, first, last in (("us", 0, 2), ("forward_us", 0, 1), ("backward_us", 1, 2))
    }


class Step:
    """One batch, and the gradient that reaches the layer's output. A `routed` step also times the router."""

    def __init__(self, layer: Layer, tokens: int, routed: bool) -> None:
        self.layer, self.batch = layer, Batch(layer, tokens)
        self.router = normal(layer.experts, layer.hidden) * layer.hidden**-0.5 if routed else None
        self.dout = normal(tokens, layer.hidden)
        self.expected = reference_gradients(layer, self.batch, self.dout)

    def measure(self, name: str, **options: Any) -> dict[str, float]:
        layer, batch = self.layer, self.batch
        contender = partial(LAYERS[name], **options)
        call = contender(layer, batch)
        with trained(batch.x, layer.w1, layer.w2, batch.weights) as leaves:
            errors = list(map(error, torch.autograd.grad(call(), leaves, self.dout), self.expected))
            figures = {"gradient_error": float(torch.tensor(errors).max()), "saved_mib": saved_mib(call)}
            if (router := self.router) is None:
                return figures | step_us(call, leaves, self.dout)

        def routed_call() -> Tensor:
            routed = copy.copy(batch)
            routed.ids, routed.weights = ROUTERS[name](batch.x @ router.T, layer.top_k)
            return contender(layer, routed)()

        with trained(batch.x, layer.w1, layer.w2, router) as leaves:
            return figures | step_us(routed_call, leaves, self.dout)

    def measure_precision(self, name: str) -> dict[str, float]:
        """One of `PRECISIONS`. Making the copies is not timed."""
        import moiety

        if name != "copies":
            return self.measure("moiety", precision=None if name == "bf16" else "fp8")
        copies = {"fp8_w1": moiety.fp8_copy(self.layer.w1), "fp8_w2": moiety.fp8_copy(self.layer.w2)}
        return self.measure("moiety", precision="fp8", **copies)
