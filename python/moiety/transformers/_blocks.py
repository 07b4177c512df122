"""Blocks whose router is one that Moiety knows run as one layer: logits, routing and experts.

Whenever something else may watch or change a step, as a hook does, the block's own code runs.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moiety import _dispatch
from moiety._bound import in_order
from moiety.transformers import _adapters, _gate, _modules, _weights
from moiety.transformers._forward import experts_forward
from moiety.transformers._fp8 import Stored
from moiety.transformers._patching import wrap

Settings = dict[str, Any]

_USUAL = {"score": "softmax", "renormalize": True, "groups": 1, "top_groups": 1, "scale": 1.0}
_FIXED = {"weight_on_input": False, "first_expert": 0, "save": False}


def _softmax(block: Any, router: Any) -> Settings:
    return {}


def _softmax_as_configured(block: Any, router: Any) -> Settings:
    return {"renormalize": bool(router.norm_topk_prob)}


def _deepseek_v3(block: Any, router: Any) -> Settings:
    return {
        "score": "sigmoid",
        "selection_bias": router.e_score_correction_bias,
        "renormalize": bool(router.norm_topk_prob),
        "groups": router.num_group,
        "top_groups": router.topk_group,
        "scale": float(router.routed_scaling_factor),
    }


def _minimax_m2(block: Any, router: Any) -> Settings:
    return {"score": "sigmoid", "selection_bias": block.e_score_correction_bias}


def _shared(block: Any, x: Tensor) -> Any:
    return block.shared_experts(x)


def _gated_shared(block: Any, x: Tensor) -> Any:
    rows = x.reshape(-1, x.shape[-1])
    return (block.shared_expert(rows) * block.shared_expert_gate(rows).sigmoid()).reshape(x.shape)


class _Kind(NamedTuple):
    routing: Callable[[Any, Any], Settings]
    """From the block and its router, what differs from the usual settings."""
    shared: Callable[[Any, Tensor], Tensor] | None = None
    """The model's own shared expert, whose gate and up are not the one matrix that Moiety's would be."""
    router: str = "gate"
    router_takes_bias: bool = False


_GROUPS = {
    """FlexOlmoSparseMoeBlock MellumSparseMoeBlock OlmoeSparseMoeBlock Qwen3MoeSparseMoeBlock
    Qwen3OmniMoeThinkerTextSparseMoeBlock""": _Kind(_softmax_as_configured),
    "MiniMaxSparseMoeBlock MixtralSparseMoeBlock Qwen3VLMoeTextSparseMoeBlock": _Kind(_softmax),
    "GraniteMoeHybridMoE GraniteMoeMoE GraniteMoeSharedMoE GraniteMoeSWAMoE": _Kind(
        _softmax, router="router"
    ),
    """Qwen2MoeSparseMoeBlock Qwen3NextSparseMoeBlock Qwen4ExpTextSparseMoeBlock
    Qwen4MoeTextSparseMoeBlock""": _Kind(_softmax_as_configured, _gated_shared),
    "Qwen3_5MoeSparseMoeBlock": _Kind(_softmax, _gated_shared),
    """BailingHybridMoE DeepseekV32MoE DeepseekV3MoE Dots1MoE Dots3NoteTextMoE ExaoneMoeSparseMoEBlock
    Glm4MoeLiteMoE Glm4MoeMoE Glm4vMoeTextMoE Glm5NextTextMoE GlmMoeDsaMoE HYV4MoE HYV4VLMoE KimiLinearMoE
    SolarOpenMoE""": _Kind(_deepseek_v3, _shared),
    "MiniMaxM2SparseMoeBlock": _Kind(_minimax_m2, router_takes_bias=True),
}
KINDS = {name: kind for names, kind in _GROUPS.items() for name in names.split()}


def adopt(module: torch.nn.Module) -> None:
    """A checkpoint's own code may use the same names for other blocks."""
    kind: type = type(module)
    if kind.__name__ in KINDS and kind.__module__.startswith("transformers.models."):
        _wrap(kind)


