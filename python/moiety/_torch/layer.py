"""A whole layer, composed of the differentiable functions."""

from typing import Any

import torch
from torch import Tensor

from moiety._layer import MoE, SharedExpert
from moiety._operations import fused_moe, grouped_gemm, route
from moiety._quantized import QuantizedWeights

_ROUTER = ("score", "renormalize", "groups", "top_groups", "scale", "max_sms")
_ALL_EXPERTS = ("activation", "fast_accumulation", "batch_invariant", "max_workspace_bytes", "max_sms")
_ROUTED = ("bias1", "hidden_scale", "first_expert", "expert_map", "weight_on_input", "expert_activation")


def _one_expert(array: Any) -> Any:
    return array if array is None or isinstance(array, QuantizedWeights) else array[None]


def linear(x: Tensor, weight: Any, bias: Any = None, max_sms: int | None = None) -> Tensor:
    """`x @ weight.T + bias`, in float32."""
    offsets = torch.full((1,), x.shape[0], device=x.device)  # int32 would bound a dynamic size
    result: Tensor = grouped_gemm(
        x, weight[None], offsets, bias=_one_expert(bias), out_dtype=torch.float32, max_sms=max_sms
    )
    return result


def shared_expert(x: Tensor, shared: SharedExpert, **options: Any) -> Tensor:
    """`options` are those of `fused_moe`."""
    ids = torch.zeros(x.shape[0], 1, dtype=torch.int32, device=x.device)
    if shared.gate is None:
        weights = torch.ones_like(ids, dtype=torch.float32)
    else:
        weights = linear(x, shared.gate[None], max_sms=options.get("max_sms")).sigmoid()
    w1, w2, bias1, bias2 = [_one_expert(array) for array in shared[:4]]
    result: Tensor = fused_moe(x, w1, w2, ids, weights, bias1=bias1, bias2=bias2, **options)
    return result


def _settings(layer: MoE, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(layer, name) for name in names}


def _is_first(rank: tuple[int, int] | None) -> bool:
    return rank is None or rank[0] == 0


def call(given: dict[str, Any], grad: bool) -> Tensor:
    """A call of a `moiety.MoE`, from its arguments by name. The layer has its own dtype, so no autocast."""
    layer, x, logits, ids, weights = [given[name] for name in ("layer", "x", "logits", "ids", "weights")]
    if not torch.compiler.is_compiling():
        layer._keeper.require_same_memory()
    with torch.autocast(x.device.type, enabled=False):
        if ids is None:
            if logits is None:
                logits = linear(x, layer.router_weight, layer.router_bias, layer.max_sms)
            ids, weights = route(logits, layer.top_k, bias=layer.selection_bias, **_settings(layer, _ROUTER))
        adds_bias2, options = _is_first(layer.tensor_parallel), _settings(layer, _ALL_EXPERTS)
        out: Tensor = fused_moe(
            x,
            layer.w1,
            layer.w2,
            ids,
            weights,
            bias2=layer.bias2 if adds_bias2 else None,
            x_scale=layer.x_scale if given["x_scale"] is None else given["x_scale"],
            **_settings(layer, _ROUTED),
            **options,
        )
        if layer.shared is None or not _is_first(layer.expert_parallel):
            return out
        shared = layer.shared if adds_bias2 else layer.shared._replace(bias2=None)
        return out + shared_expert(x, shared, **options)
