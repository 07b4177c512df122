"""A whole layer as one object. Its checks, plans and work are the C library's."""

from collections.abc import Callable, Sized
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import partial
from typing import Any, NamedTuple, cast

from moiety import _native
from moiety._activation import Activation
from moiety._arrays.library import LIBRARIES, Array, ArrayT, Keeper, type_name
from moiety._dispatch import compiling
from moiety._operations import Weights
from moiety._quantized import CUT, QuantizedWeights
from moiety._shard import Rank, slice_experts, slice_width


class SharedExpert(NamedTuple):
    """Adds `sigmoid(x @ gate) * (w2 @ activation(w1 @ x + bias1) + bias2)` to every token."""

    w1: Any
    """[2S,H] in the layer's gate layout, or [S,H] if it is ungated; or QuantizedWeights of one expert."""
    w2: Any
    """[H,S], likewise."""
    bias1: Any = None
    """[2S] or [S]."""
    bias2: Any = None
    """[H]."""
    gate: Any = None
    """[H]. Without it the factor is 1."""


_PER_EXPERT = ("w1", "w2", "bias1", "bias2", "expert_activation")
_ARRAYS = (*_PER_EXPERT, "router_weight", "router_bias", "selection_bias", "shared", "expert_map")
_SCALES = ("x_scale", "hidden_scale")  # which may be numbers


def _each(change: Callable[[Any], Any], arrays: Any) -> Any:
    """None, an array, a list of them or a SharedExpert, with each array changed."""
    if isinstance(arrays, list | tuple):
        changed = [_each(change, array) for array in arrays]
        return SharedExpert(*changed) if isinstance(arrays, SharedExpert) else changed
    return None if arrays is None else change(arrays)


def _width_sliced(expert: Any, activation: str | Activation, rank: Rank) -> dict[str, Any]:
    """The fields of a MoE or a SharedExpert that tensor parallelism changes."""
    w2 = expert.w2[0] if isinstance(expert.w2, list | tuple) else expert.w2
    quantized = isinstance(expert.w1, QuantizedWeights) or isinstance(w2, QuantizedWeights)
    rows, columns = slice_width(w2.shape[-1], rank, activation, multiple=CUT if quantized else 1)
    return {
        "w1": _each(lambda w: w[..., rows, :], expert.w1),
        "w2": _each(lambda w: w[..., columns], expert.w2),
        "bias1": _each(lambda bias: bias[..., rows], expert.bias1),
    }


