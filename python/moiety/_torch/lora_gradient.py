"""The backward pass of a grouped GEMM's adapter, as grouped GEMMs and wgrads with a rank-sized side."""

import torch
from torch import Tensor

from moiety._activation import Activation
from moiety._gradients import grouped_wgrad
from moiety._lora import LoRA, parts_of
from moiety._operations import grouped_gemm
from moiety._torch.table import Given


def _gates_and_ups(dz: Tensor, activation: str | Activation) -> list[Tensor]:
    """Every layout is runs of gates and runs of ups, in turn."""
    layout, width = getattr(activation, "layout", "gate_up"), dz.shape[1] // 2
    run = {"interleaved": 1, "interleaved32": 32}.get(layout, max(width, 1))
    column = torch.arange(width, device=dz.device)
    start = column // run * run
    halves = [dz[:, start + column], dz[:, start + column + (width - start).clamp(max=run)]]
    return halves[::-1] if layout == "up_gate" else halves


def _of_adapter(given: Given, dz: Tensor, lora: LoRA, index: int, found: Given) -> list[Tensor]:
    """The gradients of one adapter's a and b, in float32."""
    offsets, alpha, adapters, max_sms = (given[name] for name in ("offsets", "alpha", "adapters", "max_sms"))
    scale = lora.scale * (1.0 if alpha is None else alpha.float() if isinstance(alpha, Tensor) else alpha)

    def own(rows: Tensor) -> Tensor:
        return rows if adapters is None else rows.where((adapters == index)[:, None], 0)

    def multiply(rows: Tensor, factor: Tensor, by: Tensor | float | None = None) -> Tensor:
        w = factor.to(rows.dtype).expand(len(offsets), -1, -1)
        return own(grouped_gemm(rows, w, offsets, alpha=by, max_sms=max_sms))

    def gradient(dy: Tensor, rows: Tensor, factor: Tensor) -> Tensor:
        by_expert: Tensor = grouped_wgrad(dy, rows, offsets, out_dtype=torch.float32, max_sms=max_sms)
        return by_expert.sum_to_size(factor.shape)

    x, dz = own(given["x"]), own(dz)
    g, h = multiply(dz, lora.b.mT, scale), multiply(x, lora.a, scale)
    if "x" in found:
        found["x"] += multiply(g, lora.a.mT)
    if "alpha" in found:
        found["alpha"] += (multiply(dz, lora.b.mT, lora.scale).float() * multiply(x, lora.a)).sum(1)
    return [gradient(g, x, lora.a), gradient(dz, h, lora.b)]


def lora_gradients(given: Given, dz: Tensor, found: Given) -> list[Tensor]:
    """Those of the factors, from that of the preactivation.

    It adds the adapter's part to what `found` has of x's gradient, and of each row's term of alpha's.
    """
    parts, results = parts_of(given["lora"]), []
    columns = [dz] if len(parts) == 1 else _gates_and_ups(dz, given["activation"])
    for part, dy in zip(parts, columns, strict=True):
        if part is None:
            continue
        stacked = zip(part.a, part.b, strict=True) if part.a.ndim == 4 else [(part.a, part.b)]
        pairs = [_of_adapter(given, dy, LoRA(a, b, part.scale), i, found) for i, (a, b) in enumerate(stacked)]
        for factor, gradients in zip((part.a, part.b), zip(*pairs, strict=True), strict=True):
            results.append(torch.stack(gradients).to(factor.dtype).reshape(factor.shape))
    return results
