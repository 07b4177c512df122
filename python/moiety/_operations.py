"""The operations. Their checks and their work are the C library's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from moiety import _dispatch
from moiety._activation import Activation
from moiety._arrays.library import Array, ArrayT
from moiety._lora import LoRA, LoRAOrPair
from moiety._quantized import QuantizedWeights

Weights = Array | Sequence[Array] | QuantizedWeights


class Permuted(NamedTuple):
    """The result of `permute`."""

    x: Any
    """[T*k,H]: the rows, sorted by expert. Those past the last offset are 0."""
    offsets: Any
    """[E] int32: where each expert's rows end."""
    rows: Any
    """[T,k] int32: each slot's row, or -1 if its id is outside [0,E)."""


class Routing(NamedTuple):
    """The result of `route`."""

    ids: Any
    """[T,k] int32: each token's experts, best first."""
    weights: Any
    """[T,k] float32."""


@_dispatch.operation
def grouped_gemm(
    x: ArrayT,
    w: Weights,
    offsets: Array,
    *,
    bias: Array | None = None,
    row_bias: Array | None = None,
    alpha: float | Array | None = None,
    row_scale: Array | None = None,
    activation: str | Activation | None = None,
    x_scale: float | Array | None = None,
    fast_accumulation: bool = False,
    precision: str | None = None,
    lora: LoRAOrPair | None = None,
    adapters: Array | None = None,
    out: ArrayT | None = None,
    accumulate: bool = False,
    out_dtype: object = None,
    return_preactivation: bool = False,
    workspace: Array | None = None,
    tactic: str | None = None,
    max_sms: int | None = None,
) -> Any:
    """The rows of group e become `row_scale * activation(alpha[e] * x @ w[e].T + bias)`.

    Args:
        x: [M,K] bfloat16, float16 or float32. With quantized weights also FP8, or FP4 as [M,K/2] bytes.
        w: [E,N,K] with any strides, or a list of E matrices, in x's dtype or in FP8; or QuantizedWeights.
        offsets: [E] int32 or int64 on x's device: where each group's rows end. Later rows give 0.
        bias: [E,N].
        row_bias: [M,N], instead of `bias`.
        alpha: A number, or an array of 1 or E values on the host or on x's device.
        row_scale: [M].
        activation: None is the identity.
        x_scale: Multiplies a quantized x: a number; floats [M] or [M,ceil(K/128)]; or e8m0 for blocks of 32
            or e4m3 for blocks of 16, as [M,blocks] or flat and swizzled group by group. With FP8 weights and
            an x that is not quantized, one static value: x is rounded to e4m3 by it.
        fast_accumulation: FP8 sums may stay in the tensor cores, which keep fewer bits than float32.
        precision: "fp8" allows x to be quantized to FP8, and 16-bit weights too, in both passes. "fp4" allows
            the weights' own format, which must be MXFP4 or NVFP4. What would gain nothing is more exact.
        lora: An adapter of w. With a gated activation also a pair (gate, up), of which either may be None.
        adapters: [M] int32 or int64: each row's, among several. One outside [0,L), such as -1, means none.
        out: Where to write the result.
        accumulate: Add to `out`.
        out_dtype: A dtype or its name. By default out's, or else x's, or bfloat16 if x is quantized.
        return_preactivation: Also return the activation's input, for `grouped_dglu`. Not with `accumulate`.
        workspace: 1-D uint8 scratch memory on x's device. By default it is allocated.
        tactic: A name from `explain`. By default the planner chooses.
        max_sms: The most blocks in any launch, which leaves the other SMs free. The CPU ignores it.

    Returns:
        [M,N], or [M,N/2] with a gated activation. With `return_preactivation`, a pair of that and the
        preactivation, which is [M,N] in the same dtype.
    """
    arguments = (
        x,
        w,
        offsets,
        bias,
        row_bias,
        alpha,
        row_scale,
        activation,
        x_scale,
        fast_accumulation,
        precision,
        lora,
        adapters,
        out,
        accumulate,
        out_dtype,
        return_preactivation,
        workspace,
        tactic,
        max_sms,
    )
    return _dispatch.call("grouped_gemm", arguments, out)


