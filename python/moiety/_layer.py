"""A whole layer as one object. Its checks, plans and work are the C library's."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

from moiety import _dispatch, _native
from moiety._activation import Activation
from moiety._arrays import hooks
from moiety._arrays.library import LIBRARIES, Array, ArrayT, type_name
from moiety._bound import CALL, Bound, Settings, in_order
from moiety._layer_shards import Cuts, each, followed, left_in_place, of_experts, of_width
from moiety._lora import LoRA, LoRAOrPair
from moiety._operations import Weights
from moiety._shard import Rank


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
    x_scale: Any = None
    """A static scale for an FP8 w1, as in `fused_moe`."""
    hidden_scale: Any = None
    """Likewise, for w2."""


@dataclass(frozen=True, eq=False, repr=False)
class MoE:
    """A router, its experts and a shared expert. It reads the values of its arrays in place, at every call.

    E experts are here, and G in the whole model. Every matrix that is not quantized has x's dtype, but
    router_weight and the shared gate may also be float32.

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
        x_scale, hidden_scale: Static scales for the routed experts, as in `fused_moe`.
        fast_accumulation: As in `grouped_gemm`.
        precision: As in `fused_moe`. A shared expert follows it if its weights allow.
        lora1, lora2: Adapters of the routed experts, as in `fused_moe`.
        fp8_w1, fp8_w2, w1_grad, w2_grad: For training the routed experts, as in `fused_moe`.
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
    precision: str | None = None
    lora1: LoRAOrPair | None = None
    lora2: LoRA | None = None
    fp8_w1: Array | None = None
    fp8_w2: Array | None = None
    w1_grad: Array | None = None
    w2_grad: Array | None = None
    _settings: Settings = field(init=False)
    _bound: Bound | None = field(init=False)
    _cuts: Cuts = field(init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.shared, SharedExpert | None):
            raise TypeError(f"MoE: shared must be a moiety.SharedExpert, got {type_name(self.shared)}")
        for name in ("w1", "w2", "lora1"):
            if isinstance(matrices := getattr(self, name), list):  # which the caller may change later
                object.__setattr__(self, name, tuple(matrices))
        if self.shared is not None and self.shared.w1 is None:
            raise TypeError("MoE: shared.w1 must be an array or QuantizedWeights, got None")
        settings = {name: getattr(self, name) for name in _FIELDS}
        settings |= zip(_SHARED, self.shared or [None] * len(_SHARED), strict=True)
        object.__setattr__(self, "_settings", settings)
        object.__setattr__(self, "_cuts", {})
        # In a graph the operator checks the settings, and takes them with each call.
        object.__setattr__(self, "_bound", None if _dispatch.compiling() else Bound(settings))

    def __call__(
        self,
        x: ArrayT,
        logits: Array | None = None,
        *,
        ids: Array | None = None,
        weights: Array | None = None,
        x_scale: float | Array | None = None,
        adapters: Array | None = None,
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
            adapters: [T]: each token's, as in `fused_moe`.
            out: Where to write the result. It may be x.
            workspace: 1-D uint8 scratch memory on x's device. By default it is allocated.
        """
        own = x, logits, ids, weights, x_scale, adapters, out, workspace
        result: ArrayT
        if self._cuts and _dispatch.compiling():
            result = hooks.traced_shard(self._settings | dict(zip(CALL, own, strict=False)), self._cuts)
        else:
            result = _dispatch.call("MoE", self._arguments(own), out)
        return result

    def _arguments(self, own: tuple[Any, ...]) -> tuple[Any, ...]:
        """All those of the operation, from a call's own."""
        if not self._cuts and not _dispatch.compiling():
            return own + self._current().arguments
        return in_order(self._settings_now() | dict(zip(CALL, own, strict=False)))

    def _current(self) -> Bound:
        """It is bound again when torch has given a tensor other memory, as `module.to()` does."""
        bound = self._bound
        if bound is None or not bound.is_current():
            bound = Bound(self._settings)
            object.__setattr__(self, "_bound", bound)
        return bound

    def _settings_now(self) -> Settings:
        if self._cuts:
            self._current()  # which refuses views that the whole layer has left behind
        return followed(self._settings, self._cuts)

    def prepare(
        self,
        max_tokens: int,
        *,
        out_dtype: object = None,
        weights_dtype: object = None,
        backward: bool = False,
    ) -> int:
        """Compile and load what any call with a dense x of up to `max_tokens` tokens needs.

        Args:
            max_tokens: The most tokens in one call.
            out_dtype: That of `out`, if it is not x's.
            weights_dtype: That of the `weights` given with ids, if it is not float32.
            backward: Also compile both passes of a call that autograd records.

        Returns:
            The most bytes of workspace that such a call takes.
        """
        layer = self._current().layer
        if backward:
            layer.prepare_backward(max_tokens, weights_dtype)
        return layer.prepare(max_tokens, out_dtype, weights_dtype)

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
            place: Applied to each of the part's arrays, to copy or move them. If it leaves them where they
                are, the part follows new values in this layer's.
        """
        _native.check_ranks(expert_parallel, tensor_parallel)
        if expert_parallel and (self.expert_parallel or self.first_expert or self.expert_map is not None):
            raise ValueError("MoE: shard divides the experts once, and this layer is a shard of them")
        if tensor_parallel and self.tensor_parallel:
            raise ValueError("MoE: shard divides the width once, and this layer is a slice of it")
        if whole := [name for name in (*_COPIES, "w1_grad", "w2_grad") if getattr(self, name) is not None]:
            raise ValueError(f"MoE: shard cannot divide {whole[0]}: build each part with its own")

        settings, cuts = self._settings_now(), self._cuts
        if expert_parallel is not None:
            settings, cuts = of_experts(settings, cuts, expert_parallel)
            settings["num_experts"] = self._current().layer.num_experts
        if tensor_parallel is not None:
            settings, cuts = of_width(settings, tensor_parallel)
        placed = {name: each(place, value) for name, value in settings.items()}
        part = _rebuilt(type(self), placed)
        part._cuts.update(left_in_place(cuts, settings, placed))
        return part

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies and pickles are built from the settings, since the layer is a C object. An FP8 copy would
        # not suit another card or release.
        return _rebuilt, (type(self), self._settings_now() | dict.fromkeys(_COPIES))


_COPIES = ("fp8_w1", "fp8_w2")
_FIELDS = [f.name for f in fields(MoE) if f.init and f.name != "shared"]
_SHARED = [f"shared_{name}" for name in SharedExpert._fields]
SETTINGS = (*_FIELDS, *_SHARED)
_dispatch.define("MoE", (*CALL, *SETTINGS))


def _rebuilt(kind: type[MoE], settings: Settings) -> MoE:
    """Pickles name it. A setting that one lacks takes its default."""
    shared = None if settings["shared_w1"] is None else SharedExpert(*map(settings.get, _SHARED))
    return kind(**{name: settings[name] for name in _FIELDS if name in settings}, shared=shared)


def _reduce_for_another_process(layer: MoE) -> tuple[Any, ...]:
    """torch sends a tensor by moving its memory, under any call that is reading it. So it is given copies."""

    def sent(array: Any) -> Any:
        return LIBRARIES[type(array)].for_another_process(array)

    return _rebuilt, (MoE, {name: each(sent, value) for name, value in layer._settings_now().items()})


ForkingPickler.register(MoE, _reduce_for_another_process)
