"""The steps that a ComposedMoE runs around its experts, in torch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moiety._checkpoint.families import Rule
from moiety._operations import route

_E4M3_MAX = 448.0
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: functional.softplus(logits).sqrt(),
}


class Linear(NamedTuple):
    """Its result has the weight's dtype."""

    weight: Tensor
    bias: Tensor | None = None
    input_scale: float | None = None
    """A static scale, with which x is first rounded to e4m3."""

    def __call__(self, x: Tensor) -> Tensor:
        if self.input_scale is not None:
            codes = (x.float() / self.input_scale).clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)
            x = codes.float() * self.input_scale
        with torch.autocast(x.device.type, enabled=False):
            return functional.linear(x.to(self.weight.dtype), self.weight, self.bias)

    @property
    def is_linear(self) -> bool:
        return self.input_scale is None

    def without_bias(self) -> "Linear":
        return self._replace(bias=None)


class Norm(NamedTuple):
    """An RMS norm, in float32."""

    weight: Tensor
    """[H], or [G,H] for a norm of each expert's own."""
    epsilon: float
    scales_first: bool = False
    """Whether the weight multiplies the input, and not the result."""

    def __call__(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        weight = self.weight
        if ids is not None and weight.ndim == 2:
            weight = weight[ids.clamp(0, len(weight) - 1)]
        normed = functional.rms_norm(
            x * weight if self.scales_first else x.float(), x.shape[-1:], eps=self.epsilon
        )
        return (normed if self.scales_first else normed * weight).to(x.dtype)

    @property
    def is_linear(self) -> bool:
        return False

    def without_bias(self) -> "Norm":
        return self


class Router(NamedTuple):
    """`route`, with the steps and the other rules that some families have.

    The rules are:
        scores         That of `route`.
        biased_logits  The selection bias is added to the logits, not to the scores.
        sparse_mixer   Each choice is the best remaining expert. Its weight is a softmax over the remaining
                       experts whose logits lie within a relative distance of 2 * jitter from the best.
        with_shared    The last logits are the shared experts', whose weights follow the chosen experts' and
                       are normalised with them.
    """

    linear: Linear | None
    top_k: int
    score: str
    renormalize: bool
    groups: int
    top_groups: int
    scale: float
    selection_bias: Tensor | None
    rule: Rule = "scores"
    norm: Norm | None = None
    multiplier: float = 1.0
    cap: float = 0.0
    jitter: float = 0.0
    shared: int = 0
    factors: Tensor | None = None
    """[G]: each multiplies its expert's weights."""

    def logits(self, x: Tensor) -> Tensor:
        if self.linear is None:
            raise ValueError("ComposedMoE: it has no router_weight, so give logits, or ids and weights")
        weight, bias, input_scale = self.linear
        linear = Linear(weight.float(), None if bias is None else bias.float(), input_scale)
        return linear(x if self.norm is None else self.norm(x.float()))

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The ids and the weights."""
        logits = logits.float() * self.multiplier
        if self.cap:
            logits = (logits / self.cap).tanh() * self.cap
        if self.rule == "scores":
            ids, weights = self._route(logits, self.selection_bias)
        else:
            ids, weights = (
                self._sparse_mixer(logits) if self.rule == "sparse_mixer" else self._gathered(logits)
            )
            if self.renormalize:
                weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
            weights = weights * self.scale
        return ids, weights if self.factors is None else weights * self.factors[ids]

    def _route(self, logits: Tensor, bias: Tensor | None) -> Any:
        return route(
            logits,
            self.top_k,
            score=self.score,
            renormalize=self.renormalize,
            bias=bias,
            groups=self.groups,
            top_groups=self.top_groups,
            scale=self.scale,
        )

    def _gathered(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        routed, bias = logits.shape[1] - self.shared, self.selection_bias
        choosing = logits.detach()[:, :routed]
        if self.rule == "biased_logits" and bias is not None:
            choosing, bias = choosing + bias, None
        ids = self._route(choosing, bias).ids
        scores = _SCORES[self.score](logits)
        return ids, torch.cat([scores.gather(1, ids.long()), scores[:, routed:]], 1)

    def _sparse_mixer(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        ids, weights, remaining = [], [], logits
        for _ in range(self.top_k):
            best, chosen = remaining.max(1, keepdim=True)
            far = (best - logits) / logits.abs().maximum(best) > 2 * self.jitter
            ids.append(chosen)
            weights.append(remaining.masked_fill(far, -torch.inf).softmax(1).gather(1, chosen))
            remaining = remaining.scatter(1, chosen, -torch.inf)
        return torch.cat(ids, 1).int(), torch.cat(weights, 1)

    def prepare(self) -> None:
        """Loads the kernel of `route`, which serves every number of tokens."""
        if self.linear is not None:
            self(self.linear.weight.new_zeros(1, len(self.linear.weight)))
