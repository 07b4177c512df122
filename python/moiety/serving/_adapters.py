"""An engine's stacks of LoRA adapters, read in place. The engines have multiplied each B by its scale."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from moiety._layer import MoE
from moiety._lora import LoRA

_EXPERTS = re.compile(r"(.*\.\d+\.)(\w+\.)experts")  # a layer, and its block

Factors = tuple[Tensor, Tensor]
"""A [L,E,r,K] and B [L,E,N,r]. E is 1 in a factor that the experts share."""


def with_adapters(experts: MoE, up: Sequence[Factors], down: Factors) -> MoE:
    """`up` has the gates' and the ups' factors, or one pair for the whole projection."""
    first, *second = (LoRA(*factors) for factors in up)
    return dataclasses.replace(experts, lora1=(first, second[0]) if second else first, lora2=LoRA(*down))


def in_engines_names(parts: Mapping[str, Any], modules: Collection[str]) -> dict[str, Any]:
    """An adapter's parts, by the names that an engine has for their modules.

    transformers calls a layer's block `mlp`, or has none around the experts. An engine may keep the
    checkpoint's name for it, such as `block_sparse_moe`.
    """
    renames = {}
    for name in modules:
        if (found := _EXPERTS.fullmatch(name)) is None:
            continue
        layer, block = found.groups()
        renames[f"{layer}experts."] = f"{name}."
        if not any(other.startswith(f"{layer}mlp.") for other in modules):
            renames[f"{layer}mlp."] = layer + block

    def renamed(name: str) -> str:
        prefix = next((old for old in renames if f"{name}.".startswith(old)), None)
        return name if prefix is None else f"{name}.".replace(prefix, renames[prefix], 1)[:-1]

    return {renamed(name): part for name, part in parts.items()}
