"""PEFT's adapters on experts reach the kernels as their two factors.

PEFT puts a ParamWrapper around the module for each adapted parameter, which forms `w + b @ a` in every call.
Here each wrapper hands its factors down as an argument, so no module changes during a call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

from moiety._lora import LoRA
from moiety.transformers import _llama4, _modules, _weights
from moiety.transformers._forward import experts_forward


@use_experts_implementation
class _OfTheInterface(torch.nn.Module):
    pass


_PASS_ARGUMENTS_ON = _OfTheInterface.forward.__code__, _llama4.Llama4TextExperts.forward.__code__


def is_on_projection(wrapper: Any) -> bool:
    """Whether it adapts the matrices of experts, and not their biases or another module."""
    module = wrapper.get_base_layer()
    return _modules.is_experts(module) and wrapper.parameter_name in _modules.projection_names(module)


def applied(wrapper: Any) -> list[str]:
    """The names of the adapters that a call must add to the weights."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def _factors(wrapper: Any, name: str) -> LoRA:
    """Views of PEFT's matrices. Its A has the experts outermost, and its B innermost."""
    a, b = _weights.whole(wrapper.lora_A[name], "weight"), _weights.whole(wrapper.lora_B[name], "weight")
    experts = wrapper.num_experts
    a, b = a.view(experts, -1, a.shape[1]), b.view(b.shape[0], -1, experts)
    return LoRA(a, b.permute(2, 0, 1), wrapper.scaling[name])


def of_projection(wrapper: Any, names: list[str]) -> LoRA:
    """The sum of those adapters, for weights [E,N,K]. Several are one adapter with all their ranks."""
    parts = [_factors(wrapper, name) for name in names]
    # PEFT takes a stack to be [E,K,N] unless it has swapped the two, whatever the model means by it.
    if getattr(wrapper, "_did_swap_in_out_features", False) == wrapper.get_base_layer().is_transposed:
        parts = [LoRA(part.b.mT, part.a.mT, part.scale) for part in parts]
    if len(parts) == 1:
        return parts[0]
    return LoRA(torch.cat([part.a for part in parts], 1), torch.cat([p.b * p.scale for p in parts], 2))


def of_experts(wrappers: list[Any]) -> dict[str, LoRA]:
    """By projection."""
    pairs = zip(wrappers, map(applied, wrappers), strict=True)
    return {each.parameter_name: of_projection(each, names) for each, names in pairs if names}


def of_router(weight: Tensor, wrappers: list[Any]) -> Tensor:
    """The adapted weight itself, which is small."""
    for wrapper in wrappers:
        for name in applied(wrapper):
            part = _factors(wrapper, name)
            weight = weight + (part.b[0] @ part.a[0] * part.scale).to(weight.dtype)
    return weight


def _takes_factors(module: Any) -> bool:
    """Whether a call of it ends in `experts_forward`. An accelerate hook calls the `forward` it found."""
    own = vars(module)
    replaced = own.get("_old_forward") if "_hf_hook" in own else own.get("forward")
    forward = type(module).forward if replaced is None else replaced
    return (
        _modules.is_selected(module)
        and ALL_EXPERTS_FUNCTIONS[_modules.NAME] is experts_forward
        and any(getattr(forward, "__code__", None) is code for code in _PASS_ARGUMENTS_ON)
    )


def forward(original: Callable[..., Any], wrapper: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """In place of a ParamWrapper's. PEFT refuses `adapter_names` itself."""
    if not is_on_projection(wrapper) or not applied(wrapper) or keywords.get("adapter_names") is not None:
        return original(wrapper, *arguments, **keywords)
    module = wrapper.get_base_layer()
    if _takes_factors(module):
        keywords.pop("adapter_names", None)
        keywords["adapters"] = keywords.get("adapters", {}) | of_experts([wrapper])
        return wrapper.base_layer(*arguments, **keywords)
    if _modules.is_quantized(module, wrapper.parameter_name):
        raise NotImplementedError(
            f"{type(module).__name__}.{wrapper.parameter_name} is quantized, so its adapter needs "
            f'experts_implementation="{_modules.NAME}" and a `forward` that has not been replaced'
        )
    return original(wrapper, *arguments, **keywords)
