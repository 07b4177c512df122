"""Loading, running and saving transformers' models with Moiety's experts.

Importing this makes `experts_implementation="moiety"` and `MoietyConfig` available to all of them.
"""

from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moiety.transformers import (
    _footprint,
    _importing,
    _llama4,
    _peft,
    _quantizer,
    _saving,
    _selection,
    _sharding,
)
from moiety.transformers._config import MoietyConfig
from moiety.transformers._forward import experts_forward
from moiety.transformers._gate import activation_of
from moiety.transformers._modules import NAME
from moiety.transformers._pretrained import from_pretrained
from moiety.transformers._quantize import pack_experts, quantize_experts

__all__ = [
    "MoietyConfig",
    "activation_of",
    "experts_forward",
    "from_pretrained",
    "pack_experts",
    "quantize_experts",
]

for _registry in (ALL_EXPERTS_FUNCTIONS, ALL_FP8_EXPERTS_FUNCTIONS):
    _registry.register(NAME, experts_forward)
for _part in (_selection, _quantizer, _importing, _footprint, _saving, _sharding, _peft, _llama4):
    _part.install()
