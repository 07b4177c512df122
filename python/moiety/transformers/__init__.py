"""Importing this makes `experts_implementation="moiety"` available to transformers' models."""

from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moiety.transformers import _adapters, _saving, _selection
from moiety.transformers._forward import experts_forward
from moiety.transformers._gate import activation_of
from moiety.transformers._modules import NAME
from moiety.transformers._quantize import pack_experts, quantize_experts

__all__ = ["activation_of", "experts_forward", "pack_experts", "quantize_experts"]

for _registry in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
    _registry.register(NAME, experts_forward)
_selection.install()
_saving.install()
_adapters.install()
