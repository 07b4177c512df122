"""Reading the arguments of QuantizedWeights' methods: indices, blocks, and lists of experts."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Part = TypeVar("Part")


def chosen_indices(key: Any, extent: int) -> Sequence[int]:
    every = range(extent)
    if isinstance(key, slice):
        return every[key]
    key = key.tolist() if hasattr(key, "tolist") else key
    indices = key if isinstance(key, Sequence) else [key]
    if set(map(type, indices)) == {int} and min(indices) >= 0 and max(indices) < extent:  # thousands of rows
        return indices
    if any(isinstance(index, bool) or not -extent <= operator.index(index) < extent for index in indices):
        raise IndexError(f"QuantizedWeights: expected indices into an axis of {extent}, got {key!r}")
    return [every[index] for index in indices]


def block_options(operation: str, block: tuple[int, int] | None) -> dict[str, Any]:
    if block is None:
        return {}
    if not (isinstance(block, Sequence) and len(block) == 2):
        raise TypeError(f"{operation}: block must be a pair (rows, columns), got {block!r}")
    return {"block_rows": block[0], "block_columns": block[1]}


def experts_listed(operation: str, tensors: dict[str, Any]) -> int:
    """The length of the first, if it is a list, as all must then be; otherwise 0."""
    first = next(iter(tensors.values()))
    if not isinstance(first, list | tuple):
        return 0
    for name, value in tensors.items():
        if value is not None and not (isinstance(value, list | tuple) and len(value) == len(first) > 0):
            raise ValueError(
                f"{operation}: {name} must be a list with an array for each expert, of 1 or more"
            )
    return len(first)


def one_by_one(make: Callable[..., Part], experts: int, tensors: dict[str, Any]) -> list[Part]:
    """`make(*arrays)` for each expert of the lists."""
    parts: list[Part] = []
    try:
        for expert in range(experts):
            parts.append(make(*(None if value is None else value[expert] for value in tensors.values())))
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error} (in element {len(parts)} of the list)") from None
    return parts
