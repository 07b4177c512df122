"""Reading experts' matrices, biases and static scales into the shapes that `MoE` takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from moiety._checkpoint.block import Mlp, Parts
from moiety._checkpoint.quantization import Quantization
from moiety._checkpoint.tensors import Tensors
from moiety._quantized import QuantizedWeights

_INPUT_SCALES = ("input_scale", "activation_scale")
# For inputs in other formats than symmetric FP8. Moiety keeps those inputs in 16 bits.
_UNUSED = ("input_global_scale", "input_zero_point", "input_scale_ub")
_STATIC_FORMATS = ("fp8", "fp8_channel", "fp8_block")


class Projection(NamedTuple):
    """Of E experts, on the host."""

    name: str
    weight: Any
    """[E,N,K]: a tensor or QuantizedWeights."""
    bias: torch.Tensor | None
    """[E,N]."""
    input_scale: float | None
    mapped: bool = True
    """Whether the weight may be a view of a file."""

    def kind(self) -> str:
        """What projections must share to be joined."""
        weight = self.weight
        held = weight.format if isinstance(weight, QuantizedWeights) else "unquantized"
        extras = [" with a bias"] * (self.bias is not None) + [" with an input scale"] * bool(
            self.input_scale
        )
        return f"{held} {list(weight.shape[1:])}{' and'.join(extras)}"


def _name(parts: Parts) -> str:
    part, name = min(parts.items())
    return name[: -len(part) - 1] if name.endswith(part) else name


def _joined(projections: Sequence[Projection], axis: int) -> Projection:
    """Along the experts or the rows. The largest static scale clips no expert's input."""
    first = projections[0]
    if len(projections) == 1:
        return first
    for other in projections:
        if other.kind() != first.kind():
            raise ValueError(f"{other.name} is {other.kind()}, but {first.name} is {first.kind()}")
    _, weights, biases, scales, _ = zip(*projections, strict=True)
    join: Any = QuantizedWeights.concatenate if isinstance(first.weight, QuantizedWeights) else torch.cat
    bias = None if first.bias is None else torch.cat(biases, axis)
    return Projection(first.name, join(weights, axis), bias, first.input_scale and max(scales), mapped=False)


class Reader:
    """Each method gives the projections that are w1 and w2."""

    def __init__(self, tensors: Tensors, quantization: Quantization) -> None:
        self._tensors, self._quantization = tensors, quantization

    def separate(self, experts: Sequence[Mlp]) -> tuple[Projection, Projection]:
        up = [_joined([self._projection(parts) for parts in expert.up], 1) for expert in experts]
        return _joined(up, 0), _joined([self._projection(expert.down) for expert in experts], 0)

    def stacked(self, experts: Mlp, count: int, own: slice, gated: bool) -> tuple[Projection, Projection]:
        transposed = gated and self._is_transposed(experts)
        *up, down = (
            self._projection(parts, (count, own), transposed) for parts in (*experts.up, experts.down)
        )
        return _joined(up, 1), down

    def _is_transposed(self, experts: Mlp) -> bool:
        """[E,H,2I] and [E,I,H]. Only the shapes tell: Qwen3-VL has been saved in both orders."""
        if len(experts.up) > 1 or "weight" not in experts.up[0] or "weight" not in experts.down:
            return False
        up, down = (self._tensors.shape(parts["weight"]) for parts in (experts.up[0], experts.down))
        return len(up) == len(down) == 3 and up[1:] == (down[2], 2 * down[1])

    def _projection(
        self, parts: Parts, stack: tuple[int, slice] | None = None, transposed: bool = False
    ) -> Projection:
        name = _name(parts)
        tensors = {part: self._read(whole, stack) for part, whole in parts.items() if part not in _UNUSED}
        if transposed:
            tensors = {part: tensor.mT if tensor.ndim == 3 else tensor for part, tensor in tensors.items()}
        bias = tensors.pop("bias", None)
        scales = [tensors.pop(part) for part in _INPUT_SCALES if part in tensors]
        if not tensors:
            raise ValueError(f"{name}.weight is missing")

        weight = self._quantization.matrix(name, tensors)
        scale = None
        if isinstance(weight, QuantizedWeights):
            if scales and weight.format in _STATIC_FORMATS:
                scale = float(scales[0].float().max())
                if not 0 < scale < float("inf"):
                    raise ValueError(f"{name} has an input scale of {scale}; it must be positive and finite")
        elif weight.ndim != (3 if stack else 2):
            raise ValueError(f"{name} must be {'[E,N,K]' if stack else '[N,K]'}, got {list(weight.shape)}")
        elif not stack:
            weight = weight[None]
        if bias is not None:
            expected = list(weight.shape[0 if stack else 1 : 2])
            if list(bias.shape) != expected:
                raise ValueError(f"{parts['bias']} has shape {list(bias.shape)}; expected {expected}")
        return Projection(name, weight, bias if stack or bias is None else bias[None], scale)

    def _read(self, name: str, stack: tuple[int, slice] | None) -> Any:
        if stack is None:
            return self._tensors.read(name)
        count, own = stack
        shape = self._tensors.shape(name)
        if shape in ((), (1,)):  # one scale for all the experts
            return self._tensors.read(name)
        if shape[0] != count:
            raise ValueError(f"{name} has {shape[0]} experts, and config.json gives {count}")
        return self._tensors.read(name, own)
