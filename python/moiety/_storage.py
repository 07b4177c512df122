"""The arrays that hold quantized weights, in the libraries that let them be written."""

import math
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from moiety import _native
from moiety._arrays.library import LIBRARIES, Library, type_name


class Storage:
    """NumPy's, which the others adapt. Devices are "cpu" or "cuda:N"."""

    def allocate(self, device: str, size: int) -> tuple[Any, int]:
        """Bytes, and their address."""
        import numpy as np

        array = np.empty(size, np.uint8)
        return array, array.ctypes.data

    def stream(self, device: str) -> int:
        """The current one; 0 if there is no such GPU."""
        return 0

    def typed(self, array: Any, shape: tuple[int, ...], dtype: str) -> Any:
        """A view of a dense array's bytes."""
        from moiety._arrays.numpy import numpy_dtype

        flat = array.reshape(-1)
        return (flat if math.prod(shape) else flat[:0]).view(numpy_dtype(dtype)).reshape(shape)

    def to_bytes(self, array: Any) -> Any:
        """An array on the CPU as NumPy's bytes, with no copy."""
        return array.reshape(-1).view("uint8")

    def from_bytes(self, array: Any) -> Any:
        return array

    def is_readable(self, array: Any) -> bool:
        """Whether its memory holds its values as they are."""
        return bool(array.flags.aligned and array.dtype.isnative)

    def is_writable(self, array: Any) -> bool:
        return bool(array.flags.writeable)

    def address(self, array: Any) -> Callable[[], int] | None:
        """What tells where its memory is now, if the library can give it another."""
        return None

    def mark_written(self, array: Any) -> None:
        """Hear that the library did not see a write."""


class _CuPy(Storage):
    def allocate(self, device: str, size: int) -> tuple[Any, int]:
        import cupy

        with cupy.cuda.Device(int(device.removeprefix("cuda:"))):
            array = cupy.empty(size, "uint8")
        return array, array.data.ptr

    def stream(self, device: str) -> int:
        import cupy

        index = _gpu_index(device, cupy.cuda.runtime.getDeviceCount)
        return 0 if index is None else int(cupy.cuda.get_current_stream(index).ptr)

    def typed(self, array: Any, shape: tuple[int, ...], dtype: str) -> Any:
        """CuPy has no FP8 dtypes."""
        return super().typed(array, shape, "uint8" if dtype.startswith("float8") else dtype)

    def is_readable(self, array: Any) -> bool:
        return True

    def is_writable(self, array: Any) -> bool:
        return True


class _Torch(Storage):
    def allocate(self, device: str, size: int) -> tuple[Any, int]:
        import torch

        exhausted = RuntimeError if device == "cpu" else torch.cuda.OutOfMemoryError
        try:
            with torch.inference_mode(False):  # so that the weights serve outside it too
                array = torch.empty(size, dtype=torch.uint8, device=device)
        except exhausted as error:
            raise MemoryError(str(error)) from error
        return array, array.data_ptr()

    def stream(self, device: str) -> int:
        import torch

        index = _gpu_index(device, torch.cuda.device_count)
        return 0 if index is None else int(torch.cuda.current_stream(index).cuda_stream)

    def typed(self, array: Any, shape: tuple[int, ...], dtype: str) -> Any:
        import torch

        wanted = getattr(torch, dtype)
        array = array.detach() if array.requires_grad else array
        if array.dtype == wanted and array.shape == shape:
            return array
        with torch.inference_mode(False):
            if not math.prod(shape):
                return array.new_empty(shape, dtype=wanted)
            return array.as_strided([array.numel()], [1]).view(wanted).view(shape)

    def to_bytes(self, array: Any) -> Any:
        import numpy as np
        import torch

        return np.from_dlpack(self.typed(array, (array.nbytes,), "uint8").to(torch.device("cpu")))

    def from_bytes(self, array: Any) -> Any:
        import numpy as np
        import torch

        with torch.inference_mode(False):
            return torch.from_numpy(np.require(array, requirements="W"))

    def is_readable(self, array: Any) -> bool:
        return not (array.is_neg() or array._is_zerotensor())

    def is_writable(self, array: Any) -> bool:
        return True

    def address(self, array: Any) -> Callable[[], int] | None:
        address: Callable[[], int] = array.data_ptr
        return address

    def mark_written(self, array: Any) -> None:
        import torch

        if not array.is_inference():
            torch.autograd.graph.increment_version(array)


STORAGES = {"numpy": Storage(), "cupy": _CuPy(), "torch": _Torch()}


def _gpu_index(device: str, count: Callable[[], int]) -> int | None:
    index = device.removeprefix("cuda:")
    return int(index) if index != device and index.isdecimal() and int(index) < count() else None


@cache
def _storage_of_type(kind: type) -> Storage | None:
    library = LIBRARIES[kind]
    return None if type(library) is Library else STORAGES.get(library.name)


def storage_of(label: str, array: Any) -> Storage:
    """Of an array that is to be read in place."""
    kind: type = type(array)
    storage = _storage_of_type(kind)
    if storage is None:
        raise TypeError(f"{label} must be a torch, NumPy or CuPy array, got {type_name(array)}")
    if not storage.is_readable(array):
        raise ValueError(f"{label} cannot be read in place: its memory does not hold its values as they are")
    return storage


def storage_for(library: Library, on_gpu: bool) -> Storage | None:
    """For new weights that come from `library`. None stands for the driver's memory."""
    if library.name == "torch" or (on_gpu and library.name == "cupy"):
        return STORAGES[library.name]
    if not on_gpu:
        return STORAGES["numpy"]
    torch = sys.modules.get("torch")
    from_numpy = library.name == "numpy" and type(library) is not Library
    return STORAGES["torch"] if from_numpy and torch and torch.version.cuda else None


class Pool(dict[int, Any]):
    """The allocator of one call of the C library, and the arrays that it still needs, by their addresses."""

    def __init__(self, library: Library, device: str = "cpu") -> None:
        """`device` is the one whose current stream the call takes."""
        self.library = library
        self._error: BaseException | None = None
        on_gpu = storage_for(library, True)
        self.serves_gpus = on_gpu is not None
        self.stream = on_gpu.stream(device) if on_gpu else 0

    def allocate(self, device: str, size: int) -> int:
        """An address, or 0: no exception may cross the C library."""
        storage = storage_for(self.library, device != "cpu")
        assert storage is not None
        try:
            array, address = storage.allocate(device, size)
        except BaseException as error:
            self._error = error
            return 0
        self[address] = array
        return address

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """One of the binding's functions that take a pool first."""
        try:
            return function(self, *arguments)
        except MemoryError:
            if self._error is None:
                raise
            raise self._error from None
        finally:
            self._error = None

    def arrays_of(self, quantized: _native.Quantized) -> list[Any]:
        """Its bytes, in its layout's order; none if they are the driver's."""
        return [self[address] for address in quantized.addresses() if address in self]
