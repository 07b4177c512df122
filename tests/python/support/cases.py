"""What hypothesis draws within a recipe: all that a GPU kernel takes as an argument.

An exact recipe takes any size. The others are compared in relative L2, by row and by strip of columns, which
bounds only errors that are averaged over enough values. So their sizes have floors.
"""

from typing import NamedTuple

import torch
from hypothesis import strategies
from hypothesis.strategies import booleans, integers, none, sampled_from

from support import oracle
from support.compare import STRIP

MOST_WEIGHTS = 2**18  # experts times depth times width
FEWEST_ROWS = 24  # of a result that is not exact
SMALL_BATCH = 8  # tokens

# On each side of an MMA's step, and of every tile's height. Hypothesis starts with the first of every list.
EDGES = [*(edge + side for edge in (16, 32, 64, 96, 128, 144, 160, 192) for side in (1, 0, -1)), 1, 0]
ROUTINGS = ["uniform", "distinct", "skewed", "one expert", "some absent", "none present"]

# No limit is a value that a sum can take, so no rounding decides on which side of it one falls.
PARAMETERS = {
    "swiglu": {"alpha": [1.702, 0.5], "beta": [1, -0.25], "limit": [1.3, 3.3]},
    "swiglu_step": {"limit": [1.3, 3.3]},
    "situ": {"alpha": [1.5, 8], "beta": [2, 10]},
}


class Case(NamedTuple):
    seed: int
    experts: int
    depth: int  # K, or H
    width: int  # the activation's columns
    activation: oracle.Activation
    separate: bool  # the weights are a list
    index_dtype: torch.dtype
    max_sms: int | None


class Groups(NamedTuple):
    counts: list[int]
    tail: int  # rows past the last offset


class Routing(NamedTuple):
    tokens: int
    top_k: int
    pattern: str
    mapping: str | None  # the argument that makes ids local
    part: int | None  # the tokens of a small batch, or of a chunk


def extents(recipe, ragged, most):
    """Beyond the widest tile, only every fifth is drawn."""
    least, step = 1, 8
    if recipe.family != "simt":  # a column-major matrix with an extent of 1 counts as strided
        least = 2
    if not recipe.exact:
        least = 64
    if recipe.format and recipe.family != "simt":  # weights of one block have another form
        least, step = 144, 16
    fitting = [
        extent
        for extent in range(least, most + 1)
        if (extent % 8 if ragged else extent % step == 0) and (recipe.exact or -extent % STRIP <= 8)
    ]
    return sampled_from([extent for index, extent in enumerate(fitting) if extent <= 288 or index % 5 == 0])


def activations(recipe):
    drawn = {name: sampled_from([None, *values]) for name, values in PARAMETERS.get(recipe.kind, {}).items()}
    return strategies.fixed_dictionaries(drawn).map(
        lambda parameters: oracle.Activation(recipe.kind, layout=recipe.layout, **parameters)
    )


@strategies.composite
def cases(draw, recipe):
    """The greatest depth takes more stages than a ring of 16-bit weights has."""
    depth = draw(extents(recipe, recipe.ragged_depth, 784))
    width = draw(extents(recipe, recipe.ragged_width, 288))
    fitting = MOST_WEIGHTS // (depth * width)
    return Case(
        seed=draw(integers(0, 2**16)),
        experts=draw(sampled_from([count for count in (2, 1, 3, 4, 5, 8, 33, 70) if count <= fitting])),
        depth=depth,
        width=width,
        activation=draw(activations(recipe)),
        separate=not recipe.format and draw(booleans()),
        index_dtype=draw(sampled_from([torch.int32, torch.int64])),
        max_sms=draw(sampled_from([None, None, 2, 5])),
    )


@strategies.composite
def grouped_cases(draw, recipe):
    """Up to four groups are tall. A wgrad's may be so tall that they are cut."""
    case = draw(cases(recipe))
    heights = sampled_from(EDGES + [1030, 2100] * (recipe.operation == "wgrad")) | integers(0, 300)
    tall = draw(strategies.dictionaries(integers(0, case.experts - 1), heights, min_size=1, max_size=4))
    counts = [tall[expert] if expert in tall else draw(integers(0, 3)) for expert in range(case.experts)]
    if not recipe.exact and 0 < sum(counts) < FEWEST_ROWS:
        counts[min(tall)] += FEWEST_ROWS
    return case, Groups(counts, draw(sampled_from([0, 1, 19])))


@strategies.composite
def routed_cases(draw, recipe):
    least = 0 if recipe.exact else FEWEST_ROWS
    if recipe.family == "small_batch":
        part = draw(integers(1, SMALL_BATCH))
        tokens = max(part, least)
    else:
        tokens = draw(sampled_from([count for count in (*EDGES, *range(2, 15)) if count >= least]))
        part = draw(none() | integers(1, 64)) if recipe.operation == "layer" else None
    return draw(cases(recipe)), Routing(
        tokens=tokens,
        top_k=draw(sampled_from([1, 2, 3, 4, 6])),
        pattern=draw(sampled_from(ROUTINGS)),
        mapping=draw(sampled_from([None, "first_expert", "expert_map"])),
        part=part,
    )
