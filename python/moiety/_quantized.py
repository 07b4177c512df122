"""Quantized expert weights. Their formats, checks and files are the C library's."""

import operator
import os
import pathlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from moiety import _native
from moiety._activation import Activation, rows_per_column
from moiety._arrays.library import LIBRARIES, Array, Library, named_library, usual_library
from moiety._files import Path
from moiety._shard import Rank, slice_experts, slice_width

Arrays = Array | Sequence[Array]
"""Stacked along a first axis of experts, a list with one array for each, or those of a single expert."""
CUT = 32
"""Shards are cut at multiples of it, which keeps the blocks of the MX formats whole."""


class QuantizedWeights:
    """[E,N,K] weights in one of the formats of `quantize`. They are immutable, and own their memory.

    Attributes:
        format: Its name.
        device: "cpu" or "cuda:N".
        shape: (E, N, K).
        block: The rows and columns under one scale. The columns are 0 where each names its own group.
        nbytes: The memory that they take.
    """

    def __init__(self, quantized: _native.Quantized, library: Library) -> None:
        """Use `quantize`, `load` or an importer."""
        self._quantized, self._library = quantized, library
        self.format, self.device, self.shape, self.block, self.nbytes = quantized.describe()
        if sys.modules.get("torch"):
            _ = self._ticket  # torch.compile can read one, but not make one

    @cached_property
    def _ticket(self) -> tuple[Any, Any]:
        """What stands for these weights among a torch operator's arguments."""
        from moiety._torch import tickets

        twin = object.__new__(QuantizedWeights)
        vars(twin).update(vars(self))
        return tickets.issue(twin)

    @staticmethod
    def from_fp8(
        weight: Arrays, scale: Arrays | float, *, block: tuple[int, int] | None = None
    ) -> "QuantizedWeights":
        """weight [N,K] of e4m3 or e5m2, times a scale: DeepSeek's `weight_scale_inv` too is multiplied.

        The scale's shape gives its meaning: one value; [2] for a gate and an up half; [N] or [N,1]; blocks of
        128 by 128, or of `block`; or e8m0 for every 32 columns. Join a gate and an up with `concatenate`:
        stacking their block scales is right only if their rows are whole blocks.
        """
        return _imported("fp8", {"weight": weight, "scale": scale}, block=_pair("from_fp8", block))

    @staticmethod
    def from_gptq(
        qweight: Arrays,
        qzeros: Arrays,
        scales: Arrays,
        g_idx: Arrays | None = None,
        *,
        version: int = 1,
        bits: int | None = None,
        group_size: int | None = None,
    ) -> "QuantizedWeights":
        """4 or 8 bits, with or without act-order. `version` is 2 if the checkpoint's format is gptq_v2."""
        if version not in (1, 2):
            raise ValueError(f"from_gptq: version must be 1 or 2, got {version!r}")
        tensors = {"qweight": qweight, "scales": scales, "qzeros": qzeros, "g_idx": g_idx}
        return _imported("gptq" if version == 1 else "gptq_v2", tensors, bits, (None, group_size))

    @staticmethod
    def from_awq(
        qweight: Arrays, qzeros: Arrays, scales: Arrays, *, group_size: int | None = None
    ) -> "QuantizedWeights":
        """AWQ's GEMM packing."""
        tensors = {"qweight": qweight, "scales": scales, "qzeros": qzeros}
        return _imported("awq", tensors, block=(None, group_size))

    @staticmethod
    def from_compressed_tensors(
        weight_packed: Arrays,
        weight_scale: Arrays,
        weight_shape: Arrays | None = None,
        weight_zero_point: Arrays | None = None,
        weight_g_idx: Arrays | None = None,
        weight_global_scale: Arrays | None = None,
        *,
        bits: int | None = None,
        group_size: int | None = None,
        block: tuple[int, int] | None = None,
    ) -> "QuantizedWeights":
        """INT4, INT8, FP8, MXFP8, MXFP4 or NVFP4. Give an unpacked `weight` as `weight_packed`."""
        tensors = {
            "weight_packed": weight_packed,
            "weight_scale": weight_scale,
            "weight_zero_point": weight_zero_point,
            "weight_g_idx": weight_g_idx,
            "weight_global_scale": weight_global_scale,
            "weight_shape": weight_shape,
        }
        blocks = (None, group_size) if block is None else _pair("from_compressed_tensors", block)
        return _imported("compressed_tensors", tensors, bits, blocks)

    @staticmethod
    def from_mxfp4(blocks: Arrays, scales: Arrays) -> "QuantizedWeights":
        """Bytes [N,K/32,16], as gpt-oss has them, or [N,K/2]; and e8m0 bytes [N,K/32]."""

        def one(blocks: Any, scales: Any) -> QuantizedWeights:
            if getattr(blocks, "ndim", 0) == getattr(scales, "ndim", 0) + 1 > 2:
                blocks = blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1])
            return _imported("mxfp4", {"blocks": blocks, "scales": scales})

        return _by_expert("from_mxfp4", one, {"blocks": blocks, "scales": scales})

    @staticmethod
    def from_nvfp4(
        weight: Arrays,
        weight_scale: Arrays,
        weight_scale_2: Arrays | None = None,
        *,
        weight_global_scale: Arrays | None = None,
    ) -> "QuantizedWeights":
        """Give ModelOpt's `weight_scale_2`, which multiplies, or compressed-tensors' divisor."""
        if (weight_scale_2 is None) == (weight_global_scale is None):
            raise ValueError("from_nvfp4: expected exactly one of weight_scale_2 and weight_global_scale")
        divides = weight_scale_2 is None
        tensors: dict[str, Any] = {
            "weight": weight,
            "weight_scale": weight_scale,
            "zeros": None,
            "groups": None,
        }
        tensors |= (
            {"weight_global_scale": weight_global_scale} if divides else {"weight_scale_2": weight_scale_2}
        )
        return _imported("nvfp4", tensors, global_divides=divides)

    @staticmethod
    def from_integers(
        q: Arrays,
        scales: Arrays,
        zeros: Arrays | None = None,
        *,
        bits: int = 8,
        group_size: int | None = None,
    ) -> "QuantizedWeights":
        """`q * scale + zero`. q is [N,K] int8 or uint8, unpacked; the others are [N,groups] or [N]."""
        return _imported("integers", {"q": q, "scales": scales, "zeros": zeros}, bits, (None, group_size))

    @staticmethod
    def concatenate(parts: Sequence["QuantizedWeights"], axis: int = 0) -> "QuantizedWeights":
        """Along the experts, or with `axis` 1 along the rows. Each part keeps its own scales."""
        parts = tuple(parts)
        return QuantizedWeights(_native.concatenate(parts, axis), parts[0]._library)

    @staticmethod
    def load(path: Path, device: object = "cpu") -> "QuantizedWeights":
        """What `save` wrote."""
        return QuantizedWeights(_native.load(os.fsencode(path)), usual_library()).to(device)

    def save(self, path: Path) -> None:
        """As one versioned safetensors file, which is replaced atomically."""
        self._quantized.save(os.fsencode(path))

    def to(self, device: object) -> "QuantizedWeights":
        """On "cpu", "cuda", "cuda:N" or a torch device."""
        name = str(device)
        if name == "cuda":
            name = f"cuda:{self._library.current_gpu()}"
        return QuantizedWeights(self._library.with_memory(lambda: self._quantized.to(name)), self._library)

    def dequantize(self, dtype: object = "float32") -> Any:
        """[E,N,K] on their device, in the array library that they came from."""
        like = self._library.prototype(self.device)
        return _native.dequantize.call(LIBRARIES[type(like)], (like, self, dtype), None)

    def shard(self, axis: int, rank: Rank, activation: str | Activation | None = None) -> "QuantizedWeights":
        """A rank's share of the experts (axis 0), of w1's rows (1) or of w2's columns (2).

        Axis 1 needs the activation, which says whether the rows are gates and ups, and in what order.
        """
        if axis == 0:
            return self[slice_experts(len(self), rank)]
        if axis == 2:
            return self[:, :, slice_width(self.shape[2], rank, multiple=CUT).columns]
        if axis != 1:
            raise ValueError(f"shard: axis must be 0, 1 or 2, got {axis!r}")
        if activation is None:
            raise ValueError('shard: axis 1 needs an activation, such as "swiglu" or "identity"')
        width, odd = divmod(self.shape[1], rows_per_column(activation))
        if odd:
            raise ValueError(f"shard: a gated activation needs an even number of rows, got {self.shape[1]}")
        return self[:, slice_width(width, rank, activation, multiple=CUT).rows]

    def __getitem__(self, index: Any) -> "QuantizedWeights":
        """A copy with all three axes. Experts and rows may be chosen by lists; columns must be one run."""
        keys = list(index) if isinstance(index, tuple) else [index]
        at = next((place for place, key in enumerate(keys) if key is ...), len(keys))
        keys[at : at + 1] = [slice(None)] * (3 - len(keys) + (at < len(keys)))
        if len(keys) != 3:
            raise IndexError(f"QuantizedWeights have 3 axes, got {len(keys)} indices")
        experts, rows, columns = map(_chosen, keys, self.shape)
        first = columns[0] if columns else 0
        if list(columns) != list(range(first, first + len(columns))):
            raise IndexError(f"the columns of QuantizedWeights must be one ascending run, got {keys[2]!r}")
        return QuantizedWeights(
            self._quantized.select(experts, rows, (first, first + len(columns))), self._library
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return (
            f"QuantizedWeights({self.format}, shape={self.shape}, block={self.block}, device={self.device})"
        )

    def __deepcopy__(self, memo: object) -> "QuantizedWeights":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "weights")
            self.save(path)
            return _unpickled, (path.read_bytes(), self.device, self._library.name)


