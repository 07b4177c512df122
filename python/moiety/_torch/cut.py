"""`moiety::cut_weights`: a tensor-parallel rank's slice of quantized weights, made inside a graph."""

import torch
from torch import Tensor

from moiety._layer_shards import QuantizedCut
from moiety._layout import layout_named
from moiety._torch.operator import operator
from moiety._torch.weights import Packed


@operator("(Tensor[] source, str layout, int expert, int[] rows, int column, str cut) -> Tensor[]")
def cut_weights(
    source: list[Tensor], layout: str, expert: int, rows: list[int], column: int, cut: str
) -> list[Tensor]:
    """In the layout `cut`, from that expert and column on. `rows` has the starts of equal runs."""
    experts, n, k = layout_named(cut).shape
    chosen = [row for start in rows for row in range(start, start + n // len(rows))]
    part = Packed(source, layout).unpack()[expert : expert + experts, chosen, column : column + k]
    return list(part.tensors().values())


@cut_weights.register_fake
def _(source: list[Tensor], layout: str, expert: int, rows: list[int], column: int, cut: str) -> list[Tensor]:
    arrays = layout_named(cut).arrays.values()
    return [source[0].new_empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in arrays]


def in_graph(cut: QuantizedCut) -> Packed:
    """As `QuantizedCut.now`."""
    source, rows, layout = cut.source(), cut.rows, cut.cut.layout.text
    if source is None:
        return Packed.of(cut.cut)
    starts = [rows.start or 0] if isinstance(rows, slice) else [rows[0], rows[len(rows) // 2]]
    tensors = cut_weights(*Packed.of(source), cut.first_expert, starts, cut.columns.start or 0, layout)
    return Packed(tensors, layout)
