"""What stands in a model where quantized experts' parameter stood."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from moiety._quantized import QuantizedWeights

NO_TENSOR = (
    "these experts are quantized by Moiety, and are no longer tensors: "
    'only experts_implementation="moiety" runs them'
)


class Packed(torch.nn.Module):
    """It follows the model from device to device. Code that takes it for a tensor is told why it is none."""

    _is_hf_initialized = True  # so that transformers does not try to give it random values

    def __init__(self, weights: QuantizedWeights) -> None:
        super().__init__()
        self.weights = weights

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        device = fn(torch.empty(0, device=self.weights.device)).device
        if device.type == "meta":
            raise ValueError(
                "quantized experts cannot move to the meta device; "
                "with FSDP2, turn cpu_ram_efficient_loading off, so that every rank loads its own"
            )
        self.weights = self.weights.to(device)
        return self

    def get_extra_state(self) -> QuantizedWeights:
        """With no entry, a checkpoint would lack the experts without a word."""
        return self.weights

    def set_extra_state(self, state: Any) -> None:
        weights = state.weights if isinstance(state, Packed) else state  # version 1 stored the module
        if not isinstance(weights, QuantizedWeights) or weights.shape != self.weights.shape:
            given = weights if isinstance(weights, QuantizedWeights) else type(weights).__name__
            raise ValueError(f"load_state_dict: expected experts of shape {self.weights.shape}, got {given}")
        moved = weights.to(self.weights.device)
        if (
            moved.layout == self.weights.layout
        ):  # as for a parameter, so that a CUDA graph sees the new values
            self.weights.copy_(moved)
        else:
            self.weights = moved.clone() if moved is weights else moved

    def extra_repr(self) -> str:
        return repr(self.weights)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and hasattr(Tensor, name):
            raise AttributeError(NO_TENSOR)
        return super().__getattr__(name)

    def forward(self, *arguments: Any) -> NoReturn:
        raise TypeError(NO_TENSOR)

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(NO_TENSOR)

    @classmethod
    def __torch_function__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(NO_TENSOR)


def packed_in(model: torch.nn.Module) -> list[Packed]:
    return [module for module in model.modules() if isinstance(module, Packed)]


def _save_an_adapter(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """Models that version 1 pickled name this function as their `save_pretrained`."""
    return type(model).save_pretrained(model, *arguments, **keywords)
