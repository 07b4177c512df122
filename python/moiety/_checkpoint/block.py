"""Which tensors make a layer's MoE block, under the names that the families give them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# A block's name, with its layer's number. Granite and Step keep their stacks with no `experts` above them.
_BLOCK = re.compile(
    r"(?:\D*\.)?(\d+)\.(?:(?:\w+\.)*?(?=experts\.)|block_sparse_moe\.(?=output_linear)|moe\.(?=down_proj))"
)
_OTHER_STACKS = re.compile(r"(^|\.)(mtp|talker|visual|vision)")  # beside the language model's layers

# The projections that make w1, then the one that is w2.
_PROJECTIONS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("linear_gate", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("input_linear", "output_linear"),
    ("fc1", "fc2"),
)
_UNGATED_PROJECTIONS = (("up_proj", "down_proj"),)

Parts = dict[str, str]
"""One projection's tensors: from `weight`, `bias`, `qzeros` and the like to their whole names."""


class Mlp(NamedTuple):
    """One expert, or a stack of all."""

    up: list[Parts]
    down: Parts


def blocks(names: Iterable[str]) -> dict[int, str]:
    """What the names in each MoE layer's block begin with."""
    found: dict[int, str] = {}
    for match in filter(None, map(_BLOCK.match, names)):
        layer, prefix = int(match[1]), match[0]
        if not _OTHER_STACKS.search(prefix) and found.setdefault(layer, prefix) != prefix:
            raise ValueError(f"layer {layer} has two sets of experts, {found[layer]}* and {prefix}*")
    return dict(sorted(found.items()))


def runs(numbers: Sequence[int]) -> str:
    """Such as "1, 3-7"."""
    starts = [n for n in numbers if n - 1 not in numbers]
    ends = [n for n in numbers if n + 1 not in numbers]
    return ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True))


class Block:
    """It hands out names, and keeps count of those that nobody took."""

    def __init__(self, names: Iterable[str], prefix: str, gated: bool) -> None:
        self.prefix = prefix
        self._layer = prefix[:-1].rpartition(".")[0] + "."
        self._projections = _PROJECTIONS if gated else _UNGATED_PROJECTIONS
        inside = (prefix, self._layer + "shared_mlp.", self._layer + "share_expert.")
        self.untaken = {name for name in names if name.startswith(inside)}

    def take(self, *names: str) -> str | None:
        """The first that the block has."""
        found = next((self.prefix + name for name in names if self.prefix + name in self.untaken), None)
        self.untaken -= {found}
        return found

    def separate_experts(self, count: int) -> list[Mlp] | None:
        """None if they are stacked."""
        numbered = re.compile(re.escape(self.prefix) + r"experts\.(\d+)\.")
        names: dict[int, list[str]] = defaultdict(list)
        for match in filter(None, map(numbered.match, self.untaken)):
            names[int(match[1])].append(match.string)
        if not names:
            return None
        if missing := [expert for expert in range(count) if expert not in names]:
            which = f"expert {missing[0]} is" if len(missing) == 1 else f"experts {runs(missing)} are"
            raise ValueError(f"{which} missing from {self.prefix}experts; config.json gives {count}")
        if len(names) > count:
            raise ValueError(f"{self.prefix}experts has {len(names)} experts, and config.json gives {count}")
        return [self._mlp(f"{self.prefix}experts.{expert}.", names[expert]) for expert in range(count)]

    def stacked_experts(self) -> Mlp:
        below = self.prefix + "experts."
        return self._mlp(below if self._has(below) else self.prefix, self.untaken)

    def shared_expert(self) -> Mlp | None:
        places = [self.prefix + name for name in ("shared_experts.", "shared_expert.", "shared_mlp.")]
        places += [self._layer + name for name in ("shared_mlp.", "share_expert.")]
        return next((self._mlp(place, self.untaken) for place in places if self._has(place)), None)

    def _has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.untaken)

    def _mlp(self, prefix: str, names: Iterable[str]) -> Mlp:
        def parts(projection: str) -> Parts:
            stem = prefix + projection
            return {
                name[len(stem) + 1 :] or "weight": name
                for name in names
                if name == stem or name.startswith((stem + ".", stem + "_"))
            }

        candidates = [{name: parts(name) for name in projections} for projections in self._projections]
        best = max(candidates, key=lambda found: (all(found.values()), sum(map(bool, found.values()))))
        if not any(best.values()):
            example = min(name for name in names if name.startswith(prefix))
            known = "; ".join(", ".join(projections) for projections in self._projections)
            raise ValueError(f"{example} is not named as an expert's matrix; those are {known}")
        for projection, found in best.items():
            if not found:
                raise ValueError(f"{prefix}{projection} is missing")
            self.untaken = self.untaken.difference(found.values())
        *up, down = best.values()
        return Mlp(up, down)
