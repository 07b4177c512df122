"""Quantized expert weights. Their formats, checks and files are the C library's."""

import contextlib
import copy
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsIndex

from moiety import _dispatch, _native, _pickles
from moiety._activation import Activation, rows_per_column
from moiety._arrays.library import LIBRARIES, Array, Library, named_library, usual_library
from moiety._files import Path
from moiety._layout import QuantizedLayout, layout_named
from moiety._quantized_arguments import block_options, chosen_indices, experts_listed, one_by_one
from moiety._shard import Rank, slice_experts, slice_width
from moiety._storage import STORAGES, Pool, storage_for, storage_of

Arrays = Array | Sequence[Array]
"""Stacked along a first axis of experts, a list with one array for each, or those of a single expert."""
CUT = 32
"""Shards are cut at multiples of it, which keeps the blocks of the MX formats whole."""


_dispatch.define("dequantize", ("like", "w", "dtype"))


class QuantizedWeights:
    """[E,N,K] weights in one of the formats of `quantize`, held in a few arrays of the caller's library.

    Attributes:
        format: Its name.
        device: "cpu" or "cuda:N".
        shape: (E, N, K).
        block: The rows and columns under one scale. The columns are 0 where each names its own group.
        nbytes: The memory that they take.
        layout: How they lie in their arrays.
    """

    _viewed: "tuple[QuantizedWeights, int] | None" = None  # of a run of experts: the whole, and its first
    _in_torch = False  # the arrays are tensors, which a graph can take
    _is_lent = False  # the arrays are the caller's, who may write to them with this object gone

    def __init__(self, quantized: _native.Quantized, library: Library, arrays: Sequence[Any]) -> None:
        """Use `quantize`, `load`, `from_tensors` or an importer.

        `arrays` have the bytes of the layout's, in any shape and dtype. The driver's memory has none.
        """
        self._quantized, self._library, self._arrays = quantized, library, tuple(arrays)
        text, self.device, self.block, self.nbytes = quantized.describe()
        self.layout = layout_named(text)
        self.format, self.shape = self.layout.format, self.layout.shape
        self._tensors = {}
        for (name, (shape, dtype)), array in zip(self.layout.arrays.items(), arrays, strict=False):
            storage = storage_of(name, array)
            self._in_torch = storage is STORAGES["torch"]
            self._tensors[name] = view = storage.typed(array, shape, dtype)
            for watched in (array,) if view is array else (array, view):
                if address := storage.address(watched):
                    quantized.watch(name, address)

    @staticmethod
    def from_tensors(
        layout: QuantizedLayout | str, tensors: Mapping[str, Array] | Sequence[Array]
    ) -> "QuantizedWeights":
        """Over contiguous arrays like those of `tensors()`, by name or in that order. Nothing is copied."""
        layout = layout if isinstance(layout, QuantizedLayout) else layout_named(layout)
        names = list(layout.arrays)
        if isinstance(tensors, Mapping):
            if set(tensors) != set(names):
                raise ValueError(f"from_tensors: tensors has {list(tensors)}; expected {names}")
            tensors = [tensors[name] for name in names]
        if not isinstance(tensors, list | tuple) or len(tensors) != len(names):
            raise ValueError(f"from_tensors: tensors must be a dict or a list of the arrays {names}")
        named = dict(zip(names, tensors, strict=True))
        library = _lender("from_tensors", named)
        return _borrowing(_native.from_tensors(library, layout.text, named), library, tensors, lent=True)

    @staticmethod
    def from_fp8(
        weight: Arrays, scale: Arrays | float, *, block: tuple[int, int] | None = None, copy: bool = True
    ) -> "QuantizedWeights":
        """weight [N,K] of e4m3 or e5m2, times a scale: DeepSeek's `weight_scale_inv` too is multiplied.

        The scale's shape gives its meaning: one value; [2] for a gate and an up half; [N] or [N,1]; blocks of
        128 by 128, or of `block`; or e8m0 for every 32 columns. Join a gate and an up with `concatenate`:
        stacking their block scales is right only if their rows are whole blocks.

        With `copy=False` both arrays are read where they are, so later writes to them are seen. They must be
        contiguous and on one device, and each expert needs its own scales.
        """
        tensors, options = {"weight": weight, "scale": scale}, block_options("from_fp8", block)
        if copy:
            return _imported("fp8", tensors, **options)
        for name, value in tensors.items():
            if isinstance(value, list | tuple | int | float):
                raise ValueError(
                    f"from_fp8: {name} must be one array to be read in place, got {type(value).__name__}"
                )
        library = _lender("from_fp8", tensors)
        made = _native.import_checkpoint(None, library, "from_fp8", "fp8", list(tensors.items()), 0, options)
        return _borrowing(made, library, [weight, scale], lent=True)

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
        symmetric: bool | None = None,
        act_order: bool = False,
    ) -> "QuantizedWeights":
        """4 or 8 bits, with or without act-order.

        Args:
            version: 2 if the checkpoint's format is gptq_v2.
            symmetric: The config's `sym`. If true, the zero points are checked and not kept, which is faster.
            act_order: Keep `g_idx` even if its groups are runs of columns, so that `copy_` can bring others.
        """
        if version not in (1, 2):
            raise ValueError(f"from_gptq: version must be 1 or 2, got {version!r}")
        tensors = {"qweight": qweight, "scales": scales, "qzeros": qzeros, "g_idx": g_idx}
        return _imported(
            "gptq" if version == 1 else "gptq_v2",
            tensors,
            bits=bits,
            block_columns=group_size,
            symmetric=symmetric,
            act_order=act_order,
        )

    @staticmethod
    def from_awq(
        qweight: Arrays, qzeros: Arrays, scales: Arrays, *, group_size: int | None = None
    ) -> "QuantizedWeights":
        """AWQ's GEMM packing."""
        tensors = {"qweight": qweight, "scales": scales, "qzeros": qzeros}
        return _imported("awq", tensors, block_columns=group_size)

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
        blocks = block_options("from_compressed_tensors", block) or {"block_columns": group_size}
        return _imported("compressed_tensors", tensors, bits=bits, **blocks)

    @staticmethod
    def from_mxfp4(blocks: Arrays, scales: Arrays) -> "QuantizedWeights":
        """Bytes [N,K/32,16], as gpt-oss has them, or [N,K/2]; and e8m0 bytes [N,K/32]."""

        def as_rows(blocks: Any, scales: Any) -> Any:
            if getattr(blocks, "ndim", 0) == getattr(scales, "ndim", 0) + 1 > 2:
                return blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1])
            return blocks

        if experts_listed("from_mxfp4", {"blocks": blocks, "scales": scales}):
            return _imported("mxfp4", {"blocks": list(map(as_rows, blocks, scales)), "scales": scales})  # type: ignore[arg-type]
        return _imported("mxfp4", {"blocks": as_rows(blocks, scales), "scales": scales})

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
        return _imported(
            "integers", {"q": q, "scales": scales, "zeros": zeros}, bits=bits, block_columns=group_size
        )

    @staticmethod
    def concatenate(parts: Sequence["QuantizedWeights"], axis: int = 0) -> "QuantizedWeights":
        """Along the experts, or with `axis` 1 along the rows. Each part keeps its own scales."""
        parts = tuple(parts)
        first = parts[0] if parts and isinstance(parts[0], QuantizedWeights) else None
        pool = Pool(first._library, first.device) if first is not None else Pool(usual_library())
        return _made(pool, _native.concatenate, parts, axis)

    @staticmethod
    def load(path: Path, device: object = "cpu") -> "QuantizedWeights":
        """What `save` wrote."""
        return _made(Pool(usual_library()), _native.load, _encoded(path)).to(device)

    def save(self, path: Path) -> None:
        """As one versioned safetensors file, which is replaced atomically."""
        self.cpu()._quantized.save(_encoded(path))  # the copy waits for the current stream

    def tensors(self) -> dict[str, Any]:
        """Views of all the memory that holds the weights, as it lies. Each starts with an axis of experts."""
        if not self._tensors:
            raise TypeError(
                f"tensors: {self._library.name} has no writable arrays on a GPU; use torch or CuPy"
            )
        return dict(self._tensors)

    def copy_(self, source: "QuantizedWeights | Arrays") -> "QuantizedWeights":
        """New values at the same addresses, on the current stream. After a refusal the old ones are intact.

        Args:
            source: QuantizedWeights of this shape whose values this layout can hold; on this device, the host
                does not wait for them. Or finite floats, which are rounded to this layout.
        """
        storages = [storage_of(name, array) for name, array in self._tensors.items()]
        if not all(storage.is_writable(array) for storage, array in zip(storages, self._arrays, strict=True)):
            raise ValueError("copy_: the weights lie in read-only arrays; expected writable ones")
        pool = Pool(self._library, self.device)
        if isinstance(source, list | tuple):
            source = self._like(source)
        if isinstance(source, QuantizedWeights):
            pool.run(
                self._quantized.copy, (source if source.device == self.device else source.cpu())._quantized
            )
        else:
            like = self._library.prototype(self.device)
            pool.run(self._quantized.quantize_from, LIBRARIES[type(like)], like, source)
        for storage, array in zip(storages, self._arrays, strict=True):
            storage.mark_written(array)
        return self

    def _like(self, matrices: Sequence[Any]) -> "QuantizedWeights":
        if len(matrices) != len(self):
            raise ValueError(f"copy_: source has {len(matrices)} matrices; expected {len(self)}")
        staged = self.clone()
        for expert, matrix in enumerate(matrices):
            staged._view(expert, expert + 1).copy_(matrix)
        return staged

    def to(self, device: object) -> "QuantizedWeights":
        """A copy on "cpu", "cuda", "cuda:N" or a torch device; or themselves, if they are there."""
        name = str(device)
        if name == "cuda":
            name = f"cuda:{self._library.current_gpu()}"
        if name in (self.device, f"{self.device}:0"):
            return self
        source = self if name.startswith("cpu") else self.cpu()  # each GPU has a current stream of its own
        return _made(
            Pool(self._library, name if source.device == "cpu" else source.device), source._quantized.to, name
        )

    def cpu(self) -> "QuantizedWeights":
        return self.to("cpu")

    def cuda(self, device: object = None) -> "QuantizedWeights":
        """On the current GPU, or on the one with that index or name."""
        return self.to("cuda" if device is None else f"cuda:{device}" if isinstance(device, int) else device)

    def contiguous(self) -> "QuantizedWeights":
        """Themselves: their arrays always are."""
        return self

    def clone(self) -> "QuantizedWeights":
        """A copy in memory of its own."""
        return self[:]

    def dequantize(self, dtype: object = "float32") -> Any:
        """[E,N,K] on their device, in the array library that they came from."""
        like = self._library.prototype(self.device)
        return _dispatch.call("dequantize", (like, self, dtype))

    def shard(self, axis: int, rank: Rank, activation: str | Activation | None = None) -> "QuantizedWeights":
        """A rank's share of the experts (axis 0), of w1's rows (1) or of w2's columns (2).

        Axis 1 needs the activation, which says whether the rows are gates and ups, and in what order.
        A share of the experts is a view of these weights' memory. The others are copies.
        """
        if axis == 0:
            experts = slice_experts(len(self), rank)
            return self._view(experts.start, experts.stop)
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

    def _view(self, first: int, end: int) -> "QuantizedWeights":
        if first == end:
            return self[:0]
        arrays = [array[first:end] for array in self._tensors.values()]
        view = QuantizedWeights(self._quantized.view(first, end), self._library, arrays)
        whole, before = self._viewed or (self, 0)
        view._viewed = whole, before + first
        return view

    def __getitem__(self, index: Any) -> "QuantizedWeights":
        """A copy with all three axes. Experts and rows may be chosen by lists; columns must be one run."""
        keys = list(index) if isinstance(index, tuple) else [index]
        at = next((place for place, key in enumerate(keys) if key is ...), len(keys))
        keys[at : at + 1] = [slice(None)] * (3 - len(keys) + (at < len(keys)))
        if len(keys) != 3:
            raise IndexError(f"QuantizedWeights have 3 axes, got {len(keys)} indices")
        experts, rows, columns = map(chosen_indices, keys, self.shape)
        first = columns[0] if columns else 0
        run = range(first, first + len(columns))
        if columns != run and list(columns) != list(run):
            raise IndexError(f"the columns of QuantizedWeights must be one ascending run, got {keys[2]!r}")
        pool = Pool(self._library, self.device)
        return _made(pool, self._quantized.select, experts, rows, (run.start, run.stop))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return (
            f"QuantizedWeights({self.format}, shape={self.shape}, block={self.block}, device={self.device})"
        )

    def __copy__(self) -> "QuantizedWeights":
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeights":
        """Weights over a module's parameters come to lie over those of its copy."""
        if not self._arrays:
            return self.clone()
        self._quantized.require_unmoved()
        return over(self.layout, self._library, [copy.deepcopy(array, memo) for array in self._arrays])

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """The arrays of a file, whose layout names its own version."""
        self._quantized.require_unmoved()
        portable = self.cpu()
        arrays = {name: storage_of(name, array).to_bytes(array) for name, array in portable._tensors.items()}
        device = self.device
        if _pickles.is_torch_save(operator.index(protocol)):
            storage, device = STORAGES["torch"], _pickles.device_marker(device)
            arrays = {
                name: storage.typed(storage.from_bytes(array), *portable.layout.arrays[name])
                for name, array in arrays.items()
            }
        return _rebuilt, (portable.layout.text, arrays, device, self._library.name)


