"""What the binding needs from an array library, and how any DLPack producer provides it."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from moiety import _native

# DLPack's numbers.
CPU, CUDA, CUDA_MANAGED = 1, 2, 13
_LEGACY_DEFAULT_STREAM = 1
_VERSION = (1, 0)


class Array(Protocol):
    """A torch tensor, a NumPy, CuPy or JAX array, or another DLPack producer."""

    def __dlpack__(self) -> object: ...


ArrayT = TypeVar("ArrayT", bound=Array)


def type_name(value: object) -> str:
    kind = type(value)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


class Library:
    """A call's first array chooses its library, which gives it a stream and allocates its results."""

    torch_table: _native.TorchTable | None = None
    immutable = False
    has_strides = False  # `swapaxes` of what `empty` gives is a view

    @property
    def name(self) -> str:
        """Its adapter's module. A producer with no adapter gets NumPy's results, and so that name."""
        return "numpy" if type(self) is Library else type(self).__module__.rpartition(".")[2]

    def call(self, operation: _native.Operation, arguments: tuple[Any, ...], out: Any) -> Any:
        """Run one of the binding's operations. `out` is the caller's, and is also among the arguments."""
        return operation.run(self, arguments)

    def stream(self, first: Any) -> int:
        """The CUDA stream to run on; 0 is the default stream."""
        return 0

    def empty(self, first: Any, shape: tuple[int, ...], dtype: str) -> Any:
        """A dense array of first's kind, on its device."""
        if hasattr(first, "__array_namespace__"):
            namespace = first.__array_namespace__()
            return namespace.empty(shape, dtype=getattr(namespace, dtype), device=first.device)
        if first.__dlpack_device__()[0] == CPU:
            return _adapter("numpy").empty(first, shape, dtype)
        raise TypeError(
            f"cannot allocate GPU memory for a {type_name(first)}, which has no __array_namespace__: "
            "pass out and workspace, or a torch, CuPy or JAX array"
        )

    def prototype(self, device: str) -> Any:
        """An array on "cpu" or "cuda:N": of this library if it can make one, and else of NumPy or torch."""
        return _adapter("numpy" if device == "cpu" else "torch").prototype(device)

    def current_gpu(self) -> int:
        return 0

    def view(self, label: str, array: Any, stream: int, written: bool) -> _native.View:
        """An argument of any library, ready for work on `stream`. `written` marks the caller's outputs."""
        if not hasattr(array, "__dlpack__") or isinstance(array, type):
            raise TypeError(
                f"{label} must be an array (torch, NumPy, CuPy, JAX or DLPack), got {type_name(array)}"
            )
        source = LIBRARIES[type(array)]
        if source is not self:
            source.lend(label, array, written)
        view = source.export(label, array, stream, written)
        if written and (source.immutable or not view.writable):
            raise ValueError(f"{label} must be writable, got a read-only {type_name(array)}")
        return view

    def keep(self, label: str, array: Any) -> _native.View:
        """One of this library's arrays, for a layer that reads it in every later call."""
        return self.view(label, array, self.stream(array), False)

    def probe(self, arrays: tuple[Any, ...]) -> Callable[[], object] | None:
        """What changes its value when one of these kept arrays gets other memory, if that can happen."""
        return None

    def for_another_process(self, array: Any) -> Any:
        """What multiprocessing may send in place of a kept array."""
        return array

    def lend(self, label: str, array: Any, written: bool) -> None:
        """Hear that one of this library's arrays is an argument of another library's call."""

    def export(self, label: str, array: Any, stream: int, written: bool) -> _native.View:
        """One of this library's arrays, with `stream` made to wait for its values."""
        try:
            on_gpu = array.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED)
            consumer = (stream or _LEGACY_DEFAULT_STREAM) if on_gpu else None
            try:
                capsule = array.__dlpack__(stream=consumer, max_version=_VERSION)
            except TypeError:  # a producer from before DLPack 1.0
                capsule = array.__dlpack__(stream=consumer)
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise TypeError(
                f"{label}, a {type_name(array)}, cannot be read through DLPack: {error}"
            ) from error
        return _native.View(label, capsule)


def _adapter(module: str) -> Library:
    library: Library = importlib.import_module(f"moiety._arrays.{module}").LIBRARY
    return library


def usual_library() -> Library:
    """For results that no array decides: torch if the program uses it, and else NumPy."""
    return _adapter("torch" if "torch" in sys.modules else "numpy")


def named_library(name: str | None) -> Library:
    """The library with that `name`, or the usual one if there is none or it is not installed."""
    return _adapter(name) if name and importlib.util.find_spec(name) else usual_library()


class _Libraries(dict[type, Library]):
    """Each type's library, found on first sight."""

    _ARRAY_TYPES = ("torch.Tensor", "numpy.ndarray", "cupy.ndarray", "jax.Array", "jax.core.Tracer")
    _OTHER = Library()

    def __missing__(self, kind: type) -> Library:
        for array_type in self._ARRAY_TYPES:
            module, _, name = array_type.rpartition(".")
            if issubclass(kind, getattr(sys.modules.get(module), name, ())):
                return self.setdefault(kind, _adapter(array_type.partition(".")[0]))
        return self._OTHER


LIBRARIES = _Libraries()
