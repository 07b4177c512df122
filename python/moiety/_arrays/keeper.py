"""The arrays of a layer that is bound once and called many times."""

from collections.abc import Callable
from typing import Any

from moiety import _native
from moiety._arrays.library import LIBRARIES, Library


class Keeper(Library):
    """Reads them for the binding. Its views keep their memory alive, even if an array is given another."""

    def __init__(self) -> None:
        self._views: list[_native.View] = []
        self._arrays: dict[Library, list[Any]] = {}

    def view(self, label: str, array: Any, stream: int, written: bool) -> _native.View:
        library = LIBRARIES[type(array)]
        self._views.append(library.keep(label, array))
        self._arrays.setdefault(library, []).append(array)
        return self._views[-1]

    def trained(self) -> list[Any]:
        """Those that require grad, or could come to."""
        return [
            array for arrays in self._arrays.values() for array in arrays if hasattr(array, "requires_grad")
        ]

    def probes(self) -> list[Callable[[], object]]:
        """The views are right for as long as these give the same values."""
        return [probe for library, arrays in self._arrays.items() if (probe := library.probe(tuple(arrays)))]