@_dispatch.operation
def route(
    logits: Array,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    max_sms: int | None = None,
) -> Routing:
    """Each token's `top_k` experts and their weights. Ties go to the lower id, and NaN ranks lowest.

    Args:
        logits: [T,E] bfloat16, float16 or float32.
        top_k: 1 to 64.
        score: softmax, sigmoid or sqrt_softplus.
        renormalize: Divide the chosen scores by their sum + 1e-20.
        bias: [E], added to the scores to select. It is no part of the weights.
        groups: Equal runs of experts. One ranks by its best expert or, with a bias, its best two.
        top_groups: How many groups a token chooses from.
        scale: Applied to the weights last.
        max_sms: The most blocks in any launch, which leaves the other SMs free. The CPU ignores it.
    """
    arguments = (logits, top_k, score, renormalize, bias, groups, top_groups, scale, max_sms)
    return Routing(*_dispatch.call("route", arguments))


@_dispatch.operation
def fused_moe(
    x: ArrayT,
    w1: Weights,
    w2: Weights,
    ids: Array,
    weights: Array,
    *,
    activation: str | Activation = "swiglu",
    bias1: Array | None = None,
    bias2: Array | None = None,
    x_scale: float | Array | None = None,
    hidden_scale: float | Array | None = None,
    fast_accumulation: bool = False,
    precision: str | None = None,
    fp8_w1: Array | None = None,
    fp8_w2: Array | None = None,
    w1_grad: Array | None = None,
    w2_grad: Array | None = None,
    lora1: LoRAOrPair | None = None,
    lora2: LoRA | None = None,
    adapters: Array | None = None,
    first_expert: int = 0,
    expert_map: Array | None = None,
    num_experts: int | None = None,
    weight_on_input: bool = False,
    expert_activation: Array | None = None,
    batch_invariant: bool = False,
    return_preactivation: bool = False,
    out: ArrayT | None = None,
    max_workspace_bytes: int | None = None,
    workspace: Array | None = None,
    tactic: str | tuple[str | None, str | None] | None = None,
    max_sms: int | None = None,
) -> Any:
    """The layer: `out[t] = sum_j weights[t,j] * (w2[e] @ activation(w1[e] @ x[t] + bias1[e]) + bias2[e])`.

    e is `ids[t,j] - first_expert`, or `expert_map[ids[t,j]]`. A slot whose e is outside [0,E) adds nothing.

    Args:
        x: [T,H] bfloat16, float16 or float32. With a quantized w1 also FP8.
        w1: [E,2I,H], or [E,I,H] with an ungated activation; in any form that `grouped_gemm` takes.
        w2: [E,H,I], likewise.
        ids: [T,k] int32 or int64.
        weights: [T,k].
        activation: Between the two products.
        bias1: [E,2I], or [E,I] with an ungated activation.
        bias2: [E,H].
        x_scale: As in `grouped_gemm`, but not swizzled.
        hidden_scale: Like a static `x_scale`, for the activations and an FP8 w2.
        fast_accumulation: As in `grouped_gemm`.
        precision: Likewise, for x and for the activations.
        fp8_w1: With "fp8", the `fp8_copy` of w1's present values. Neither pass then quantizes w1.
        fp8_w2: Likewise.
        w1_grad: Under autograd, w1's gradient is added to this, and not to `w1.grad`. It may be float32.
        w2_grad: Likewise.
        lora1: An adapter of w1; or a pair (gate, up), each with N = I, of which either may be None.
        lora2: An adapter of w2.
        adapters: [T] int32 or int64: each token's, among several. One outside [0,L), such as -1, means none.
        first_expert: The id of w1[0].
        expert_map: Global id to local, -1 for absent; instead of `first_expert`.
        num_experts: The whole model's, if these are a shard. Kernels are then chosen for its share of the
            slots. All may still come. By default it is the length of `expert_map`.
        weight_on_input: A slot's weight multiplies x[t], and not the expert's output.
        expert_activation: [E,3]: each expert's alpha, beta and limit, in place of the activation's own.
        batch_invariant: A token's bits do not depend on its batch.
        return_preactivation: Also return the activation's input, for `fused_moe_backward`. All tokens are
            then taken at once.
        out: Where to write the result. It may be x.
        max_workspace_bytes: Tokens are taken in chunks to stay within it.
        workspace: 1-D uint8 scratch memory on x's device, whose size is also a cap.
        tactic: A name from `explain` for both products, or a pair (up, down).
        max_sms: The most blocks in any launch, which leaves the other SMs free. The CPU ignores it.

    Returns:
        [T,H], in out's dtype, or else x's, or bfloat16 if x is quantized. With `return_preactivation`, a pair
        of that and the preactivation: [T*k,2I] or [T*k,I] in x's dtype, sorted by expert.
    """
    arguments = (
        x,
        w1,
        w2,
        ids,
        weights,
        activation,
        bias1,
        bias2,
        x_scale,
        hidden_scale,
        fast_accumulation,
        precision,
        fp8_w1,
        fp8_w2,
        w1_grad,
        w2_grad,
        lora1,
        lora2,
        adapters,
        first_expert,
        expert_map,
        num_experts,
        weight_on_input,
        expert_activation,
        batch_invariant,
        return_preactivation,
        out,
        max_workspace_bytes,
        workspace,
        tactic,
        max_sms,
    )
    return _dispatch.call("fused_moe", arguments, out)


