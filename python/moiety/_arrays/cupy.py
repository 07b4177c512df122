"""CuPy arrays. Work and memory are both ordered by the current stream of the first array's device."""

from typing import Any

import cupy

from moiety import _native
from moiety._arrays.library import CUDA, Library
from moiety._arrays.numpy import numpy_dtype


class CuPy(Library):
    has_strides = True

    def stream(self, first: Any) -> int:
        with first.device:
            return int(cupy.cuda.get_current_stream().ptr)

    def empty(self, first: Any, shape: tuple[int, ...], dtype: str) -> Any:
        with first.device:
            return cupy.empty(shape, numpy_dtype(dtype))

    def prototype(self, device: str) -> Any:
        if device == "cpu":
            return super().prototype(device)
        with cupy.cuda.Device(int(device.removeprefix("cuda:"))):
            return cupy.empty(1, "float32")

    def current_gpu(self) -> int:
        return int(cupy.cuda.Device().id)

    def export(self, label: str, array: Any, stream: int, written: bool) -> _native.View:
        if stream != self.stream(array):
            with array.device:
                super().export(label, array, stream, written)  # for the wait alone
        # The attributes keep the sign of a stride, which CuPy's DLPack divides as an unsigned number.
        device = (CUDA, array.device.id)
        return _native.View(
            label, array, array.data.ptr, device, array.dtype.name, array.shape, array.strides, True
        )


LIBRARY = CuPy()
