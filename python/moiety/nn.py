"""A Mixture-of-Experts layer as a torch module."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from moiety import _dispatch
from moiety._activation import Activation, rows_per_column
from moiety._arrays.torch_autocast import cast
from moiety._bound import in_order
from moiety._fp8_copy import fp8_copy
from moiety._operations import route
from moiety._torch import calls, cut  # noqa: F401, since an exported program needs the operators
from moiety._torch.layer import Saved

__all__ = ["MoE", "load_balancing_loss", "same_weights"]


_MATRICES = ("router_weight", "w1", "w2", "shared_w1", "shared_w2", "shared_gate")
_ROUTER = ("top_k", "score", "renormalize", "groups", "top_groups", "scale")
_OTHERS = (
    "bias1",
    "bias2",
    "shared_bias1",
    "shared_bias2",
    "selection_bias",
    "activation",
    "weight_on_input",
    "precision",
    "w1_grad",
    "w2_grad",
)


def load_balancing_loss(logits: Tensor, ids: Tensor, *, score: str = "softmax") -> Tensor:
    """`E * sum_e f[e] * p[e]`, in float32: 1 if the experts are used evenly, and 0 with no tokens.

    f[e] is expert e's share of the slots, and p[e] the mean over the tokens of its share of their scores.

    Args:
        logits: [T,E].
        ids: [T,k], as `route` chose them.
        score: As in `route`.
    """
    if logits.ndim != 2 or ids.ndim != 2 or ids.shape[0] != logits.shape[0]:
        shapes = f"{list(logits.shape)} and {list(ids.shape)}"
        raise ValueError(
            f"load_balancing_loss: logits and ids have shapes {shapes}; expected [T,E] and [T,k]"
        )
    (tokens, experts), logits = logits.shape, logits.float()
    if score == "sigmoid":
        logits = torch.nn.functional.logsigmoid(logits)
    elif score == "sqrt_softplus":  # below -20, softplus is exp to within float32
        logits = torch.nn.functional.softplus(logits.clamp(min=-20)).log().where(logits >= -20, logits) / 2
    elif score != "softmax":
        raise ValueError(
            f"load_balancing_loss: score is {score!r}; expected softmax, sigmoid or sqrt_softplus"
        )
    slots = ids.flatten().long()
    live = (slots >= 0) & (slots < experts)
    counts = slots.new_zeros(experts).scatter_add(0, slots.where(live, 0), live.long())
    shares = counts / counts.sum().clamp(min=1)
    means: Tensor = logits.softmax(1).sum(0) / torch.sym_max(tokens, 1)
    return experts * (shares * means).sum()


def _shaped(out: Tensor, x: Tensor) -> Tensor:
    """Not a view to autograd, since `out += x` on one would drop the hook that FSDP puts on it."""
    shaped: Tensor = torch.ops.aten._unsafe_view(out, x.shape)
    return shaped


class MoE(torch.nn.Module):
    """A router, E experts of which each token takes `top_k`, and optionally a shared expert.

    The parameters have the names and shapes that `moiety.MoE` takes: `router_weight`, `w1`, `w2`, `bias1`,
    `bias2`, and the shared expert's with the prefix `shared_`. Each starts as a `torch.nn.Linear`'s does.

    Args:
        hidden: H.
        intermediate: I.
        num_experts: E.
        top_k, score, renormalize, groups, top_groups, scale: As in `route`.
        activation, weight_on_input, precision: As in `fused_moe`.
        bias: Give every expert both biases.
        shared_intermediate: The width of a shared expert, or 0 for none.
        shared_gate: The shared expert's output is multiplied by `sigmoid(x @ shared_gate)`.
        selection_bias: Keep a buffer of that name, [E] zeros, as the `bias` of `route`.

    Attributes:
        w1_grad, w2_grad: None, or as in `fused_moe`: buffers to which those gradients are added.
    """

    router_weight: Tensor
    w1: Tensor
    w2: Tensor
    bias1: Tensor | None
    bias2: Tensor | None
    shared_w1: Tensor | None
    shared_w2: Tensor | None
    shared_bias1: Tensor | None
    shared_bias2: Tensor | None
    shared_gate: Tensor | None
    selection_bias: Tensor | None
    precision: str | None = None
    w1_grad: Tensor | None = None
    w2_grad: Tensor | None = None
    _fp8_copies: tuple[Tensor, Tensor] | tuple[None, None] = None, None

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        activation: str | Activation = "swiglu",
        bias: bool = False,
        weight_on_input: bool = False,
        shared_intermediate: int = 0,
        shared_gate: bool = False,
        score: str = "softmax",
        renormalize: bool = True,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        selection_bias: bool = False,
        precision: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("hidden", hidden), ("intermediate", intermediate), ("num_experts", num_experts)):
            if size < 1:
                raise ValueError(f"nn.MoE: {name} must be positive, got {size}")
        if shared_intermediate < int(shared_gate):
            expected = "positive with shared_gate" if shared_gate else "positive or 0"
            raise ValueError(f"nn.MoE: shared_intermediate must be {expected}, got {shared_intermediate}")
        if precision not in (None, "fp8"):
            raise ValueError(f"nn.MoE: precision must be None or 'fp8', got {precision!r}")
        self.precision = precision
        self.hidden, self.intermediate, self.num_experts, self.top_k = (
            hidden,
            intermediate,
            num_experts,
            top_k,
        )
        self.activation, self.weight_on_input = activation, weight_on_input
        self.shared_intermediate = shared_intermediate
        self.score, self.renormalize, self.scale = score, renormalize, scale
        self.groups, self.top_groups = groups, top_groups
        on_host = torch.zeros(num_experts, device="cpu") if selection_bias else None
        router = {name: getattr(self, name) for name in _ROUTER}
        route(torch.empty(0, num_experts, device="cpu"), bias=on_host, **router)  # checks those settings

        gates, shared = rows_per_column(activation), shared_intermediate > 0
        for name, shape, present in (
            ("router_weight", (num_experts, hidden), True),
            ("w1", (num_experts, gates * intermediate, hidden), True),
            ("w2", (num_experts, hidden, intermediate), True),
            ("bias1", (num_experts, gates * intermediate), bias),
            ("bias2", (num_experts, hidden), bias),
            ("shared_w1", (gates * shared_intermediate, hidden), shared),
            ("shared_w2", (hidden, shared_intermediate), shared),
            ("shared_bias1", (gates * shared_intermediate,), shared and bias),
            ("shared_bias2", (hidden,), shared and bias),
            ("shared_gate", (hidden,), shared_gate),
        ):
            values = torch.nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if present else None
            self.register_parameter(name, values)
        buffer = torch.empty(num_experts, device=device, dtype=torch.float32) if selection_bias else None
        self.register_buffer("selection_bias", buffer)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within 1 / sqrt(the width of the product's input)."""
        for name, parameter in self.named_parameters(recurse=False):
            width = self.shared_intermediate if name.startswith("shared_") else self.intermediate
            bound = 1 / math.sqrt(width if name.endswith("2") else self.hidden)
            torch.nn.init.uniform_(parameter, -bound, bound)
        if self.selection_bias is not None:
            self.selection_bias.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The selection bias stays in float32, which its small updates need."""
        bias = self.selection_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if bias is not None and self.selection_bias is not None and self.selection_bias.dtype != bias.dtype:
            self.selection_bias = bias.to(self.selection_bias.device)
        return self

    def __getstate__(self) -> dict[str, Any]:
        """No `same_weights` would ever take its FP8 copies from a clone."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_fp8_copies", None)
        return state

    @overload
    def forward(self, x: Tensor, return_loss: Literal[False] = False) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, return_loss: Literal[True]) -> tuple[Tensor, Tensor]: ...
    def forward(self, x: Tensor, return_loss: bool = False) -> Any:
        """From [...,H] to the same shape. With `return_loss`, also these tokens' `load_balancing_loss`."""
        if x.shape[-1:] != (self.hidden,):
            raise ValueError(f"nn.MoE: x has shape {list(x.shape)}; expected [..., {self.hidden}]")
        operands = {name: getattr(self, name) for name in _MATRICES} | {"x": x.reshape(-1, self.hidden)}
        if len(operands["w1"]) != len(operands["router_weight"]):
            raise ValueError(
                f"nn.MoE: w1 has {len(self.w1)} experts; expected the router's {len(self.router_weight)}. "
                "For experts on several ranks, use moiety.distributed.fused_moe"
            )
        if torch.is_autocast_enabled(x.device.type):
            dtype = torch.get_autocast_dtype(x.device.type)
            operands = {name: cast(value, dtype) for name, value in operands.items()}
        settings = {name: getattr(self, name) for name in (*_ROUTER, *_OTHERS)}
        if operands["w1"].dtype != torch.float32:  # whose products stay in float32
            settings["fp8_w1"], settings["fp8_w2"] = self._fp8_copies
        result = _dispatch.call(
            "MoE", in_order(operands | settings | {"first_expert": 0, "save": return_loss})
        )
        if not return_loss:
            return _shaped(result, x)
        saved = Saved(*result)
        loss = load_balancing_loss(saved.saved_logits, saved.saved_ids, score=self.score)
        return _shaped(saved.out, x), loss

    def extra_repr(self) -> str:
        names = (
            "hidden",
            "intermediate",
            "num_experts",
            "top_k",
            "activation",
            "shared_intermediate",
            "score",
        )
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