@dataclass(frozen=True, eq=False, repr=False)
class MoE:
    """A router, its experts and a shared expert. It reads the values of its arrays in place, at every call.

    E experts are here, and G in the whole model. Every matrix that is not quantized has x's dtype.

    Attributes:
        w1, w2, activation, bias1, bias2, expert_activation, weight_on_input: As in `fused_moe`.
        top_k, score, renormalize, groups, top_groups, scale: As in `route`.
        router_weight: [G,H]. The logits are `x @ router_weight.T + router_bias`, in float32.
        router_bias: [G].
        selection_bias: [G], the `bias` of `route`.
        num_experts: G. If it is None, G is the length of router_weight, selection_bias or expert_map, or else
            first_expert + E.
        shared: An expert that every token takes.
        first_expert, expert_map: As in `fused_moe`.
        expert_parallel: (rank, ranks). Only rank 0 adds the shared expert.
        tensor_parallel: (rank, ranks), if the weights are that rank's slices. Only rank 0 adds either bias2.
        batch_invariant: A token's bits do not depend on its batch.
        max_workspace_bytes: Tokens are taken in chunks to stay within it.
        max_sms: The most blocks in any launch, which leaves the other SMs free. The CPU ignores it.
        dtype: Of x. By default that of the matrices, or bfloat16 if all are quantized.
        x_scale, hidden_scale: Static scales for the routed experts, as in `fused_moe`. One on the host is
            read once, when the layer is built.
        fast_accumulation: As in `grouped_gemm`.
    """

    w1: Weights
    w2: Weights
    top_k: int
    _: KW_ONLY
    activation: str | Activation = "swiglu"
    bias1: Array | None = None
    bias2: Array | None = None
    expert_activation: Array | None = None
    weight_on_input: bool = False
    router_weight: Array | None = None
    router_bias: Array | None = None
    selection_bias: Array | None = None
    score: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    num_experts: int | None = None
    shared: SharedExpert | None = None
    first_expert: int = 0
    expert_map: Array | None = None
    expert_parallel: Rank | None = None
    tensor_parallel: Rank | None = None
    batch_invariant: bool = False
    max_workspace_bytes: int | None = None
    max_sms: int | None = None
    dtype: object = None
    x_scale: float | Array | None = None
    hidden_scale: float | Array | None = None
    fast_accumulation: bool = False
    _layer: _native.Layer = field(init=False)
    _keeper: Keeper = field(init=False, default_factory=Keeper)

    def __post_init__(self) -> None:
        if not isinstance(self.shared, SharedExpert | None):
            raise TypeError(f"MoE: shared must be a moiety.SharedExpert, got {type_name(self.shared)}")
        for name in ("w1", "w2"):
            if isinstance(matrices := getattr(self, name), list):  # which the caller may change later
                object.__setattr__(self, name, tuple(matrices))
        object.__setattr__(self, "_layer", _native.Layer(self, self._keeper))

    def __call__(
        self,
        x: ArrayT,
        logits: Array | None = None,
        *,
        ids: Array | None = None,
        weights: Array | None = None,
        x_scale: float | Array | None = None,
        out: ArrayT | None = None,
        workspace: Array | None = None,
    ) -> ArrayT:
        """The layer's output, [T,H]. With neither logits nor ids, it computes the logits itself.

        Args:
            x: [T,H]. It may be FP8 if only quantized weights read it: no router_weight and no shared gate.
            logits: [T,G].
            ids: [T,k] int32 or int64, instead of logits.
            weights: [T,k], with ids.
            x_scale: Of an FP8 x, as in `fused_moe`. By default the layer's own.
            out: Where to write the result. It may be x.
            workspace: 1-D uint8 scratch memory on x's device. By default it is allocated.
        """
        arguments = (x, logits, ids, weights, x_scale, out, workspace)
        result: ArrayT
        if compiling():
            from moiety._torch import traced

            result = traced.call_layer(self, arguments, out)
        else:
            result = self._call(arguments, out)
        return result

    def _call(self, arguments: tuple[Any, ...], out: Any) -> Any:
        return _native.layer.call(LIBRARIES[type(arguments[0])], arguments + self._bound, out)

    @property
    def _bound(self) -> tuple[object, ...]:
        """What the binding takes after the caller's arguments."""
        self._keeper.require_unmoved()
        return self._layer, (self, *self._keeper.trained)

    def prepare(self, max_tokens: int, *, out_dtype: object = None, weights_dtype: object = None) -> int:
        """Compile and load what any call with a dense x of up to `max_tokens` tokens needs.

        Args:
            max_tokens: The most tokens in one call.
            out_dtype: That of `out`, if it is not x's.
            weights_dtype: That of the `weights` given with ids, if it is not float32.

        Returns:
            The most bytes of workspace that such a call takes.
        """
        return self._layer.prepare(max_tokens, out_dtype, weights_dtype)

    def shard(
        self,
        *,
        expert_parallel: Rank | None = None,
        tensor_parallel: Rank | None = None,
        place: Callable[[Any], Any] = lambda array: array,
    ) -> "MoE":
        """One rank's part of the layer. The outputs of all the parts sum to the layer's.

        Args:
            expert_parallel: (rank, ranks): a run of the experts.
            tensor_parallel: (rank, ranks): a slice of every expert's width, the shared one included.
            place: Applied to each of the part's arrays, most of which are views: to copy or move them.
        """
        _native.check_ranks(expert_parallel, tensor_parallel)
        changes: dict[str, Any] = {}
        if expert_parallel is not None:
            if self.expert_parallel or self.first_expert or self.expert_map is not None:
                raise ValueError("MoE: shard divides the experts once, and this layer is a shard of them")
            own = slice_experts(len(cast(Sized, self.w1)), expert_parallel)
            changes = {name: v[own] for name in _PER_EXPERT if (v := getattr(self, name)) is not None}
            changes |= {"first_expert": own.start, "num_experts": self._layer.num_experts}
            changes["expert_parallel"] = expert_parallel
            changes["shared"] = self.shared if expert_parallel[0] == 0 else None  # the others need no copy
        part = replace(self, **changes)
        changes = {}
        if tensor_parallel is not None:
            if self.tensor_parallel:
                raise ValueError("MoE: shard divides the width once, and this layer is a slice of it")
            changes = _width_sliced(part, self.activation, tensor_parallel)
            changes["tensor_parallel"] = tensor_parallel
            if part.shared is not None:
                changes["shared"] = part.shared._replace(
                    **_width_sliced(part.shared, self.activation, tensor_parallel)
                )
        arrays = {name: _each(place, changes.get(name, getattr(part, name))) for name in _ARRAYS}
        arrays |= {name: place(v) for name in _SCALES if hasattr(v := getattr(self, name), "__dlpack__")}
        return replace(part, **changes | arrays)

    def __reduce__(self) -> tuple[object, ...]:
        # Copies and pickles are built from the fields, since the layer is a C object.
        return partial(type(self), **{f.name: getattr(self, f.name) for f in fields(self) if f.init}), ()
