"""What both plug-ins ask of a layer's experts."""

import os

import torch

from moiety._layer import MoE
from moiety._operations import batched_moe
from moiety._quantized import QuantizedWeights

MAX_WORKSPACE_BYTES = 2 << 30
"""A dispatcher could bring every rank's tokens to one. Beyond this they are taken in chunks."""


def precision_for(w1: object) -> str | None:
    """As much of what MOIETY_PRECISION allows as these weights can take. It never quantizes weights."""
    setting = os.environ.get("MOIETY_PRECISION") or None
    if setting not in (None, "fp8", "fp4"):
        raise ValueError(f"MOIETY_PRECISION is {setting!r}; expected fp8 or fp4")
    if setting is None or not isinstance(w1, QuantizedWeights):
        return None
    return setting if w1.format in ("mxfp4", "nvfp4") else "fp8"


def has_fp8_blocks(w1: object) -> bool:
    """Whether x is best sent as a low-latency dispatcher quantizes it."""
    return isinstance(w1, QuantizedWeights) and w1.format == "fp8_block" and w1.block == (128, 128)


def batched(
    experts: MoE,
    x: torch.Tensor,
    counts: torch.Tensor,
    x_scale: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """For a low-latency dispatcher's x [E,C,H]. Its combine applies the routing weights."""
    is_first = experts.tensor_parallel is None or experts.tensor_parallel[0] == 0
    batched_moe(
        x,
        experts.w1,
        experts.w2,
        counts,
        activation=experts.activation,
        bias1=experts.bias1,
        bias2=experts.bias2 if is_first else None,
        x_scale=x_scale,
        batch_invariant=experts.batch_invariant,
        precision=experts.precision,
        out=out,
    )
