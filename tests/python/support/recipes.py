"""The recipes of the property tests. A recipe fixes all that enters a GPU kernel's key.

The list is seeded, and is the same on every machine. Each setting's values are dealt out evenly, and then
changed as little as the recipe's family needs.
"""

import random
from collections import Counter
from dataclasses import dataclass, replace

import torch

from support import oracle
from support.arrays import BF16, FP16, FP32, name_of
from support.formats import FORMATS

QUANTIZED = [*FORMATS, "uint4"]  # the last has added zeros
EXACT_KINDS = ["identity", "relu", "relu2", "reglu"]
SMOOTH_KINDS = [kind for kind in oracle.UNGATED + oracle.GATED if kind not in EXACT_KINDS]
ORDERS = ["row", "column", "odd"]


@dataclass(frozen=True)
class Recipe:
    operation: str
    family: str  # on a GPU; "small_batch" counts as one
    format: str | None
    turn: int  # which of the family's tactics comes first
    dtype: torch.dtype
    out_dtype: torch.dtype
    term_dtype: torch.dtype  # of biases, scales and routing weights
    kind: str
    layout: str
    x_order: str
    w_order: str  # in a wgrad, of x, while `x_order` is of dy
    out_order: str  # in dGLU, of the preactivation; in the backward pass, of dout
    ragged_depth: bool  # K or H is no multiple of 8
    ragged_width: bool  # likewise N or I
    options: frozenset[str]

    def __str__(self):
        activation = None if self.operation == "wgrad" else self.kind
        return "-".join(filter(None, (self.family, name_of(self.dtype), self.format, activation)))

    @property
    def exact(self):
        """Small integers then give exact results."""
        return self.kind in EXACT_KINDS

    @property
    def fp8(self):
        return weights_form(self.format) == "fp8"


def weights_form(format):
    """As `tactics_of` names it."""
    return format and ("fp8" if format.startswith("fp8") else "packed")


def plain(**counts):
    return [(family, None) for family, count in counts.items() for _ in range(count)]


def quantized(formats, *families):
    return [(family, format) for family in families for format in formats]


# Each operation's families and formats, and its options. Of the options in one list, a recipe has one.
LAYER_OPTIONS = [[name, None] for name in ("bias1", "bias2", "weight_on_input", "expert_activation")]
PLANS = {
    "gemm": (
        plain(wgmma=15, mma=12, simt=6)
        + quantized(QUANTIZED, "wgmma", "mma")
        + quantized(["fp8", "fp8_channel", "fp8_block"], "wgmma")
        + quantized(QUANTIZED[::2], "simt"),
        [
            ["bias", "row_bias", None],
            ["accumulate", "preactivation", None, None],
            *([name, None] for name in ("alpha", "row_scale", "fast_accumulation")),
            ["fp8_x", None, None],
        ],
    ),
    "layer": (
        plain(wgmma=10, mma=4, small_batch=4, simt=4)
        + quantized(QUANTIZED, "wgmma", "mma", "small_batch")
        + quantized(["fp8_block", "fp8_channel"], "wgmma")
        + quantized(QUANTIZED[1::2], "simt"),
        [*LAYER_OPTIONS, ["fast_accumulation", None]],
    ),
    "dglu": (
        plain(wgmma=8, mma=8, simt=4) + quantized(QUANTIZED[:2], "wgmma") + quantized(QUANTIZED[5:7], "mma"),
        [[name, None] for name in ("alpha", "beta", "row_scale")],
    ),
    "wgrad": (plain(wgmma=6, mma=4, simt=3), [["accumulate", None]]),
    "backward": (
        plain(wgmma=4, mma=4, simt=3) + quantized(QUANTIZED[2:5], "wgmma") + quantized(QUANTIZED[7:], "mma"),
        LAYER_OPTIONS,
    ),
}


def dealt(values, generator):
    """Each once, in a random order, and so on for ever."""
    while True:
        yield from generator.sample(values, len(values))


def fitted_to_its_operation(recipe):
    unused = set()
    if recipe.kind not in ("swiglu", "swiglu_step", "situ"):
        unused.add("expert_activation")
    if not recipe.fp8:
        unused.add("fast_accumulation")
    if not recipe.format:
        unused.add("fp8_x")
    return replace(
        recipe,
        kind="identity" if recipe.operation == "wgrad" else recipe.kind,
        layout=recipe.layout if recipe.kind in oracle.GATED else "gate_up",
        options=recipe.options - unused - {None},
    )


def fitted_to_its_family(recipe):
    """docs/gpus.md and docs/quantization.md say what the tensor cores take."""
    if recipe.family == "simt":
        return recipe
    changes = {}
    if recipe.operation not in ("dglu", "wgrad"):  # those two copy their rows
        changes["x_order"] = "row"
    if recipe.operation != "wgrad" and (recipe.w_order == "odd" or recipe.family == "small_batch"):
        changes["w_order"] = "row"
    if recipe.format or recipe.family == "small_batch":
        changes |= {"ragged_depth": False, "ragged_width": False}
    if recipe.w_order == "column" and recipe.kind in oracle.GATED:
        changes["ragged_width"] = False
    if recipe.family == "wgmma":  # the rows that cp.async copies are whole vectors
        copied = {
            "layer": ["ragged_depth"],
            "wgrad": ["ragged_depth" if recipe.out_order == "column" else "ragged_width"],
            "backward": ["ragged_depth", "ragged_width"],
        }
        changes |= dict.fromkeys(copied.get(recipe.operation, ()), False)
    return replace(recipe, **changes)


def recipes_of(operation):
    generator, turns = random.Random(operation), Counter()
    pairs, options = PLANS[operation]
    options = [dealt(choices, generator) for choices in options]
    halves, floats = dealt([BF16, FP16], generator), dealt([FP32, BF16, FP32, FP16], generator)
    decks = {
        "kind": EXACT_KINDS + ["reglu"] * 3 + SMOOTH_KINDS + ["swiglu"],
        "layout": oracle.LAYOUTS,
        "x_order": ORDERS,
        "w_order": ORDERS,
        "out_order": ["row", *ORDERS],
        "ragged_depth": [False, True],
        "ragged_width": [False, False, True],
        "out_dtype": [None, None, None, BF16, FP16, FP32],
        "term_dtype": [None, FP32],
    }
    decks = {name: dealt(values, generator) for name, values in decks.items()}
    for family, format in pairs:
        dtype = next(floats if family == "simt" else halves)
        drawn = {name: dtype if (value := next(deck)) is None else value for name, deck in decks.items()}
        tactics = family, weights_form(format)
        recipe = Recipe(
            operation, family, format, turns[tactics], dtype, **drawn, options=frozenset(map(next, options))
        )
        turns[tactics] += 1
        yield fitted_to_its_family(fitted_to_its_operation(recipe))


RECIPES = [recipe for operation in PLANS for recipe in recipes_of(operation)]
