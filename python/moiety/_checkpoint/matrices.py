"""Reading experts' matrices and biases into the shapes that `MoE` takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moiety._checkpoint.block import Mlp, Module
from moiety._checkpoint.config import Config
from moiety._checkpoint.importers import import_matrix, is_plain, without_extra_axes
from moiety._checkpoint.input_scales import INPUT_SCALES, InputScales
from moiety._checkpoint.joining import join
from moiety._checkpoint.quantization import Quantization
from moiety._checkpoint.tensors import Tensors
from moiety._quantized import QuantizedWeights

# For inputs in other formats than FP8 with a static scale. Moiety keeps those inputs in 16 bits.
_UNUSED = ("input_global_scale", "input_scale_2", "input_zero_point", "input_scale_ub")


class Projection(NamedTuple):
    """Of E experts, on the host."""

    name: str
    weight: Any
    """[E,N,K]: a tensor or QuantizedWeights."""
    bias: Tensor | None
    """[E,N]."""
    input_scales: InputScales
    mapped: bool
    """Whether the weight may be a view of a file."""


class _Read(NamedTuple):
    name: str
    tensors: dict[str, Tensor]


class Reader:
    def __init__(
        self, tensors: Tensors, config: Config, quantization: Quantization, dtype: torch.dtype
    ) -> None:
        self._tensors, self._config, self._quantization, self._dtype = tensors, config, quantization, dtype

    def matrix(self, module: Module, dtype: torch.dtype) -> Projection:
        return self._projection([[self._one(module)]], dtype, [module])

    def separate(self, experts: Sequence[Mlp], own: slice = slice(None)) -> tuple[Projection, Projection]:
        """The projections that are w1 and w2, of the `own` ones among all the experts."""

        def projection(modules: list[list[Module]]) -> Projection:
            reads = [[self._one(module) for module in expert] for expert in modules[own]]
            return self._projection(reads, self._dtype, [module for expert in modules for module in expert])

        return projection([expert.up for expert in experts]), projection(
            [[expert.down] for expert in experts]
        )

    def stacked(self, experts: Mlp, count: int, own: slice, spare: int = 0) -> tuple[Projection, Projection]:
        """Likewise. A stack may have `spare` more matrices than there are experts."""
        stacks = [self._stack(module, count, own, spare) for module in (*experts.up, experts.down)]
        if "weight" in experts.down.parts and self._is_transposed(stacks):
            for _, tensors in stacks:
                tensors.update({part: tensor.mT for part, tensor in tensors.items() if tensor.ndim == 3})
        size = own.stop - own.start
        up = self._from_stacks(stacks[:-1], size, experts.up)
        return up, self._from_stacks(stacks[-1:], size, [experts.down])

    def _present(self, module: Module) -> dict[str, str]:
        """The parts of its weights. Exporters write an empty tensor for one that a scheme does not have."""
        return {
            part: name
            for part, name in module.parts.items()
            if part not in _UNUSED + INPUT_SCALES and 0 not in self._tensors.shape(name)
        }

    def _one(self, module: Module) -> _Read:
        tensors = {part: self._tensors.read(name) for part, name in self._present(module).items()}
        if "kernel" in tensors:
            tensors["weight"] = tensors.pop("kernel").t()
        if "weight" in tensors and is_plain(tensors["weight"]):
            weight = without_extra_axes(tensors["weight"])
            if weight.ndim != 2:
                raise ValueError(f"{module.name} must be [N,K], got {list(weight.shape)}")
            tensors["weight"] = weight[None]
        return _Read(module.name, tensors)

    def _stack(self, module: Module, count: int, own: slice, spare: int) -> _Read:
        """Each tensor has the experts as its first axis."""
        tensors = {}
        for part, name in self._present(module).items():
            shape = self._tensors.shape(name)
            if part.startswith("flat"):  # DBRX puts all its experts' rows in one matrix
                if len(shape) != 2 or shape[0] % count:
                    raise ValueError(f"{name} is {list(shape)}, and config.json gives {count} experts")
                tensor = self._tensors.read(name).unflatten(0, (count, -1))[own]
            elif shape[:1] in ((count,), (count + spare,)) and not (
                part == "weight_shape" and len(shape) == 1
            ):
                tensor = self._tensors.read(name, own)
            elif "scale" in part and shape[:1] in ((), (1,)):  # one for all the experts
                tensor = self._tensors.read(name).expand(own.stop - own.start, *shape[1:])
            elif part == "weight_shape":
                tensor = self._tensors.read(name).flatten()[-2:].expand(own.stop - own.start, -1)
            else:
                raise ValueError(f"{name} has {(*shape, 1)[0]} experts, and config.json gives {count}")
            if part in ("weight", "kernel", "flat", "flat_kernel"):
                if tensor.ndim != 3:
                    raise ValueError(f"{name} must be [E,N,K], got {list(shape)}")
                tensors["weight"] = tensor.mT if part.endswith("kernel") else tensor
            else:
                tensors[part] = tensor
        return _Read(module.name, tensors)

    def _is_transposed(self, stacks: list[_Read]) -> bool:
        """[E,H,2I] and [E,I,H], where 4-bit codes halve H and then I. Families are saved in both orders."""
        if not all("weight" in stack.tensors for stack in stacks):
            return False
        up, down = (stack.tensors["weight"].shape[1:] for stack in (stacks[0], stacks[-1]))
        halves = 2 if self._config.family.gated and len(stacks) == 2 else 1
        if halves == 1 and up == down[::-1]:  # which fits both orders
            hidden = self._config.hidden()
            return hidden == up[0] if up.count(hidden) == 1 else self._config.family.column_major
        return any((up[0] * packing, up[1]) == (down[1], halves * packing * down[0]) for packing in (1, 2))

    def _from_stacks(self, stacks: list[_Read], experts: int, modules: list[Module]) -> Projection:
        """Unquantized stacks stay whole, and so keep their order in memory."""
        if all("weight" in tensors and is_plain(tensors["weight"]) for _, tensors in stacks):
            return self._projection([stacks], self._dtype, modules)

        def one(stack: _Read, expert: int) -> _Read:
            tensors = {part: tensor[expert] for part, tensor in stack.tensors.items()}
            if "weight" in tensors and is_plain(tensors["weight"]):
                tensors["weight"] = tensors["weight"][None]
            return _Read(stack.name, tensors)

        reads = [[one(stack, expert) for stack in stacks] for expert in range(experts)]
        return self._projection(reads, self._dtype, modules)

    def _projection(
        self, experts: list[list[_Read]], dtype: torch.dtype, modules: list[Module]
    ) -> Projection:
        """`modules` are those of all the block's experts, also those that other ranks read."""
        reads = [read for expert in experts for read in expert]
        biases = [read.tensors.pop("bias", None) for read in reads]
        _share_dtypes(reads)
        matrices = [[import_matrix(*read, self._quantization) for read in expert] for expert in experts]
        weight = join(matrices, dtype)
        formats = {m.weight.format for row in matrices for m in row if isinstance(m.weight, QuantizedWeights)}
        held = "of mixed formats" if formats else "unquantized"
        held = weight.format if isinstance(weight, QuantizedWeights) else held
        own = {read.name for read in reads}
        scales = InputScales(modules, own, formats, held)
        bias = _joined_biases(reads, biases, matrices[0][0].weight.shape[:2], len(experts[0]))
        return Projection(reads[0].name, weight, bias, scales, mapped=len(reads) == 1)