@contextmanager
def same_weights(model: torch.nn.Module) -> Iterator[None]:
    """A block of micro-batches, within which the experts' weights do not change.

    Each `MoE` in `model` whose precision is "fp8" quantizes them once, on entry, and keeps that `fp8_copy`
    until the block ends. Changing them within it is an error, which is raised at the end.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, MoE) and layer.precision == "fp8"]
    stepped: set[int] = set()  # a fused optimizer leaves its parameters' versions as they are

    def note_step(optimizer: Optimizer, *_: object) -> None:
        stepped.update(
            id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        )

    def versions() -> list[tuple[int, int, bool]]:
        return [
            (w.data_ptr(), w._version, id(w) in stepped) for layer in layers for w in (layer.w1, layer.w2)
        ]

    def copy_of(w: Tensor) -> Tensor:
        copy: Tensor = fp8_copy(w.detach().bfloat16() if w.dtype == torch.float32 else w.detach())
        return copy

    outer = [layer._fp8_copies for layer in layers]
    try:
        for layer in layers:
            layer._fp8_copies = copy_of(layer.w1), copy_of(layer.w2)
        before = versions()
        with register_optimizer_step_post_hook(note_step):
            yield
    finally:
        for layer, copies in zip(layers, outer, strict=True):
            layer._fp8_copies = copies
    if versions() != before:
        raise RuntimeError("same_weights: an expert's weights changed; step the optimizer after the block")
