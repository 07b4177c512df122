"""`moiety::fused_moe_layer`: a whole layer, as the C library composes it, and its backward pass."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moiety import _dispatch
from moiety._backward import DIFFERENTIABLE, fused_moe_backward, grouped_sum, route_backward
from moiety._bound import in_order
from moiety._gradients import grouped_wgrad
from moiety._layer import SETTINGS
from moiety._operations import grouped_gemm
from moiety._quantized import QuantizedWeights
from moiety._torch.named import deliver, empty_gradients, listed, named, parameters_of
from moiety._torch.route import SCORING
from moiety._torch.table import Given


class Saved(NamedTuple):
    """The outputs of a call that saves, as in moiety_layer_args. An operator gives absent ones 1 axis."""

    out: Tensor
    preactivation: Tensor
    shared_preactivation: Tensor
    saved_gate: Tensor
    saved_logits: Tensor
    saved_ids: Tensor
    saved_weights: Tensor


_ROUTED = [name for name in parameters_of("fused_moe_backward") if name not in ("tactic", "needs", "dout")]
_SHARED = ("shared_w1", "shared_w2", "shared_bias1", "shared_bias2", "shared_gate")
_ROUTER = ("router_weight", "router_bias")


def _is_present(saved: Tensor | None) -> bool:
    return saved is not None and saved.ndim == 2


@named(
    ["x", "logits", "ids", "weights", "adapters", "out_dtype", "save", *SETTINGS],
    f"({', '.join(['Tensor'] * len(Saved._fields))})",
)
def fused_moe_layer(given: Given) -> tuple[Tensor | None, ...]:
    x, out_dtype = given["x"], given["out_dtype"]
    out = None if out_dtype is None else x.new_empty(x.shape, dtype=out_dtype)
    result = _dispatch.call("MoE", in_order(given | {"out": out}), out)
    return tuple(result) if given["save"] else (result, *[None] * (len(Saved._fields) - 1))


@fused_moe_layer.fake
def _(given: Given) -> tuple[Tensor, ...]:
    x, top_k, rank = given["x"], given["top_k"], given["expert_parallel"]
    tokens, routes = x.shape[0], given["ids"] is None
    has_shared = bool(given["shared_w1"].tensors) and (rank is None or rank[0] == 0)
    shapes: dict[str, tuple[tuple[int, int], torch.dtype]] = {}
    if given["save"]:
        shapes["preactivation"] = (tokens * top_k, given["w1"].shape[1]), x.dtype
        if has_shared:
            shapes["shared_preactivation"] = (tokens, given["shared_w1"].shape[-2]), x.dtype
        if has_shared and given["shared_gate"] is not None:
            shapes["saved_gate"] = (tokens, 1), torch.float32
        if routes and given["logits"] is None:
            shapes["saved_logits"] = (tokens, given["router_weight"].shape[0]), torch.float32
        if routes:
            shapes["saved_ids"] = (tokens, top_k), torch.int32
            shapes["saved_weights"] = (tokens, top_k), torch.float32
    saved = [shapes.get(name, (0, x.dtype)) for name in Saved._fields[1:]]
    return x.new_empty(x.shape, dtype=given["out_dtype"]), *(
        x.new_empty(s, dtype=dtype) for s, dtype in saved
    )


class _Backward:
    """One backward pass through the layer's parts, in turn. Each adds its gradients to `found`."""

    def __init__(self, given: Given) -> None:
        self.given, self.needs, self.x = given, set(given["needs"]), given["x"]
        dout = given["dout"]  # None if only the logits are used
        self.dout = torch.zeros_like(self.x) if dout is None else dout.to(self.x.dtype).contiguous()
        self.found: dict[str, Tensor] = {}

    def routed_experts(self) -> None:
        given, needs = self.given, self.needs & set(DIFFERENTIABLE)
        computes_logits, routes = _is_present(given["saved_logits"]), _is_present(given["saved_ids"])
        through_router = "logits" in self.needs or (computes_logits and bool(self.needs & {"x", *_ROUTER}))
        experts = {name: given[name] for name in _ROUTED}
        if routes:
            experts |= {"ids": given["saved_ids"], "weights": given["saved_weights"]}
        gradients = fused_moe_backward(
            self.dout, **experts, needs=needs | {"weights"} if through_router else needs
        )
        self.found |= {name: getattr(gradients, name) for name in needs}
        if not through_router:
            return
        logits = given["saved_logits" if computes_logits else "logits"]
        d_logits = route_backward(
            gradients.weights, logits, experts["ids"], **{name: given[name] for name in SCORING}
        )
        if computes_logits:
            if given["d_saved_logits"] is not None:
                d_logits += given["d_saved_logits"]
            self._linear(d_logits, *_ROUTER)
        else:
            self.found["logits"] = d_logits

    def shared_expert(self) -> None:
        given, gate = self.given, self.given["saved_gate"]
        if not _is_present(given["shared_preactivation"]):
            return
        needs = {name.removeprefix("shared_") for name in self.needs & {"x", *_SHARED}}
        through_gate = _is_present(gate) and bool(needs & {"x", "gate"})
        needs.discard("gate")
        ids = self.x.new_zeros(len(self.x), 1, dtype=torch.int32)
        parts: dict[str, Any] = {name: given[f"shared_{name}"] for name in ("w1", "w2", "bias1", "bias2")}
        parts = {name: part[None] if isinstance(part, Tensor) else part for name, part in parts.items()}
        gradients = fused_moe_backward(
            self.dout,
            self.x,
            **parts,
            ids=ids,
            weights=gate if _is_present(gate) else torch.ones_like(ids, dtype=torch.float32),
            preactivation=given["shared_preactivation"],
            activation=given["activation"],
            precision=None if isinstance(given["w1"], QuantizedWeights) else given["precision"],
            needs=needs | {"weights"} if through_gate else needs,
            max_sms=given["max_sms"],
        )
        self.found |= {f"shared_{name}": getattr(gradients, name)[0] for name in needs - {"x"}}
        if "x" in needs:
            self.found["x"] += gradients.x
        if through_gate:
            self._linear(gradients.weights * gate * (1 - gate), "shared_gate")

    def _linear(self, dy: Tensor, weight: str, bias: str | None = None) -> None:
        """Through `x @ weight.T + bias`, as GEMMs with one group."""
        w, max_sms = self.given[weight], self.given["max_sms"]
        rows, width = dy.shape
        offsets, rounded = torch.full((1,), rows, device=dy.device), dy.to(w.dtype)
        if "x" in self.needs:
            transposed = w.expand(1, width, -1).mT
            grouped_gemm(rounded, transposed, offsets, out=self.found["x"], accumulate=True, max_sms=max_sms)
        if weight in self.needs:
            self.found[weight] = grouped_wgrad(rounded, self.x.to(w.dtype), offsets, max_sms=max_sms).view(
                w.shape
            )
        if bias is not None and bias in self.needs:
            self.found[bias] = grouped_sum(dy, offsets, max_sms=max_sms)[0].to(self.given[bias].dtype)


