"""The line at start-up that says which layers run on Moiety."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby

from moiety import _native
from moiety._layer import MoE
from moiety._quantized import QuantizedWeights


def roster(engine: str, ours: Mapping[str, MoE], refused: Mapping[str, str]) -> str:
    """Both are by the layers' names. `refused` has the reason for each layer that is left to the engine."""
    if not ours and not refused:
        return (
            f"Moiety {_native.version()} runs nothing: this model has none of {engine}'s MoE layers. "
            "Any experts that it has stay on its own kernels"
        )
    line = f"Moiety {_native.version()} runs {len(ours)} of {len(ours) + len(refused)} MoE layers"
    if ours:
        line += ": " + _grouped({name: _described(layer) for name, layer in ours.items()})
    if refused:
        line += f". Left to {engine}: {_grouped(refused)}"
    return line


def _described(layer: MoE) -> str:
    weights = layer.w1.format if isinstance(layer.w1, QuantizedWeights) else str(layer.dtype)
    parts = {"router": layer.router_weight, "shared expert": layer.shared}
    fused = " and ".join(name for name, part in parts.items() if part is not None)
    notes = [fused and f"with the {fused}", layer.precision and f"{layer.precision} rows allowed"]
    return ", ".join(filter(None, [weights.removeprefix("torch."), *notes]))


def _grouped(notes: Mapping[str, str]) -> str:
    """Such as "model.layers.{0-3,7}.mlp.experts (a note)"."""
    numbers: dict[tuple[str, str, str], list[int]] = {}
    for name, note in notes.items():
        before, *rest = re.split(r"(\d+)", name, maxsplit=1)
        numbers.setdefault((before, "".join(rest[1:]), note), []).extend(map(int, rest[:1]))
    return "; ".join(
        f"{before}{_runs(own)}{after} ({note})" for (before, after, note), own in numbers.items()
    )


def _runs(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    text = ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return text if text.isdigit() or not text else f"{{{text}}}"
