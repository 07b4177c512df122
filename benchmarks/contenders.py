"""Each contender turns a problem into a call. Only the call is timed."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import glue
import torch
from torch import Tensor
from work import Batch, Layer, empty, normal, swiglu

Call = Callable[[], object]
LayerCall = Callable[[], Tensor]

DEEPGEMM_PADDING = 128
SORTED_TOKENS = 1024  # too many for the small-batch kernels
MODULES = {
    "moiety": "moiety",
    "invariant": "moiety",
    "mma": "moiety",
    "torch": "torch",
    "transformers": "transformers",
    "deepgemm": "deep_gemm",
}


def expert_of_row(sizes: Tensor) -> Tensor:
    return torch.arange(len(sizes), device="cuda").repeat_interleave(sizes).int()


def moiety_layer(layer: Layer, batch: Batch, **options: Any) -> LayerCall:
    import moiety

    return lambda: moiety.fused_moe(batch.x, layer.w1, layer.w2, batch.ids, batch.weights, **options)


def mma_tactics(operation: Callable[..., Tensor], *arrays: Tensor, **options: Any) -> tuple[str, ...]:
    """For each GEMM, the mma tactic that the planner ranks first."""
    import moiety

    names = []
    for step in moiety.explain(operation, *arrays, **options).kernels:
        listed = [tactic for tactic in step.tactics if tactic.family == "mma"]
        if offered := [tactic for tactic in listed if not tactic.refused]:
            names.append(min(offered, key=lambda tactic: tactic.estimated_us or 0).name)
        elif listed:
            raise ValueError(f"{step.step} has no mma tactic: {listed[0]}")
    if not names:
        raise ValueError("no step lists an mma tactic")
    return tuple(names)


def mma_layer(layer: Layer, batch: Batch) -> LayerCall:
    import moiety

    # A small batch lists the GEMMs' tactics only if some are named, so a large one supplies the names.
    copies = math.ceil(SORTED_TOKENS / len(batch.x))
    x, ids, weights = (array.repeat(copies, 1) for array in (batch.x, batch.ids, batch.weights))
    named = mma_tactics(moiety.fused_moe, x, layer.w1, layer.w2, ids, weights)
    arrays = batch.x, layer.w1, layer.w2, batch.ids, batch.weights
    return partial(moiety.fused_moe, *arrays, tactic=mma_tactics(moiety.fused_moe, *arrays, tactic=named))


def transformers_layer(layer: Layer, batch: Batch) -> LayerCall:
    from transformers.integrations.moe import grouped_mm_experts_forward

    module: Any = SimpleNamespace(
        gate_up_proj=layer.w1,
        down_proj=layer.w2,
        num_experts=layer.experts,
        has_bias=False,
        has_gate=True,
        is_transposed=False,
        _apply_gate=swiglu,
        _is_expert_parallel=False,
    )
    ids = batch.ids.long()
    return lambda: grouped_mm_experts_forward(module, batch.x, ids, batch.weights)


def torch_layer(layer: Layer, batch: Batch) -> LayerCall:
    row, _ = batch.padded(1)

    def call() -> Tensor:
        z = torch._grouped_mm(glue.spread(batch.x, row, len(row)), layer.w1.mT, batch.ends)
        y = torch._grouped_mm(glue.swiglu(z, row), layer.w2.mT, batch.ends)
        return glue.combine(y, row, batch.weights)

    return call


def deepgemm_layer(layer: Layer, batch: Batch) -> LayerCall:
    from deep_gemm import m_grouped_bf16_gemm_nt_contiguous as gemm

    row, sizes = batch.padded(DEEPGEMM_PADDING)
    groups, rows = expert_of_row(sizes), int(sizes.sum())

    def call() -> Tensor:
        z, y = empty(rows, 2 * layer.intermediate), empty(rows, layer.hidden)
        gemm(glue.spread(batch.x, row, rows), layer.w1, z, groups)
        gemm(glue.swiglu(z, row), layer.w2, y, groups)
        return glue.combine(y, row, batch.weights)

    return call


def moiety_gemm(w: Tensor, batch: Batch) -> Call:
    import moiety

    x = normal(batch.ids.numel(), w.shape[2])
    return lambda: moiety.grouped_gemm(x, w, batch.ends)


def mma_gemm(w: Tensor, batch: Batch) -> Call:
    import moiety

    arrays = normal(batch.ids.numel(), w.shape[2]), w, batch.ends
    return partial(moiety.grouped_gemm, *arrays, tactic=mma_tactics(moiety.grouped_gemm, *arrays)[0])


def torch_gemm(w: Tensor, batch: Batch) -> Call:
    x = normal(batch.ids.numel(), w.shape[2])
    return lambda: torch._grouped_mm(x, w.mT, batch.ends)


def deepgemm_gemm(w: Tensor, batch: Batch) -> Call:
    from deep_gemm import m_grouped_bf16_gemm_nt_contiguous as gemm

    row, sizes = batch.padded(DEEPGEMM_PADDING)
    x, groups = empty(int(sizes.sum()), w.shape[2]).zero_(), expert_of_row(sizes)
    x[row] = normal(len(row), w.shape[2])
    out = empty(len(x), w.shape[1])
    return lambda: gemm(x, w, out, groups)


def moiety_router(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    import moiety

    return moiety.route(logits, top_k)


def torch_router(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    top, ids = logits.topk(top_k)
    return ids, top.softmax(-1, dtype=torch.float32)


LAYERS: dict[str, Callable[[Layer, Batch], LayerCall]] = {
    "transformers": transformers_layer,
    "torch": torch_layer,
    "deepgemm": deepgemm_layer,
    "moiety": moiety_layer,
    "invariant": partial(moiety_layer, batch_invariant=True),
    "mma": mma_layer,
}
GEMMS = {"torch": torch_gemm, "deepgemm": deepgemm_gemm, "moiety": moiety_gemm, "mma": mma_gemm}
ROUTERS = {"transformers": torch_router, "moiety": moiety_router}  # of the contenders that train
