"""A layer's settings, as the binding takes them: with each call, or bound once for many."""

from collections.abc import Callable
from typing import Any

from moiety import _native
from moiety._arrays.keeper import Keeper
from moiety._arrays.library import CUDA, CUDA_MANAGED
from moiety._dispatch import OPERATIONS, PARAMETERS
from moiety._quantized import QuantizedWeights

Settings = dict[str, Any]
"""The fields of a `MoE` by name, with those of its shared expert as `shared_w1` and so on."""

CALL = (
    "x",
    "logits",
    "ids",
    "weights",
    "own_x_scale",
    "adapters",
    "out",
    "workspace",
    "save",
    "bound",
    "held",
)
"""The first arguments of the operation "MoE". Unless the layer is `bound`, its settings follow.

`save` asks for the outputs that a backward pass needs. `held` is there for torch: the settings of a bound
layer, and then what it reads.
"""
SCALES = ("x_scale", "hidden_scale", "shared_x_scale", "shared_hidden_scale")


def in_order(given: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments of the operation "MoE", from those by name."""
    return tuple(map(given.get, PARAMETERS["MoE"]))


def _is_host_array(value: Any) -> bool:
    return (
        hasattr(value, "__dlpack__")
        and hasattr(value, "item")
        and value.__dlpack_device__()[0] not in (CUDA, CUDA_MANAGED)
    )


class Bound:
    """The C library's layer, which holds addresses, together with what tells when they no longer hold."""

    def __init__(self, settings: Settings) -> None:
        self._keeper = Keeper()
        self.layer = _native.Layer.bind(OPERATIONS["MoE"], self._keeper, in_order(settings))
        self.arguments = False, self.layer, (settings, self._keeper, *self._keeper.trained())
        """What follows the caller's own. A call that is running thus holds the memory that it reads."""
        probes: list[Callable[[], object]] = self._keeper.probes()
        probes += [w._quantized.require_unmoved for w in settings.values() if isinstance(w, QuantizedWeights)]
        for scale in map(settings.get, SCALES):  # the C layer copies the value of one on the host
            if scale is not None and _is_host_array(scale):
                probes.append(scale.item)
        self._probed = [(probe, probe()) for probe in probes]

    def is_current(self) -> bool:
        for probe, value in self._probed:  # noqa: SIM110, since a generator would slow every call
            if probe() != value:
                return False
        return True
