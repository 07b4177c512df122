"""The static scale by which a projection's input is rounded to FP8."""

import math
from typing import NamedTuple, NoReturn

from moiety._checkpoint.block import Module
from moiety._checkpoint.quantization import Quantization
from moiety._checkpoint.tensors import Tensors

INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_STATIC_FORMATS = ("fp8", "fp8_channel", "fp8_block")


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"{reason}; to run without static scales, pass x_scale=None and hidden_scale=None")


class InputScales(NamedTuple):
    """They are read only when asked for, since those of other ranks' experts may lie in other files."""

    modules: list[Module]
    """Of all the block's experts."""
    own: set[str]
    """The names of those whose weights were read."""
    formats: set[str]
    """Of those weights in the checkpoint."""
    held: str
    """Their format in the layer."""

    def largest(self, tensors: Tensors, quantization: Quantization) -> float | None:
        """It clips no expert's input, and is the same on every rank.

        An expert that calibration never reached has no scale.
        """
        in_other_formats = bool(self.formats) and not any("fp8" in each for each in self.formats)
        if in_other_formats and not quantization.has_fp8_inputs_for_other_weights:
            return None  # any scales are for inputs in FP4 or INT8
        can_apply = self.held in _STATIC_FORMATS
        names = [
            name
            for module in self.modules
            if can_apply or module.name in self.own
            for part, name in module.parts.items()
            if part in INPUT_SCALES and 0 not in tensors.shape(name)
        ]
        if not names:
            if can_apply and quantization.settings.get("activation_scheme") == "static":
                _refuse(f"{self.modules[0].name}.input_scale is missing, and the activation_scheme is static")
            return None
        largest, source = max(
            (float(tensors.read(name).float().nan_to_num(0, math.inf).max()), name) for name in names
        )
        if not can_apply:
            _refuse(f"{source} is a static FP8 scale, which needs FP8 weights, and these are {self.held}")
        if not 0 < largest < math.inf:
            _refuse(f"{source} is {largest:g}, and an input scale must be positive and finite")
        return largest
