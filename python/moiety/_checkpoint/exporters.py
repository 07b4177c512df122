"""From QuantizedWeights to the tensors that a checkpoint holds for them. No value changes."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from moiety._quantized import QuantizedWeights

_FP8_INPUTS = {"type": "float", "num_bits": 8, "symmetric": True}


class Exported(NamedTuple):
    tensors: dict[str, Tensor]
    """By their names within a matrix's module. The first axis of each is the experts'."""
    scheme: dict[str, Any]
    """As in the `config_groups` of compressed-tensors, with no targets."""


def needs_modelopt(w: QuantizedWeights) -> bool:
    """Its global scale multiplies. compressed-tensors' divides, and a reciprocal would be rounded."""
    return w.format == "nvfp4" and _fields(w).get("global_scales") != "divide"


def export(w: QuantizedWeights, input_scales: Tensor | None) -> Exported:
    """One matrix of each expert, as compressed-tensors stores it, or as ModelOpt stores NVFP4."""
    stored = _Stored(w.cpu())
    if stored.fields["codes"] == "e5m2":
        stored.refuse("codes of e5m2")
    if w.format.startswith("fp8"):
        return _fp8(stored, input_scales)
    if input_scales is not None:
        stored.refuse("static input scales for them")
    if w.format.startswith("int"):
        return _integers(stored)
    return _nvfp4(stored) if w.format == "nvfp4" else _microscaled(stored)


def _fields(w: QuantizedWeights) -> dict[str, str]:
    return dict(field.split("=") for field in w.layout.text.split())


class _Stored:
    """Weights on the CPU, whose arrays are those of Moiety's own file."""

    def __init__(self, w: QuantizedWeights) -> None:
        self.weights, self.fields = w, _fields(w)
        self.arrays: dict[str, Tensor] = w.tensors()
        self.experts, self.rows, self.columns = w.shape

    def refuse(self, what: str) -> NoReturn:
        raise ValueError(f"cannot save {self.weights}, since no standard checkpoint holds {what}")

    def bytes_of(self, name: str) -> Tensor:
        return self.arrays[name].view(torch.uint8)

    def by_row(self, array: Tensor) -> Tensor:
        """[E,N,groups], from an array like the scales."""
        return array.repeat_interleave(self.weights.block[0], 1)[:, : self.rows]

    def of_matrix(self, name: str) -> Tensor:
        """[E,columns], from an array that each run of rows may have for itself."""
        array = self.arrays[name]
        if (array != array[:, :1]).any():
            self.refuse(f"{name} that differ between the rows of a matrix")
        return array[:, 0]

    def require_block(self, columns: int) -> None:
        if self.weights.block != (1, min(columns, self.columns)):
            self.refuse("such blocks")
        if self.columns % 2 and self.fields["codes"] == "e2m1":
            self.refuse("FP4 with an odd number of columns")


def _scheme(format: str, kind: str, bits: int, inputs: object = None, **weights: Any) -> dict[str, Any]:
    weights = {"type": kind, "num_bits": bits, "symmetric": True, "dynamic": False} | weights
    return {"format": format, "weights": weights, "input_activations": inputs}


def _words(packed: Tensor) -> Tensor:
    """int32, from bytes along the last axis."""
    return pad(packed, (0, -packed.shape[-1] % 4)).flatten().view(torch.int32).view(*packed.shape[:-1], -1)