def _unpickled(saved: bytes, device: str, library: str | None = None) -> QuantizedWeights:
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "weights")
        path.write_bytes(saved)
        return QuantizedWeights(_native.load(os.fsencode(path)), named_library(library)).to(device)


def _chosen(key: Any, extent: int) -> Sequence[int]:
    every = range(extent)
    if isinstance(key, slice):
        return every[key]
    key = key.tolist() if hasattr(key, "tolist") else key
    indices = key if isinstance(key, Sequence) else [key]
    if any(isinstance(index, bool) or not -extent <= operator.index(index) < extent for index in indices):
        raise IndexError(f"QuantizedWeights: expected indices into an axis of {extent}, got {key!r}")
    return [every[index] for index in indices]


def _pair(operation: str, block: tuple[int, int] | None) -> tuple[int | None, int | None]:
    if block is not None and not (isinstance(block, Sequence) and len(block) == 2):
        raise TypeError(f"{operation}: block must be a pair (rows, columns), got {block!r}")
    return block or (None, None)


def _by_expert(
    operation: str, make: Callable[..., QuantizedWeights], tensors: dict[str, Any]
) -> QuantizedWeights:
    """`make(*tensors)`; or if the first is a list, the results for each of its experts, stacked."""
    first = next(iter(tensors.values()))
    if not isinstance(first, list | tuple):
        return make(*tensors.values())
    for name, value in tensors.items():
        if value is not None and not (isinstance(value, list | tuple) and len(value) == len(first) > 0):
            raise ValueError(
                f"{operation}: {name} must be a list with an array for each expert, of 1 or more"
            )
    columns = ([None] * len(first) if value is None else value for value in tensors.values())
    parts: list[QuantizedWeights] = []
    try:
        for arrays in zip(*columns, strict=True):
            parts.append(make(*arrays))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error} (in element {len(parts)} of the list)") from None
    return QuantizedWeights.concatenate(parts)


