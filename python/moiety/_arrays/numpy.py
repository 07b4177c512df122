"""NumPy arrays. They are read from their attributes, because NumPy's DLPack cannot carry bfloat16."""

from typing import Any

import numpy as np

from moiety import _native
from moiety._arrays.library import CPU, Library


def numpy_dtype(name: str) -> Any:
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError as error:
        raise TypeError(f"a {name} result in NumPy or CuPy needs ml_dtypes: pip install ml_dtypes") from error
    return np.dtype(getattr(ml_dtypes, name))


class NumPy(Library):
    has_strides = True

    def empty(self, first: Any, shape: tuple[int, ...], dtype: str) -> Any:
        return np.empty(shape, numpy_dtype(dtype))

    def prototype(self, device: str) -> Any:
        return np.empty(0, np.float32) if device == "cpu" else super().prototype(device)

    def export(self, label: str, array: Any, stream: int, written: bool) -> _native.View:
        if not (array.flags.aligned and array.dtype.isnative):
            if written:
                raise ValueError(
                    f"{label} must have aligned elements in native byte order, got {array.dtype.str}"
                )
            array = array.astype(array.dtype.newbyteorder("="))
        address, read_only = array.__array_interface__["data"]
        return _native.View(
            label, array, address, (CPU, 0), array.dtype.name, array.shape, array.strides, not read_only
        )


LIBRARY = NumPy()