@named(
    ["dout", "d_saved_logits", "logits", "needs", *Saved._fields[1:], *_ROUTED, *_SHARED, *_ROUTER, *SCORING]
)
def fused_moe_layer_backward(given: Given) -> list[Tensor]:
    backward = _Backward(given)
    backward.routed_experts()
    backward.shared_expert()
    return listed(backward.found, given["needs"])


def _unused(known: Given) -> tuple[str, ...]:
    if not known["save"]:
        raise ValueError("moiety::fused_moe_layer needs save=True for a backward pass")
    router = () if _is_present(known["saved_logits"]) else _ROUTER
    return router if _is_present(known["shared_preactivation"]) else (*router, *_SHARED)


fused_moe_layer_backward.fake(empty_gradients)
fused_moe_layer.differentiate(
    fused_moe_layer_backward, (*DIFFERENTIABLE, "logits", *_SHARED, *_ROUTER), Saved._fields, _unused
)


def call(given: Given, grad: bool) -> Any:
    """The operation "MoE", from its arguments by name. A layer has its own dtype, so there is no autocast."""
    out, rank = given["out"], given["tensor_parallel"]
    changes = {"save": grad or bool(given["save"]), "out_dtype": None if out is None else out.dtype}
    if rank is not None and rank[0] != 0:  # which adds neither, and so has no gradient for them
        changes |= {"bias2": None, "shared_bias2": None}
    outputs = fused_moe_layer(given | changes)
    return outputs if given["save"] else deliver("MoE", outputs[0], out)
