"""A checkpoint's block that does more than a `MoE` can."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

from moiety._layer import MoE
from moiety._shard import Rank

if TYPE_CHECKING:  # they import torch
    from torch import Tensor

    from moiety._checkpoint.parts import Linear, Norm, Router

_STEPS = ("router", "before", "expert_norm", "after", "shared_gate", "shared_norm", "output_norm")


def _placed(value: Any, place: Callable[[Any], Any]) -> Any:
    """A step or a tuple of steps, with each tensor placed."""
    if isinstance(value, tuple):
        items = [_placed(item, place) for item in value]
        return tuple(items) if type(value) is tuple else type(value)(*items)
    return place(value) if hasattr(value, "__dlpack__") else value


def _ranks(rank: Rank | None) -> int:
    return 1 if rank is None else rank[1]


@dataclass(frozen=True, eq=False, repr=False)
class ComposedMoE:
    """What `load_layer` returns for a block with steps that a `MoE` lacks. It is used like one.

    Its experts run in Moiety's kernels, and the steps around them in torch. A step that is None is left out:

        routed = after(sum of weight * expert_norm(expert(before(x))))
        result = output_norm(routed + shared_norm(sigmoid(shared_gate(x)) * shared(x)))

    Attributes:
        experts: The routed experts, as a MoE with no router.
        top_k: The experts that each token takes.
        hidden: The width of x.
        identities: The ids of experts that return their input.
        shared: The shared experts, as a MoE with no router.
    """

    experts: MoE
    top_k: int
    hidden: int
    _: KW_ONLY
    router: "Router | None" = None
    before: "tuple[Linear | Norm, ...]" = ()
    expert_norm: "Norm | None" = None
    after: "tuple[Linear | Norm, ...]" = ()
    identities: range = range(0)
    shared: MoE | None = None
    shared_gate: "Linear | None" = None
    shared_norm: "Norm | None" = None
    output_norm: "Norm | None" = None

    def __post_init__(self) -> None:
        experts = self.experts
        for setting in ("batch_invariant", "max_sms"):
            if getattr(experts, setting):
                raise ValueError(
                    f"ComposedMoE: {setting} cannot hold, since steps of this block run in torch"
                )
        needs_the_sum = self.output_norm is not None or not all(step.is_linear for step in self.after)
        needs_whole_experts = needs_the_sum or self.expert_norm is not None or self.shared_norm is not None
        for kind, refused in (("expert_parallel", needs_the_sum), ("tensor_parallel", needs_whole_experts)):
            if refused and _ranks(getattr(experts, kind)) > 1:
                raise ValueError(
                    f"ComposedMoE: {kind} shards would not sum to this block, since a step after its experts "
                    "is not linear"
                )

    @property
    def w1(self) -> Any:
        return self.experts.w1

    @property
    def w2(self) -> Any:
        return self.experts.w2

    @property
    def dtype(self) -> Any:
        return self.experts.dtype

    def __call__(
        self,
        x: "Tensor",
        logits: "Tensor | None" = None,
        *,
        ids: "Tensor | None" = None,
        weights: "Tensor | None" = None,
        out: "Tensor | None" = None,
        workspace: "Tensor | None" = None,
    ) -> "Tensor":
        """As `MoE`'s call. The workspace serves the experts; the other steps take torch's memory."""
        if getattr(x, "dtype", None) != self.dtype or x.shape[1:] != (self.hidden,):
            got = f"{x.dtype} {list(x.shape)}" if hasattr(x, "shape") else type(x).__name__
            raise ValueError(f"ComposedMoE: x is {got}; expected {self.dtype} [T, {self.hidden}]")
        if out is not None and out.shape != x.shape:
            raise ValueError(f"ComposedMoE: out has shape {list(out.shape)}; expected {list(x.shape)}")
        ids, weights = self._routing(x, logits, ids, weights)
        result = self._routed(x, ids, weights[:, : self.top_k], workspace)
        if self.shared is not None:
            result = result + self._shared(self.shared, x, ids, weights[:, self.top_k :], workspace)
        if self.output_norm is not None:
            result = self.output_norm(result)
        return result if out is None else out.copy_(result)

    def _routing(self, x: "Tensor", logits: Any, ids: Any, weights: Any) -> "tuple[Tensor, Tensor]":
        router = self.router
        if ids is None and weights is None and router is not None:
            if logits is None:
                return router(router.logits(x))
            expected = {"logits": (logits, (self.experts.num_experts or 0) + router.shared)}
        elif logits is None and ids is not None and weights is not None:
            slots = self.top_k + (0 if router is None else router.shared)
            expected = {"ids": (ids, self.top_k), "weights": (weights, slots)}
        else:
            others = "logits, nothing, or " * (router is not None)
            raise ValueError(f"ComposedMoE: beside x, expected {others}ids and weights")
        for name, (given, columns) in expected.items():
            if given.shape != (len(x), columns):
                shape = list(given.shape)
                raise ValueError(f"ComposedMoE: {name} has shape {shape}; expected {[len(x), columns]}")
        return (ids, weights) if logits is None or router is None else router(logits)

    def _routed(self, x: "Tensor", ids: "Tensor", weights: "Tensor", workspace: Any) -> "Tensor":
        experts, inner = self.experts, x
        for step in self.before:
            inner = step(inner)
        if self.expert_norm is None:
            result = experts(inner, ids=ids, weights=weights.contiguous(), workspace=workspace)
        else:  # each slot is a token with one expert, so that its output can be normalised before the sum
            slots = ids.reshape(-1, 1)
            rows = inner.repeat_interleave(self.top_k, 0)
            rows = experts(
                rows, ids=slots, weights=weights.new_ones(slots.shape).float(), workspace=workspace
            )
            normed = self.expert_norm(rows.unflatten(0, ids.shape).float(), ids)
            result = (normed * weights[..., None]).sum(1).to(x.dtype)
        is_first = all(
            rank is None or rank[0] == 0 for rank in (experts.expert_parallel, experts.tensor_parallel)
        )
        for step in self.after:
            result = (step if is_first else step.without_bias())(result)
        if len(self.identities) and is_first:
            chosen = (ids >= self.identities.start) & (ids < self.identities.stop)
            result = (result + x * (weights.float() * chosen).sum(1, keepdim=True)).to(x.dtype)
        return result

    def _shared(self, shared: MoE, x: "Tensor", ids: "Tensor", weights: "Tensor", workspace: Any) -> "Tensor":
        """`weights` has no columns unless the router weights the shared experts too."""
        every = ids.new_ones(len(x), shared.top_k).cumsum(1, dtype=ids.dtype) - 1
        if weights.shape[1] == 0:
            weights = (
                weights.new_ones(every.shape) if self.shared_gate is None else self.shared_gate(x).sigmoid()
            )
        result = shared(x, ids=every, weights=weights.float().contiguous(), workspace=workspace)
        return result if self.shared_norm is None else self.shared_norm(result)

    def prepare(
        self,
        max_tokens: int,
        *,
        out_dtype: object = None,
        weights_dtype: object = None,
        backward: bool = False,
    ) -> int:
        """As `MoE.prepare`. torch converts the result to `out`'s dtype, so that needs no kernel."""
        if self.router is not None:
            self.router.prepare()
        if self.expert_norm is None:
            routed = self.experts.prepare(max_tokens, weights_dtype=weights_dtype, backward=backward)
        else:
            routed = self.experts.prepare(max_tokens * self.top_k, backward=backward)
        return max(routed, 0 if self.shared is None else self.shared.prepare(max_tokens, backward=backward))

    def shard(
        self,
        *,
        expert_parallel: Rank | None = None,
        tensor_parallel: Rank | None = None,
        place: Callable[[Any], Any] = lambda array: array,
    ) -> "ComposedMoE":
        """As `MoE.shard`. It is refused where a norm would keep the shards from summing to the block."""
        experts = self.experts.shard(
            expert_parallel=expert_parallel, tensor_parallel=tensor_parallel, place=place
        )
        shared = None
        if self.shared is not None and (expert_parallel is None or expert_parallel[0] == 0):
            shared = self.shared.shard(tensor_parallel=tensor_parallel, place=place)
        steps = {name: _placed(getattr(self, name), place) for name in _STEPS}
        return replace(self, experts=experts, shared=shared, **steps)
