"""The function that transformers calls in place of an experts module's own forward pass."""

from typing import Any

import torch
from torch import Tensor

import moiety
from moiety.transformers import _gate, _weights

NAME = "moiety"


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """[T,H] in the dtype of `hidden_states`. A slot whose id is no local expert's adds nothing."""
    up = _weights.up_name(module)
    w1, w2 = _weights.matrices(module, up), _weights.matrices(module, "down_proj")
    bias1 = bias2 = None
    if module.has_bias:
        bias1, bias2 = _weights.local(getattr(module, up + "_bias")), _weights.local(module.down_proj_bias)

    x = hidden_states
    if isinstance(w1, Tensor) and x.dtype != w1.dtype and not torch.is_autocast_enabled(x.device.type):
        x = x.to(w1.dtype)

    activation = _gate.recognised(module, w1.shape[1])
    has_norm = getattr(module, "has_post_expert_norm", False)
    if activation is not None and not has_norm:
        out = moiety.fused_moe(
            x, w1, w2, top_k_index, top_k_weights, activation=activation, bias1=bias1, bias2=bias2
        )
    else:
        rows, offsets, places = moiety.permute(x, top_k_index, w1.shape[0])
        hidden = moiety.grouped_gemm(rows, w1, offsets, bias=bias1, activation=activation)
        if activation is None:
            hidden = _gate.function_of(module)(hidden).to(hidden.dtype)
        y = moiety.grouped_gemm(hidden, w2, offsets, bias=bias2)
        if has_norm:
            y = module._apply_post_expert_norm(y, _experts_of_rows(offsets, len(y)))
        out = moiety.combine(y, places, top_k_weights)
    result: Tensor = out if out.dtype == hidden_states.dtype else out.to(hidden_states.dtype)
    return result


def _experts_of_rows(offsets: Tensor, count: int) -> Tensor:
    """Rows that no slot has count as the last expert's."""
    rows = torch.arange(count, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, rows, right=True).clamp(max=len(offsets) - 1)