# Pickles name these two.
def _rebuilt(text: str, arrays: dict[str, Any], device: Any, library_name: str) -> QuantizedWeights:
    layout, library, device = (
        layout_named(text),
        named_library(library_name),
        _pickles.restored_device(device),
    )
    storage = storage_for(library, False)
    assert storage is not None
    given = [storage_of(name, arrays[name]).to_bytes(arrays[name]) for name in layout.arrays]
    return over(layout, library, [storage.from_bytes(array) for array in given]).to(device)


def _unpickled(saved: bytes, device: str, library: str | None = None) -> QuantizedWeights:
    """The first version of a pickle holds a whole file."""
    return _made(Pool(named_library(library)), _native.load_bytes, saved).to(_pickles.restored_device(device))


_pickles.allow_in_torch_load(_rebuilt, _unpickled, QuantizedLayout)


def _made(pool: Pool, function: Callable[..., _native.Quantized], *arguments: Any) -> QuantizedWeights:
    quantized = pool.run(function, *arguments)
    return QuantizedWeights(quantized, pool.library, pool.arrays_of(quantized))


def _lender(operation: str, arrays: Mapping[str, Any]) -> Library:
    """The library of arrays that are to be read in place."""
    if len({storage_of(f"{operation}: {name}", array) for name, array in arrays.items()}) > 1:
        raise TypeError(f"{operation}: {' and '.join(arrays)} must be arrays of one library")
    return LIBRARIES[type(next(iter(arrays.values())))]


