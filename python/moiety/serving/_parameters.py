"""An engine's layer holds the weights once, in parameters of its own.

So whatever the engine does to parameters works: freeing them to sleep, reloading them, moving experts.
"""

from collections.abc import Callable
from typing import Any

import torch

from moiety._quantized import QuantizedWeights
from moiety.serving._engines import Unsupported
from moiety.serving._formats import Reader

PROJECTIONS = "w13", "w2"
_PACKED = "moiety_"


def loaded(layer: torch.nn.Module, projection: str) -> dict[str, torch.nn.Parameter]:
    """The parameters that take a projection's weights from a checkpoint, by the rest of their names."""
    return {
        name.removeprefix(f"{projection}_"): parameter
        for name, parameter in layer.named_parameters(recurse=False)
        if name.startswith(f"{projection}_") and not name.endswith("bias")
    }


def adopt(
    layer: torch.nn.Module, projection: str, read: Reader
) -> tuple[torch.Tensor | QuantizedWeights, list[str]]:
    """The weights, and the names of the parameters that they make needless, which the caller frees.

    Weights that have to be packed become new parameters, each with the experts as its first axis. The
    checkpoint's few numbers for each expert stay, since a reload may still write them after it has packed.
    """
    given = loaded(layer, projection)
    weights, is_copy = read(given)
    if not is_copy:
        return weights, []
    assert isinstance(weights, QuantizedWeights)
    arrays = {
        name: torch.nn.Parameter(array, requires_grad=False) for name, array in weights.tensors().items()
    }
    for name, array in arrays.items():
        layer.register_parameter(f"{_PACKED}{projection}_{name}", array)
    needless = [f"{projection}_{name}" for name, parameter in given.items() if parameter.ndim == 3]
    return QuantizedWeights.from_tensors(weights.layout, arrays), needless


def save_unless_packed(stock: Callable[..., None], model: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    """Stands around an engine's function that writes a running model's parameters to files."""
    for name, _ in model.named_parameters():
        if f".{_PACKED}" in name:
            raise Unsupported(
                f"{name} is packed for this device and this release of Moiety, so it cannot be saved. "
                "Load the model from its checkpoint"
            )
    stock(model, *args, **kwargs)
