"""What stands in a model, and in its state dict, where quantized experts' parameter stood."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moiety._quantized import QuantizedWeights

_NO_TENSOR = (
    "these experts are quantized by Moiety, and are no longer tensors: "
    'only experts_implementation="moiety" runs them, no adapter can change them, '
    "and save_pretrained cannot write them; save before quantizing, or use torch.save"
)


class Packed(torch.nn.Module):
    """It follows the model from device to device. Code that takes it for a tensor is told why it is none."""

    def __init__(self, weights: QuantizedWeights) -> None:
        super().__init__()
        self.weights = weights

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = str(fn(torch.empty(0, device=self.weights.device)).device)
        if device != self.weights.device:
            self.weights = self.weights.to(device)
        return self

    def get_extra_state(self) -> "Packed":
        """With no entry, a checkpoint would lack the experts without a word. This one copies nothing."""
        return Packed(self.weights)

    def set_extra_state(self, state: Any) -> None:
        if not isinstance(state, Packed) or state.weights.shape != self.weights.shape:
            given = state.weights if isinstance(state, Packed) else type(state).__name__
            raise ValueError(f"load_state_dict: expected experts of shape {self.weights.shape}, got {given}")
        weights, device = state.weights, self.weights.device
        self.weights = weights if weights.device == device else weights.to(device)

    def extra_repr(self) -> str:
        return repr(self.weights)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and hasattr(Tensor, name):
            raise AttributeError(_NO_TENSOR)
        return super().__getattr__(name)

    def forward(self, *arguments: Any) -> NoReturn:
        """transformers calls a state dict's callable values, which it takes for lazy tensors."""
        raise TypeError(_NO_TENSOR)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(_NO_TENSOR)

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(_NO_TENSOR)


def guard_saving(model: torch.nn.Module) -> None:
    """`save_pretrained` rewrites a folder's configs before it meets the experts, so it is stopped sooner."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and any(isinstance(module, Packed) for module in part.modules()):
            vars(part)["save_pretrained"] = partial(_save_an_adapter, part)


def _save_an_adapter(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> Any:
    """After `add_adapter`, transformers writes nothing else."""
    if not getattr(model, "_hf_peft_config_loaded", False):
        raise TypeError(_NO_TENSOR)
    return type(model).save_pretrained(model, *arguments, **keywords)
