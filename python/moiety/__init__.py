"""Mixture-of-Experts layers and grouped GEMMs for NVIDIA GPUs and the CPU.

T tokens, E experts, k top-k, H hidden width, I expert width, M rows in all.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from moiety import _native, _nvrtc, _torch_hooks
from moiety._activation import Activation
from moiety._backward import MoeGradients, fused_moe_backward, grouped_sum, route_backward
from moiety._checkpoint.composed import ComposedMoE
from moiety._checkpoint.load import load_layer
from moiety._explain import Explanation, Kernel, Tactic, explain
from moiety._files import Tuning, autotune, forget_tuning, load_bundle
from moiety._fp8_copy import fp8_copy
from moiety._gradients import DgluGradients, grouped_dglu, grouped_wgrad
from moiety._layer import MoE, SharedExpert
from moiety._layout import QuantizedLayout
from moiety._lora import LoRA
from moiety._operations import (
    Permuted,
    Routing,
    batched_moe,
    combine,
    fused_moe,
    grouped_gemm,
    permute,
    route,
)
from moiety._quantized import QuantizedWeights, quantize
from moiety._scales import Mxfp8, quantize_mxfp8, swizzle_scales, unswizzle_scales
from moiety._shard import WidthSlice, slice_experts, slice_width

__all__ = [
    "Activation",
    "ComposedMoE",
    "DgluGradients",
    "Explanation",
    "Kernel",
    "LoRA",
    "MoE",
    "MoeGradients",
    "Mxfp8",
    "Permuted",
    "QuantizedLayout",
    "QuantizedWeights",
    "Routing",
    "SharedExpert",
    "Tactic",
    "Tuning",
    "WidthSlice",
    "__version__",
    "autotune",
    "batched_moe",
    "combine",
    "explain",
    "forget_tuning",
    "fp8_copy",
    "fused_moe",
    "fused_moe_backward",
    "grouped_dglu",
    "grouped_gemm",
    "grouped_sum",
    "grouped_wgrad",
    "load_bundle",
    "load_layer",
    "permute",
    "quantize",
    "quantize_mxfp8",
    "route",
    "route_backward",
    "slice_experts",
    "slice_width",
    "swizzle_scales",
    "unswizzle_scales",
]

__version__: str = _native.version()

_nvrtc.announce_wheels()
_torch_hooks.connect()

if not TYPE_CHECKING:

    def __getattr__(name):
        """`moiety.nn` imports torch, so it is loaded on first use."""
        if name == "nn":
            return import_module("moiety.nn")
        raise AttributeError(f"module 'moiety' has no attribute {name!r}")