def _integers(stored: _Stored) -> Exported:
    """Its codes and zero points are stored unsigned, with half their range added."""
    bits, is_signed = int(stored.weights.format[-1]), stored.fields["codes"].startswith("int")
    half, scales = 1 << (bits - 1), stored.by_row(stored.arrays["scales"])
    tensors = {
        "weight_packed": _words(stored.bytes_of("codes") ^ is_signed * (0x88 if bits == 4 else 0x80)),
        "weight_scale": scales,
        "weight_shape": torch.tensor([stored.rows, stored.columns]).expand(stored.experts, -1),
    }
    zeros = stored.arrays.get("zeros")
    is_symmetric = is_signed and zeros is None
    if not is_symmetric:
        points = torch.zeros(scales.shape, dtype=torch.int16) if zeros is None else stored.by_row(zeros)
        points = points + is_signed * half
        if points.is_floating_point() or points.min() < 0 or points.max() >= 2 * half:
            stored.refuse("zeros that are not among the codes")
        along_rows = points.mT.to(torch.uint8)
        if bits == 4:
            along_rows = pad(along_rows, (0, stored.rows % 2))
            along_rows = along_rows[..., ::2] | along_rows[..., 1::2] << 4
        tensors["weight_zero_point"] = _words(along_rows).mT

    size, groups = stored.weights.block[1], scales.shape[2]
    grouping: dict[str, Any] = {"strategy": "group", "group_size": size}
    if "groups" in stored.arrays:
        tensors["weight_g_idx"] = stored.of_matrix("groups")
        grouping |= {"group_size": -(-stored.columns // groups), "actorder": "group"}
    elif groups == 1 and stored.fields.get("block_columns") != str(size):
        grouping = {"strategy": "channel"}
    return Exported(tensors, _scheme("pack-quantized", "int", bits, symmetric=is_symmetric, **grouping))


def _fp8(stored: _Stored, input_scales: Tensor | None) -> Exported:
    """vLLM takes one scale for a whole matrix only with a static one for its input, so others go by row."""
    scales = stored.arrays["scales"]
    if stored.fields["scales"] == "e8m0":
        scales = scales.view(torch.float8_e8m0fnu).float()
    weights: dict[str, Any]
    inputs: dict[str, Any] = {"strategy": "token", "dynamic": True}
    if stored.weights.format == "fp8_block" or scales.shape[2] > 1:
        block = [
            int(size) if (size := stored.fields.get(name, str(clipped))).isdecimal() else clipped
            for name, clipped in zip(("block_rows", "block_columns"), stored.weights.block, strict=True)
        ]
        # A reader tells the schemes apart by the scales' shapes. With powers of two, those are unambiguous.
        block[0] &= -block[0]
        weights = {"strategy": "block", "block_structure": block}
        scales = stored.by_row(scales)[:, :: block[0]]
        inputs |= {"strategy": "group", "group_size": block[1]}
    elif input_scales is not None and scales.shape[1] == 1:
        weights, scales = {"strategy": "tensor"}, scales[:, 0]
    else:
        weights, scales = {"strategy": "channel"}, stored.by_row(scales)

    tensors = {"weight": stored.arrays["codes"], "weight_scale": scales}
    if input_scales is not None:
        tensors["input_scale"] = input_scales.float().reshape(stored.experts, 1)
        inputs = {"strategy": "tensor", "dynamic": False}
    return Exported(tensors, _scheme("float-quantized", "float", 8, _FP8_INPUTS | inputs, **weights))


def _microscaled(stored: _Stored) -> Exported:
    stored.require_block(32)
    grouping = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    scales = {"weight_scale": stored.bytes_of("scales")}
    if stored.weights.format == "mxfp4":
        scheme = _scheme("mxfp4-pack-quantized", "float", 4, None, **grouping)
        return Exported({"weight_packed": stored.bytes_of("codes")} | scales, scheme)
    scheme = _scheme("mxfp8-quantized", "float", 8, None, **grouping)
    return Exported({"weight": stored.arrays["codes"]} | scales, scheme)


def _nvfp4(stored: _Stored) -> Exported:
    stored.require_block(16)
    codes, factors = stored.bytes_of("codes"), stored.of_matrix("global_scales")
    if needs_modelopt(stored.weights):
        tensors = {"weight": codes, "weight_scale_2": factors[:, 0]}
    else:
        tensors = {"weight_packed": codes, "weight_global_scale": factors}
    grouping = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
    scheme = _scheme("nvfp4-pack-quantized", "float", 4, None, **grouping)
    return Exported(tensors | {"weight_scale": stored.arrays["scales"]}, scheme)
