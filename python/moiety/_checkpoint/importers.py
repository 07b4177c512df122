"""From one matrix's tensors to the importer of `QuantizedWeights` that reads them."""

import re
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from moiety._checkpoint.quantization import Quantization, is_block, refuse
from moiety._quantized import QuantizedWeights

_SCALES = ("weight_scale", "weight_scale_inv", "scale_inv", "scale", "qscale_weight")
_VECTORS = ("g_idx", "weight_g_idx", "weight_shape", "weight_scale_2", "weight_global_scale")
_OF_A_MATRIX = re.compile(r"weight|scale|zero|g_idx|blocks")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_WORD_BITS = 32


class Matrix(NamedTuple):
    name: str
    weight: Any
    """[E,N,K]: a tensor or QuantizedWeights."""
    scales: Tensor | None = None
    """[N,groups], if the codes are integers."""
    groups: Tensor | None = None
    """[K]: each column's group, with act-order."""


def is_plain(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def import_matrix(name: str, tensors: dict[str, Tensor], quantization: Quantization) -> Matrix:
    """`tensors` has neither the bias nor the input's scales. Only an unquantized weight may be a stack."""
    if unknown := [part for part in tensors if not _OF_A_MATRIX.search(part)]:
        raise ValueError(f"the block has {name}.{min(unknown)}, which Moiety does not know")
    weight = tensors.get("weight")
    if weight is not None and is_plain(weight):
        if others := {part: tensor for part, tensor in tensors.items() if part != "weight"}:
            _refuse(name, others, f"{_dtype(weight)} weights without that")
        return Matrix(name, weight)
    return _Importer(name, tensors, quantization).run()


def without_extra_axes(tensor: Tensor) -> Tensor:
    if tensor.ndim == 4 and tensor.shape[1::2] == (1, 1):  # ModelOpt's scales of blocks
        return tensor[:, 0, :, 0]
    while tensor.ndim > 2 and 1 in tensor.shape:
        tensor = tensor.squeeze(tensor.shape.index(1))
    return tensor


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _refuse(name: str, tensors: dict[str, Tensor], expected: str) -> NoReturn:
    listed = ", ".join(f"{part} of {_dtype(t)} {list(t.shape)}" for part, t in sorted(tensors.items()))
    refuse(f"{name} has {listed}", expected)


def _blocks(size: int, step: int) -> int:
    return -(-size // step)


def _repeated(value: int, bits: int) -> int:
    """An int32 whose every field holds it."""
    word = sum(value << shift for shift in range(0, _WORD_BITS, bits))
    return word - (word >> (_WORD_BITS - 1) << _WORD_BITS)


class _Importer:
    def __init__(self, name: str, tensors: dict[str, Tensor], quantization: Quantization) -> None:
        self._name, self._quantization, self._labels = name, quantization, quantization.labels
        self._all = {
            part: tensor.flatten() if part in _VECTORS else without_extra_axes(tensor)
            for part, tensor in tensors.items()
        }
        self._left = dict(self._all)

    def run(self) -> Matrix:
        if "qweight" in self._left:
            return self._gptq_or_awq()
        if "blocks" in self._left:
            return Matrix(self._name, self._call("from_mxfp4", self._take("blocks"), self._take("scales")))
        packed = "weight_packed" in self._left
        weight, scale = self._take("weight", "weight_packed"), self._take(*_SCALES)
        if weight.ndim != 2:
            raise ValueError(f"{self._name} must be a matrix, got {list(weight.shape)}")
        if weight.dtype in _FP8:
            return Matrix(self._name, self._fp8(weight, scale))
        if weight.itemsize == scale.itemsize == 1 and "fnuz" not in _dtype(weight):
            return Matrix(self._name, self._fp4(weight.view(torch.uint8), scale))
        if self._quantization.method == "quark" and weight.dtype in (torch.int8, torch.int32):
            return self._quark_integers(weight, scale)
        if weight.dtype == torch.int8 or (packed and weight.dtype == torch.int32):
            return self._integers(weight, scale)
        _refuse(self._name, self._all, "codes of FP8, FP4, INT8 or INT4, in the packings of its manual")

    def _take(self, *parts: str) -> Tensor:
        part = next((part for part in parts if part in self._left), None)
        if part is None:
            self._missing(parts[0], "its quantized weights need")
        return self._left.pop(part)

    def _missing(self, part: str, reason: str) -> NoReturn:
        raise ValueError(f"{self._name}.{part} is missing or empty, which {reason}")

    def _call(self, importer: str, *tensors: Tensor | None, **settings: Any) -> QuantizedWeights:
        if self._left:
            _refuse(self._name, self._left, "such weights without that")
        try:
            weights: QuantizedWeights = getattr(QuantizedWeights, importer)(*tensors, **settings)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self._name}: {error}") from None
        return weights

    def _group_sizes(self) -> list[int]:
        return [size for size in self._labels("group_size", "q_group_size") if type(size) is int and size > 0]

    def _group_size(self, columns: int, groups: int) -> int | None:
        """None leaves it to the importer, which refuses shapes that fit two sizes."""
        fitting = [size for size in self._group_sizes() if _blocks(columns, size) == groups]
        if len(fitting) > 1 and groups > 1:
            _refuse(self._name, self._all, f"scales that fit only one of the config's group sizes: {fitting}")
        return fitting[0] if len(fitting) == 1 else None

    def _drop_unused_companions(self) -> None:
        """Some exporters give floating-point codes a zero point of 0, or their shape."""
        self._left.pop("weight_shape", None)
        zeros = self._left.get("weight_zero_point")
        if zeros is not None and not zeros.float().any():
            del self._left["weight_zero_point"]

    def _fp8(self, weight: Tensor, scale: Tensor) -> QuantizedWeights:
        self._drop_unused_companions()
        if "inverse" in self._labels("weight_scale_semantics"):  # GPTQModel's divides, unlike DeepSeek's
            scale = scale.float().reciprocal()

        def grid(block: list[int]) -> list[int]:
            return [_blocks(size, step) for size, step in zip(weight.shape, block, strict=True)]

        def fits(block: list[int]) -> bool:
            """transformers drops an axis that has one block, and ModelOpt adds axes."""
            return [size for size in grid(block) if size != 1] == list(scale.squeeze().shape)

        labelled = self._labels("weight_block_size", "block_structure", "block_size")
        blocks = [block for block in labelled if is_block(block) and fits(block)]
        if len({tuple(map(min, block, weight.shape)) for block in blocks}) > 1:
            _refuse(self._name, self._all, f"scales that fit only one of the config's blocks: {blocks}")
        if scale.ndim == 2:
            blocks += filter(fits, ([rows, size] for size in self._group_sizes() for rows in (size, 1)))
        if blocks:
            return self._call("from_fp8", weight, scale.reshape(grid(blocks[0])), block=tuple(blocks[0]))
        if scale.numel() == 1 or scale.shape == (1, len(weight)):
            scale = scale.flatten()
        return self._call("from_fp8", weight, scale)

    def _fp4(self, weight: Tensor, scale: Tensor) -> QuantizedWeights:
        self._drop_unused_companions()
        if "weight_global_scale" in self._left:
            return self._call(
                "from_nvfp4", weight, scale, weight_global_scale=self._take("weight_global_scale")
            )
        if "weight_scale_2" in self._left or scale.dtype in _FP8:
            divides = self._quantization.method in ("compressed-tensors", "auto-round")
            parts = ("weight_global_scale",) * divides + ("weight_scale_2",)
            return self._call("from_nvfp4", weight, scale, self._take(*parts))
        return self._call("from_mxfp4", weight, scale)

    def _gptq_or_awq(self) -> Matrix:
        if self._quantization.method is None:
            _refuse(self._name, self._all, "packed integers that config.json describes")
        weight, scales = self._take("qweight"), torch.atleast_2d(self._take("scales"))
        if weight.ndim != 2 or weight.dtype != torch.int32:
            _refuse(self._name, self._all, "a qweight that is a matrix of int32")
        groups, rows = scales.shape[-2:]
        if self._quantization.method == "awq" or weight.shape[1] * 8 == rows:
            zeros = torch.atleast_2d(self._take("qzeros"))
            size = self._group_size(len(weight), groups)
            return Matrix(
                self._name, self._call("from_awq", weight, zeros, scales, group_size=size), scales.T
            )

        order = self._left.pop("g_idx", None)
        if order is None and self._labels("desc_act") == [True] and groups > 1:
            self._missing("g_idx", "desc_act needs")
        zeros, bits = self._gptq_zeros(groups, rows)
        imported = self._call(
            "from_gptq",
            *(weight, zeros, scales, order),
            version=self._gptq_version(),
            symmetric=self._is_symmetric(zeros, bits),
            bits=bits,
            group_size=self._group_size(len(weight) * _WORD_BITS // bits, groups),
        )
        return Matrix(self._name, imported, scales.T, order)

    def _gptq_zeros(self, groups: int, rows: int) -> tuple[Tensor, int]:
        """And the bits, which their shape gives. Symmetric weights need not have any."""
        labelled = self._labels("bits")
        if "qzeros" not in self._left and self._labels("sym") == [True] and labelled in ([4], [8]):
            bits = labelled[0]
            shape = (groups, _blocks(rows * bits, _WORD_BITS))
            return torch.full(shape, _repeated(1 << (bits - 1), bits), dtype=torch.int32), bits
        zeros = torch.atleast_2d(self._take("qzeros"))
        words = zeros.shape[-1]
        fitting = [bits for bits in (4, 8) if words == _blocks(rows * bits, _WORD_BITS)]
        if not fitting:
            refuse(f"{self._name}.qzeros has {words * _WORD_BITS / rows:g} bits for each row", "4 or 8")
        return zeros, fitting[0]

    def _is_symmetric(self, zeros: Tensor, bits: int) -> bool:
        """Whether every zero point is the middle code in either version. Exporters mislabel the version."""
        middle = 1 << (bits - 1)
        is_uniform = any(bool((zeros == _repeated(stored, bits)).all()) for stored in (middle - 1, middle))
        return is_uniform and self._labels("sym") != [False]

    def _gptq_version(self) -> int:
        get = self._quantization.settings.get
        if self._quantization.method == "auto-round":
            packing = str(get("packing_format") or get("backend"))
            return 2 if packing == "auto_round" or "gptqmodel" in packing else 1
        return 2 if "gptq_v2" in str([get("checkpoint_format"), get("format")]).lower() else 1

    def _integers(self, weight: Tensor, scale: Tensor) -> Matrix:
        """As compressed-tensors has them."""
        shape, zeros, order = (
            self._left.pop(part, None) for part in ("weight_shape", "weight_zero_point", "weight_g_idx")
        )
        if zeros is None and self._labels("symmetric") == [False]:
            self._missing("weight_zero_point", "asymmetric weights need")
        labelled = [bits for bits in self._labels("num_bits") if type(bits) is int and bits > 0]
        rows, columns = weight.shape
        bits = None
        if weight.dtype == torch.int8:
            bits = 4 if labelled == [4] and weight.min() >= -8 and weight.max() < 8 else 8
        elif shape is not None:
            columns = int(shape[-1])
        elif labelled in ([4], [8]):
            columns = columns * _WORD_BITS // labelled[0]
            shape = torch.tensor([rows, columns])
        else:
            self._missing("weight_shape", "packed integers need")
        if scale.numel() in (1, rows):
            scale = scale.reshape(-1, 1).expand(rows, 1)
            if zeros is not None and zeros.dtype == torch.int8 and zeros.numel() in (1, rows):
                zeros = zeros.reshape(-1, 1).expand(rows, 1)
        if order is None and self._labels("actorder") in (["group"], [True]) and scale.shape[-1] > 1:
            self._missing("weight_g_idx", "act-order needs")
        if zeros is not None and zeros.dtype == torch.int8 and not zeros.any():
            zeros = None  # which takes a faster kernel
        size = self._group_size(columns, scale.shape[-1])
        imported = self._call(
            "from_compressed_tensors", weight, scale, shape, zeros, order, bits=bits, group_size=size
        )
        return Matrix(self._name, imported, scale, order)

    def _quark_integers(self, weight: Tensor, scale: Tensor) -> Matrix:
        """Quark transposes what it quantizes in groups. It packs 4 bits as AWQ does, but may sign them."""
        zeros = self._left.pop("weight_zero_point", None)
        if zeros is not None and zeros.is_floating_point():
            _refuse(self._name, {"weight_zero_point": zeros}, "Quark's integer zero points")
        if weight.dtype == torch.int8:
            if zeros is not None:
                self._left["weight_zero_point"] = zeros.t().to(torch.int8)
            return self._integers(weight.T, scale.T) if scale.ndim == 2 else self._integers(weight, scale)
        kinds = [kind for kind in self._labels("dtype") if kind in ("int4", "uint4")]
        if len(kinds) != 1 or scale.ndim != 2 or "order" in self._labels("pack_method"):
            _refuse(self._name, self._all, "Quark's int4 or uint4 in groups, with the pack_method reorder")
        if zeros is None:
            if kinds == ["uint4"]:
                self._missing("weight_zero_point", "unsigned weights need")
            zeros = weight.new_zeros(len(scale), weight.shape[1])
        if kinds == ["int4"]:
            weight, zeros = weight ^ _repeated(8, 4), zeros ^ _repeated(8, 4)  # adds 8 to each
        size = self._group_size(len(weight), len(scale))
        return Matrix(self._name, self._call("from_awq", weight, zeros, scale, group_size=size), scale.T)
