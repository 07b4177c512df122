"""Keeps Moiety's collectives in the program's order in a compiled graph.

Inductor keeps the order of what it knows as collectives, and moves any other operator to where it saves
memory. That place depends on the shapes, so ranks with different numbers of tokens would not agree on it.
"""

from functools import cache, partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_COLLECTIVES: list[Any] = []


def mark_as_collective(name: str) -> None:
    """A rank must run that operator of Moiety's in its turn, even if it has no use for the result."""
    _COLLECTIVES.append(getattr(torch.ops.moiety, name).default)
    torch.fx.node.has_side_effect(_COLLECTIVES[-1])


@cache
def _register_lowerings() -> None:
    from torch._inductor import ir, lowering  # a slow import, which eager programs need not pay for

    def lower(operator: Any, *inputs: Any, **options: Any) -> Any:
        results = ir._CollectiveKernel.create(operator, *inputs, **options)
        return tree_map_only(ir.IRNode, ir.TensorBox.create, results)

    for operator in _COLLECTIVES:
        lowering.add_layout_constraint(operator, lowering.constrain_to_fake_tensors)
        lowering.lowerings[operator] = partial(lower, operator)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def tell_inductor() -> None:
    """torch.compile runs this when it meets a call, and leaves it out of the graph."""
    _register_lowerings()