@_dispatch.operation
def batched_moe(
    x: ArrayT,
    w1: Weights,
    w2: Weights,
    counts: Array,
    *,
    activation: str | Activation = "swiglu",
    bias1: Array | None = None,
    bias2: Array | None = None,
    x_scale: float | Array | None = None,
    hidden_scale: float | Array | None = None,
    fast_accumulation: bool = False,
    precision: str | None = None,
    expert_activation: Array | None = None,
    expected_rows: int | None = None,
    batch_invariant: bool = False,
    out: ArrayT | None = None,
    workspace: Array | None = None,
    tactic: str | tuple[str | None, str | None] | None = None,
    max_sms: int | None = None,
) -> ArrayT:
    """The experts on rows that are already grouped, with room for C in each group.

    `out[e,c] = w2[e] @ activation(w1[e] @ x[e,c] + bias1[e]) + bias2[e]` for `c < counts[e]`. With `out`,
    the time follows the filled rows, whatever C is. There is no backward pass.

    Args:
        x: [E,C,H] bfloat16, float16 or float32. With a quantized w1 also FP8. Other rows may hold anything.
        w1: As in `fused_moe`.
        w2: Likewise.
        counts: [E] int32 or int64 on x's device. Each is clamped into [0,C].
        activation: Between the two products.
        bias1: [E,2I], or [E,I] with an ungated activation.
        bias2: [E,H].
        x_scale: Multiplies an FP8 x: a number; floats [E,C] or [E,C,1]; floats or e8m0 [E,C,ceil(H/128)]; or
            int32 [E,C,ceil(H/512)] with four e8m0 in each. For any other x, a static scale.
        hidden_scale: As in `fused_moe`.
        fast_accumulation: Likewise.
        precision: Likewise.
        expert_activation: Likewise.
        expected_rows: An expert's usual count. It guides the choice of kernels, and is no limit.
        batch_invariant: A row's bits depend neither on C nor on `expected_rows`.
        out: Where to write the filled rows. Its other rows are left as they are. It may be x.
        workspace: 1-D uint8 scratch memory on x's device. By default it is allocated.
        tactic: A name from `explain` for both products, or a pair (up, down).
        max_sms: The most blocks in any launch, which leaves the other SMs free. The CPU ignores it.

    Returns:
        [E,C,H], in out's dtype, or else x's, or bfloat16 if x is FP8. The other rows of a new one are 0.
    """
    arguments = (
        x,
        w1,
        w2,
        counts,
        activation,
        bias1,
        bias2,
        x_scale,
        hidden_scale,
        fast_accumulation,
        precision,
        expert_activation,
        expected_rows,
        batch_invariant,
        out,
        workspace,
        tactic,
        max_sms,
    )
    result: ArrayT = _dispatch.call("batched_moe", arguments, out)
    return result


@_dispatch.operation
def permute(x: Array, ids: Array, num_experts: int, *, max_sms: int | None = None) -> Permuted:
    """One copy of `x[t]` for each slot (t,j) of `ids` [T,k], sorted by expert, then by t and j."""
    return Permuted(*_dispatch.call("permute", (x, ids, num_experts, max_sms)))


@_dispatch.operation
def combine(
    y: ArrayT, rows: Array, weights: Array, *, out: ArrayT | None = None, max_sms: int | None = None
) -> ArrayT:
    """`out[t] = sum_j weights[t,j] * y[rows[t,j]]`, in order of j. A row outside y adds nothing."""
    result: ArrayT = _dispatch.call("combine", (y, rows, weights, out, max_sms), out)
    return result
