"""The backward passes of the layer and the router. Their checks and their work are the C library's."""

from collections.abc import Collection
from typing import Any, NamedTuple

from moiety import _dispatch
from moiety._activation import Activation
from moiety._arrays.library import Array, ArrayT
from moiety._lora import LoRA, LoRAOrPair
from moiety._operations import Weights


class _Gradients(NamedTuple):
    x: Any
    w1: Any
    """One array even if w1 is a list, in w1's major order."""
    w2: Any
    """Likewise."""
    weights: Any
    """0 for a slot that has no expert here."""
    bias1: Any
    bias2: Any


class MoeGradients(_Gradients):
    """The result of `fused_moe_backward`. Each has its operand's shape and dtype, or is None.

    It unpacks as the six named in `_fields`. Those of the adapters are only attributes.
    """

    lora1: Any = None
    """A LoRA of the gradients of a and b, or a pair like the argument."""
    lora2: Any = None


DIFFERENTIABLE = (*MoeGradients._fields, "lora1", "lora2")


@_dispatch.operation
def fused_moe_backward(
    dout: Array,
    x: Array,
    w1: Weights,
    w2: Weights,
    ids: Array,
    weights: Array,
    preactivation: Array,
    *,
    activation: str | Activation = "swiglu",
    bias1: Array | None = None,
    bias2: Array | None = None,
    precision: str | None = None,
    fp8_w1: Array | None = None,
    fp8_w2: Array | None = None,
    lora1: LoRAOrPair | None = None,
    lora2: LoRA | None = None,
    adapters: Array | None = None,
    first_expert: int = 0,
    expert_map: Array | None = None,
    weight_on_input: bool = False,
    expert_activation: Array | None = None,
    needs: Collection[str] = DIFFERENTIABLE,
    w1_grad: Array | None = None,
    w2_grad: Array | None = None,
    workspace: Array | None = None,
    tactic: str | tuple[str | None, str | None, str | None] | None = None,
    max_sms: int | None = None,
) -> MoeGradients:
    """The gradients of `sum(dout * fused_moe(x, w1, w2, ids, weights, ...))`.

    Args:
        dout: [T,H] bfloat16, float16 or float32, with any strides.
        x: As in the forward call.
        w1: As in the forward call. If it is quantized it has no gradient, but the others flow through it.
        w2: Likewise.
        ids: As in the forward call.
        weights: As in the forward call.
        preactivation: What that call returned with `return_preactivation=True`.
        activation: As in the forward call.
        bias1: As in the forward call.
        bias2: As in the forward call.
        precision: "fp8" allows the four products of 16-bit weights to run in FP8.
        fp8_w1: As in the forward call.
        fp8_w2: As in the forward call.
        lora1: As in the forward call.
        lora2: As in the forward call.
        adapters: As in the forward call.
        first_expert: As in the forward call.
        expert_map: As in the forward call.
        weight_on_input: As in the forward call.
        expert_activation: As in the forward call.
        needs: The gradients to compute, by name. The rest, and those that do not exist, are None.
        w1_grad: Of w1's shape, in any float dtype. Its gradient is added to this, which is returned.
        w2_grad: Likewise.
        workspace: 1-D uint8 scratch memory on x's device. By default it is allocated.
        tactic: A name from `explain` for the steps dglu and dx, or a triple (dglu, dx, both wgrads).
        max_sms: The most blocks in any launch, which leaves the other SMs free. The CPU ignores it.
    """
    arguments = (
        dout,
        x,
        w1,
        w2,
        ids,
        weights,
        preactivation,
        activation,
        bias1,
        bias2,
        precision,
        fp8_w1,
        fp8_w2,
        lora1,
        lora2,
        adapters,
        first_expert,
        expert_map,
        weight_on_input,
        expert_activation,
        needs,
        w1_grad,
        w2_grad,
        workspace,
        tactic,
        max_sms,
    )
    written = [buffer for buffer in (w1_grad, w2_grad) if buffer is not None]
    outputs = _dispatch.call("fused_moe_backward", arguments, written or None)
    count = len(MoeGradients._fields)
    gradients = MoeGradients(*outputs[:count])
    if lora1 is not None or lora2 is not None:
        factors = zip(outputs[count::2], outputs[count + 1 :: 2], strict=True)
        whole, gate, up, gradients.lora2 = (None if a is None else LoRA(a, b) for a, b in factors)
        gradients.lora1 = (gate, up) if gate or up else whole
    return gradients


@_dispatch.operation
def route_backward(
    d_weights: ArrayT,
    logits: Array,
    ids: Array,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    scale: float = 1.0,
    workspace: Array | None = None,
    max_sms: int | None = None,
) -> ArrayT:
    """The gradient in the logits of `sum(d_weights * route(logits, ...).weights)`, with the ids held fixed.

    Args:
        d_weights: [T,k] bfloat16, float16 or float32.
        logits: [T,E], as in the forward call.
        ids: [T,k], as that call returned them. A slot whose id is outside [0,E) takes no part.
        score: As in the forward call.
        renormalize: Likewise.
        scale: Likewise.
        workspace: It needs none.
        max_sms: The most blocks in any launch, which leaves the other SMs free. The CPU ignores it.

    Returns:
        [T,E] in logits' dtype.
    """
    arguments = (d_weights, logits, ids, score, renormalize, scale, workspace, max_sms)
    result: ArrayT = _dispatch.call("route_backward", arguments)
    return result


@_dispatch.operation
def grouped_sum(
    y: ArrayT, offsets: Array, *, workspace: Array | None = None, max_sms: int | None = None
) -> ArrayT:
    """The column sums of each group of y's rows, as float32 [E,N]: the gradient of a grouped GEMM's bias."""
    result: ArrayT = _dispatch.call("grouped_sum", (y, offsets, workspace, max_sms))
    return result