def _share_dtypes(reads: list[_Read]) -> None:
    """Scales that some experts have in 16 bits and others in 32 become float32."""
    for part in {part for read in reads for part in read.tensors if "scale" in part}:
        holders = [read.tensors for read in reads if part in read.tensors and is_plain(read.tensors[part])]
        if len({tensors[part].dtype for tensors in holders}) > 1:
            for tensors in holders:
                tensors[part] = tensors[part].float()


def _joined_biases(
    reads: list[_Read], biases: list[Tensor | None], shape: Sequence[int], per_expert: int
) -> Tensor | None:
    """`shape` is each one's, [E,N]. Some exporters write zeros for a matrix that has no bias."""
    present = []
    for read, bias in zip(reads, biases, strict=True):
        if bias is not None:
            if [size for size in bias.shape if size != 1] != [size for size in shape if size != 1]:
                expected = list(shape[shape[0] == 1 :])
                raise ValueError(f"{read.name}.bias has shape {list(bias.shape)}; expected {expected}")
            present.append(bias.reshape(tuple(shape)))
    if len(present) < len(reads):
        if any(bias.any() for bias in present):
            lacking = next(read for read, bias in zip(reads, biases, strict=True) if bias is None)
            raise ValueError(f"{lacking.name}.bias is missing, and the other experts' matrices have one")
        return None
    return torch.cat(
        [torch.cat(present[at : at + per_expert], 1) for at in range(0, len(present), per_expert)]
    )