def _imported(
    kind: str,
    tensors: dict[str, Any],
    bits: int | None = None,
    block: tuple[int | None, int | None] = (None, None),
    global_divides: bool = False,
) -> QuantizedWeights:
    """`tensors` are in the order of moiety_checkpoint."""
    operation = "from_" + kind.removesuffix("_v2")

    def one(*arrays: Any) -> QuantizedWeights:
        library, named = LIBRARIES[type(arrays[0])], list(zip(tensors, arrays, strict=True))
        made = library.with_memory(
            lambda: _native.import_checkpoint(library, operation, kind, named, global_divides, bits, *block)
        )
        return QuantizedWeights(made, library)

    return _by_expert(operation, one, tensors)


def quantize(
    w: Arrays, format: str, *, group_size: int | None = None, zero_points: bool = False
) -> QuantizedWeights:
    """Round finite weights to nearest, on their own device. Every device gives the same result.

    Args:
        w: [E,N,K] bfloat16, float16 or float32; or a list of E matrices, or one.
        format: fp8 (a scale for each expert), fp8_channel, fp8_block, int8, int4, mxfp8, mxfp4 or nvfp4.
        group_size: The columns under one scale, or -1 for whole rows. By default -1 for int8, 128 for int4.
        zero_points: Give each group of int8 or int4 one.
    """

    def one(array: Any) -> QuantizedWeights:
        library = LIBRARIES[type(array)]
        made = library.with_memory(lambda: _native.quantize(library, array, format, group_size, zero_points))
        return QuantizedWeights(made, library)

    return _by_expert("quantize", one, {"w": w})
