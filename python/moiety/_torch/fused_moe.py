"""`moiety::fused_moe` and its backward pass."""

from typing import Any

import torch
from torch import Tensor

import moiety
from moiety._torch import arguments, rules
from moiety._torch.operator import operator

_DIFFERENTIABLE = ("x", "w1", "w2", "weights", "bias1", "bias2")
# What both passes take.
_INPUTS = (
    "Tensor x, Tensor[] w1, Tensor[] w2, Tensor weights, Tensor? bias1, Tensor? bias2, Tensor ids, "
    "Tensor? expert_map, Tensor? expert_activation"
)
_OPTIONS = {"activation": "str", "first_expert": "int", "weight_on_input": "bool", "max_sms": "int?"}
_OPTIONS_SCHEMA = ", ".join(f"{kind} {name}" for name, kind in _OPTIONS.items())


def _layer(inputs: tuple[Any, ...], activation: str) -> dict[str, Any]:
    """The arguments of the public functions."""
    layer = dict(zip((*_DIFFERENTIABLE, "ids", "expert_map", "expert_activation"), inputs, strict=True))
    layer |= {name: arguments.unpack_weights(layer[name]) for name in ("w1", "w2")}
    return layer | {"activation": arguments.unpack_activation(activation)}


@operator(
    f"({_INPUTS}, Tensor? x_scale, Tensor? hidden_scale, *, {_OPTIONS_SCHEMA}, bool save, "
    "float? x_scale_number, float? hidden_scale_number, ScalarType? out_dtype, bool fast_accumulation, "
    "bool batch_invariant, int? max_workspace_bytes, str? up_tactic, str? down_tactic) "
    "-> (Tensor, Tensor)"
)
def fused_moe(
    *inputs: Any,
    activation: str,
    save: bool,
    x_scale_number: float | None,
    hidden_scale_number: float | None,
    out_dtype: torch.dtype | None,
    up_tactic: str | None,
    down_tactic: str | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The result, and the pre-activation, which is empty without `save`."""
    x, x_scale, hidden_scale = inputs[0], *inputs[-2:]
    result: Any = moiety.fused_moe(
        **_layer(inputs[:-2], activation),
        x_scale=arguments.join_scale(x_scale, x_scale_number),
        hidden_scale=arguments.join_scale(hidden_scale, hidden_scale_number),
        out=None if out_dtype is None else x.new_empty(x.shape, dtype=out_dtype),
        tactic=(up_tactic, down_tactic),
        return_preactivation=save,
        **options,
    )
    return result if save else (result, result.new_empty(0))


@fused_moe.register_fake
def _(*inputs: Any, save: bool, out_dtype: torch.dtype | None, **options: Any) -> tuple[Tensor, ...]:
    x, w1, _w2, weights = inputs[:4]
    out = x.new_empty(x.shape, dtype=arguments.result_dtype(x, out_dtype))
    if not save:
        return out, out.new_empty(0)
    _experts, rows, _hidden = arguments.shape_of(w1)
    return out, x.new_empty(weights.numel(), rows)


@operator(f"(Tensor dout, {_INPUTS}, Tensor preactivation, *, {_OPTIONS_SCHEMA}, str[] needs) -> Tensor[]")
def fused_moe_backward(
    dout: Tensor, *inputs: Any, activation: str, needs: list[str], **options: Any
) -> list[Tensor]:
    """The gradients in `needs`."""
    gradients = moiety.fused_moe_backward(
        dout.to(inputs[0].dtype).contiguous(),  # an expanded gradient would take the slowest kernels
        **_layer(inputs[:-1], activation),
        preactivation=inputs[-1],
        needs=needs,
        **options,
    )
    return [getattr(gradients, name) for name in needs]


@fused_moe_backward.register_fake
def _(dout: Tensor, *inputs: Any, needs: list[str], **options: Any) -> list[Tensor]:
    operands = [inputs[_DIFFERENTIABLE.index(name)] for name in needs]
    return [arguments.empty_gradient(a) if isinstance(a, list) else a.new_empty(a.shape) for a in operands]


def _setup(ctx: Any, inputs: Any, keyword_only_inputs: dict[str, Any], output: Any) -> None:
    if not keyword_only_inputs["save"]:
        raise ValueError("moiety::fused_moe needs save=True for a backward pass")
    ctx.options = {name: keyword_only_inputs[name] for name in _OPTIONS}
    rules.keep_for_backward(ctx, *inputs[:-2], output[1])
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, dout: Tensor | None, *_: None) -> tuple[Any, ...]:
    saved = rules.kept(ctx)
    found = rules.gradients(ctx, fused_moe_backward, _DIFFERENTIABLE, dout, saved)
    for place, name in ((1, "w1"), (2, "w2")):
        found[name] = arguments.unstack(found.get(name), saved[place], ctx.needs_input_grad[place])
    return *map(found.get, _DIFFERENTIABLE), *[None] * 5


fused_moe.register_autograd(_backward, setup_context=_setup)


def call(given: dict[str, Any], grad: bool) -> Any:
    """The public function, from its arguments by name."""
    x_scale, x_scale_number = arguments.split_scale(given["x_scale"])
    hidden_scale, hidden_scale_number = arguments.split_scale(given["hidden_scale"])
    tactic, out, cap = given["tactic"], given["out"], given["max_workspace_bytes"]
    up_tactic, down_tactic = tactic if isinstance(tactic, list | tuple) else (tactic, tactic)
    if given["workspace"] is not None and len(given["workspace"]) > 0:
        cap = len(given["workspace"]) if cap is None else min(cap, len(given["workspace"]))
    result, preactivation = fused_moe(
        given["x"],
        arguments.pack_weights(given["w1"]),
        arguments.pack_weights(given["w2"]),
        *[given[name] for name in ("weights", "bias1", "bias2", "ids", "expert_map", "expert_activation")],
        x_scale,
        hidden_scale,
        activation=arguments.pack_activation(given["activation"]),
        first_expert=given["first_expert"],
        weight_on_input=bool(given["weight_on_input"]),
        max_sms=given["max_sms"],
        save=grad or bool(given["return_preactivation"]),
        x_scale_number=x_scale_number,
        hidden_scale_number=hidden_scale_number,
        out_dtype=None if out is None else out.dtype,
        fast_accumulation=bool(given["fast_accumulation"]),
        batch_invariant=bool(given["batch_invariant"]),
        max_workspace_bytes=cap,
        up_tactic=up_tactic,
        down_tactic=down_tactic,
    )
    result = arguments.deliver("fused_moe", result, out)
    return (result, preactivation) if given["return_preactivation"] else result
