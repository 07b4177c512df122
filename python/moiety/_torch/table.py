"""How each argument of the public functions crosses an operator's schema. Every schema follows from it.

An argument becomes an input, which autograd sees, or a keyword option, or one of each.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moiety._activation import Activation
from moiety._lora import LoRA, LoRAOrPair, factors_of, parts_of
from moiety._torch.weights import Packed

Given = dict[str, Any]
"""Arguments by name."""


class Kind(NamedTuple):
    input: str | None
    option: str | None
    """Both are types of a schema."""
    pack: Callable[[Any], tuple[Any, Any]]
    """From the argument to the two."""
    unpack: Callable[[Any, Any], Any] | None = None
    """The reverse. None if the argument is the one input or option itself."""


def _option(
    schema: str,
    pack: Callable[[Any], Any] = lambda value: value,
    unpack: Callable[[Any], Any] | None = None,
) -> Kind:
    from_both = None if unpack is None else lambda _, option: unpack(option)
    return Kind(None, schema, lambda value: (None, pack(value)), from_both)


def activation_text(activation: str | Activation | None) -> str | None:
    return activation._text if isinstance(activation, Activation) else activation


@lru_cache
def _activation(text: str | None) -> str | Activation | None:
    if text is None or text.count(",") != 4:
        return text
    kind, layout, *numbers = text.split(",")
    alpha, beta, limit = (None if number == "None" else float(number) for number in numbers)
    return Activation(kind, alpha=alpha, beta=beta, limit=limit, layout=layout)


def torch_dtype(dtype: object) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    named: torch.dtype = getattr(torch, str(getattr(dtype, "__name__", dtype)).rpartition(".")[2])
    return named


def _tactic_text(tactic: Any) -> Any:
    return ",".join([name or "" for name in tactic]) if isinstance(tactic, list | tuple) else tactic


def _tactic(text: str | None) -> Any:
    return [name or None for name in text.split(",")] if text and "," in text else text


def pack_lora(lora: LoRAOrPair | None) -> tuple[list[Tensor], str | None]:
    """The text has each part's scale, or nothing for one that is left out."""
    if lora is None:
        return [], None
    parts = parts_of(lora)
    if len(parts) != (1 if isinstance(lora, LoRA) else 2):
        raise TypeError("an adapter must be a moiety.LoRA, or a pair (gate, up) of them")
    if any(part is not None and isinstance(part.scale, Tensor) for part in parts):
        raise TypeError("the scale of a moiety.LoRA must be a number, got a tensor")
    return factors_of(lora), ",".join(["" if part is None else f"{float(part.scale)}" for part in parts])


def unpack_lora(factors: Sequence[Tensor], text: str | None) -> LoRAOrPair | None:
    if text is None:
        return None
    each = iter(factors)
    parts = [LoRA(next(each), next(each), float(scale)) if scale else None for scale in text.split(",")]
    return parts[0] if len(parts) == 1 else (parts[0], parts[1])


TENSOR = Kind("Tensor?", None, lambda value: (value, None))
WEIGHTS = Kind("Tensor[]", "str?", Packed.of, Packed)
LORA = Kind("Tensor[]", "str?", pack_lora, unpack_lora)
SCALE = Kind(
    "Tensor?",
    "float?",
    lambda value: (value, None) if isinstance(value, Tensor) else (None, value),
    lambda tensor, number: number if tensor is None else tensor,
)

# Inputs come in this order. So x and the weights are first, which is where autocast looks for them.
_NAMES = {
    "dout x y": TENSOR,
    "w w1 w2 shared_w1 shared_w2": WEIGHTS,
    "bias bias1 bias2 shared_bias1 shared_bias2 row_bias row_scale expert_activation": TENSOR,
    "alpha x_scale hidden_scale shared_x_scale shared_hidden_scale": SCALE,
    "logits weights ids offsets counts rows expert_map": TENSOR,
    "router_weight router_bias selection_bias shared_gate d_saved_logits": TENSOR,
    "preactivation shared_preactivation saved_gate saved_logits saved_ids saved_weights": TENSOR,
    "tokens factor": TENSOR,
    "saved_chunks": TENSOR._replace(input="Tensor[]"),
    "lora lora1 lora2": LORA,
    "adapters fp8_w1 fp8_w2 w1_grad w2_grad": TENSOR,
    "out": TENSOR._replace(input="Tensor(a!)"),
    "activation": _option("str?", activation_text, _activation),
    "tactic": _option("str?", _tactic_text, _tactic),
    "score": _option("str"),
    "precision": _option("str?"),
    "needs": _option("str[]"),
    "scale": _option("float"),
    "process_group": _option("str"),
    "sent received": _option("SymInt[]"),
    "chunks": _option("int"),
    "fp8_rows": _option("bool", bool),
    "dtype out_dtype": _option("ScalarType?", torch_dtype),
    "top_k groups top_groups first_expert": _option("int"),
    "num_experts expected_rows max_workspace_bytes max_sms": _option("int?"),
    "expert_parallel tensor_parallel": _option("int[]?"),
    "renormalize weight_on_input fast_accumulation batch_invariant save": _option("bool", bool),
}
KINDS = {name: kind for names, kind in _NAMES.items() for name in names.split()}

BUFFERS = {"w1": "w1_grad", "w2": "w2_grad"}
"""For these weights, the input to which a backward pass adds their gradient, if it is given."""

CONSTANTS = ("x_scale", "hidden_scale", "shared_x_scale", "shared_hidden_scale", "expert_activation")
"""The inputs that change a result and have no gradient."""