@cache
def _wrap(block_class: Any) -> None:
    if block_class.forward.__module__ == block_class.__module__:  # or another library has replaced it
        wrap(block_class, "forward", partial(_forward, KINDS[block_class.__name__]))


def _forward(
    kind: _Kind, original: Callable[..., Any], block: Any, /, *arguments: Any, **keywords: Any
) -> Any:
    settings = _settings(kind, block, arguments[0]) if len(arguments) == 1 and not keywords else None
    if settings is None:
        return original(block, *arguments, **keywords)
    x, router = arguments[0], getattr(block, kind.router)
    rows = x.reshape(-1, x.shape[-1])
    if _modules.unwrapped(router)[0]._forward_hooks:  # which record its logits for the auxiliary loss
        router(rows, *([settings["selection_bias"]] if kind.router_takes_bias else []))
    out = _dispatch.call("MoE", in_order(settings | {"x": rows})).reshape(x.shape)
    return out if kind.shared is None else out + kind.shared(block, x)


def _settings(kind: _Kind, block: Any, x: Tensor) -> Settings | None:
    """Those of a `MoE` that computes the routed experts' sum, if one does."""
    router, on_router = _modules.unwrapped(getattr(block, kind.router))
    experts, on_experts = _modules.unwrapped(block.experts)
    if not (_only_adapt(on_router, ("weight",)) and _only_adapt(on_experts, ("gate_up_proj", "down_proj"))):
        return None
    if not (_is_untouched(router, block) and _is_untouched(experts, block) and not experts._forward_hooks):
        return None
    if not _modules.is_selected(experts) or ALL_EXPERTS_FUNCTIONS[_modules.NAME] is not experts_forward:
        return None
    if (block.training and getattr(block, "jitter_noise", 0) > 0) or torch.is_autocast_enabled(x.device.type):
        return None
    weight = router.weight
    if type(weight) is not torch.nn.Parameter or weight.dtype not in (x.dtype, torch.float32):
        return None

    adapters = _adapters.of_experts(on_experts)
    up, down = (
        _weights.adapted(_weights.projection(experts, name), adapters.get(name), x.dtype)
        for name in _modules.projection_names(experts)
    )
    for each in (up, down):
        w = each.weights
        if (
            isinstance(w, Stored)
            or _weights.needs_parts(each)
            or (isinstance(w, Tensor) and w.dtype != x.dtype)
        ):
            return None
    activation = _gate.recognised(experts, x, up.weights.shape[1])
    if activation is None or up.weights.shape[0] != weight.shape[0]:
        return None
    own = {
        "w1": up.weights,
        "w2": down.weights,
        "bias1": up.bias,
        "bias2": down.bias,
        "lora1": up.adapter,
        "lora2": down.adapter,
        "activation": activation,
        "router_weight": _adapters.of_router(weight, on_router),
        "top_k": router.top_k,
        "dtype": x.dtype,
    }
    return _USUAL | _FIXED | own | kind.routing(block, router)


def _only_adapt(wrappers: list[Any], parameters: tuple[str, ...]) -> bool:
    """PEFT's wrappers would do no more than add to those parameters. One that is disabled unmerges itself."""
    return all(
        each.parameter_name in parameters
        and _has_own_call(each)
        and not each._forward_hooks
        and not (each.disable_adapters and each.merged)
        for each in wrappers
    )


def _has_own_call(module: Any) -> bool:
    """But for any forward hooks."""
    has_hooks = module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return "forward" not in module.__dict__ and not has_hooks


def _is_untouched(module: Any, block: Any) -> bool:
    """It is the family's own module, and has no hook but those by which transformers records outputs."""
    kind = type(module)
    return (
        kind.__module__ == type(block).__module__ == kind.forward.__module__
        and _has_own_call(module)
        and all(
            getattr(hook, "__name__", "") == "output_capturing_hook"
            for hook in module._forward_hooks.values()
        )
        and not torch.nn.modules.module._has_any_global_hook()
    )