def _borrowing(
    quantized: _native.Quantized, library: Library, arrays: Sequence[Any], *, lent: bool
) -> QuantizedWeights:
    weights = QuantizedWeights(quantized, library, arrays)
    weights._is_lent = lent
    quantized.hold(tuple(weights._tensors.values()))
    return weights


def over(layout: QuantizedLayout, library: Library, arrays: Sequence[Any]) -> QuantizedWeights:
    """`arrays` have the bytes of the layout's."""
    named = {
        name: storage_of(name, array).typed(array, *form)
        for (name, form), array in zip(layout.arrays.items(), arrays, strict=True)
    }
    quantized = _native.from_tensors(LIBRARIES[type(arrays[0])], layout.text, named)
    return _borrowing(quantized, library, arrays, lent=False)


def _encoded(path: Path) -> bytes:
    return os.fsencode(os.path.expanduser(path))


def _imported(kind: str, tensors: dict[str, Any], **options: Any) -> QuantizedWeights:
    """`tensors` are in the order of moiety_checkpoint, and `options` are its other fields."""
    operation = "from_" + kind.removesuffix("_v2")

    def make(*values: Any, listed: int = 0) -> QuantizedWeights:
        library = LIBRARIES[type(values[0][0] if listed else values[0])]
        named = list(zip(tensors, values, strict=True))
        return _made(
            Pool(library), _native.import_checkpoint, library, operation, kind, named, listed, options
        )

    listed = experts_listed(operation, tensors)
    if not listed:
        return make(*tensors.values())
    # Experts that are stored alike take one launch together. Those of any other list are imported one by one,
    # which also tells which of them is at fault.
    with contextlib.suppress(TypeError, ValueError):
        return make(*(None if value is None else tuple(value) for value in tensors.values()), listed=listed)
    return QuantizedWeights.concatenate(one_by_one(make, listed, tensors))


def quantize(
    w: Arrays, format: str, *, group_size: int | None = None, zero_points: bool = False
) -> QuantizedWeights:
    """Choose scales for finite weights and round them, on their own device. Every device gives the same bits.

    Args:
        w: [E,N,K] bfloat16, float16 or float32; or a list of E matrices, or one.
        format: fp8 (a scale for each expert), fp8_channel, fp8_block, int8, int4, mxfp8, mxfp4 or nvfp4.
        group_size: The columns under one scale, or -1 for whole rows. By default -1 for int8, 128 for int4.
        zero_points: Give each group of int8 or int4 one.
    """

    def one(array: Any) -> QuantizedWeights:
        library = LIBRARIES[type(array)]
        return _made(Pool(library), _native.quantize, library, array, format, group_size, zero_points)

    listed = experts_listed("quantize", {"w": w})
    return QuantizedWeights.concatenate(one_by_one(one, listed, {"w": w})) if listed else one(w)
