"""`moiety.load_layer`."""

import os
from typing import Any

from moiety._checkpoint.files import Files
from moiety._extras import require
from moiety._layer import MoE


def load_layer(
    checkpoint: str | os.PathLike[str],
    layer: int | None = None,
    *,
    device: object = "cpu",
    revision: str | None = None,
    experts_only: bool = False,
    **settings: Any,
) -> MoE:
    """One MoE block of a Hugging Face checkpoint, in torch tensors or QuantizedWeights.

    Only its own tensors are read, and only the files that hold them are downloaded.

    Args:
        checkpoint: A folder with config.json and safetensors files, or a Hub id.
        layer: Its number in the model, where dense layers count too. By default the first with experts.
        device: "cpu", "cuda", "cuda:N" or a torch device.
        revision: A branch, tag or commit on the Hub.
        experts_only: Leave out the router, its settings and the shared expert. Call the layer with ids.
        settings: Those of `MoE`, which replace the checkpoint's. `dtype` converts what is not quantized, and
            `expert_parallel` reads only that rank's experts.
    """
    if layer is not None and (isinstance(layer, bool) or not isinstance(layer, int)):
        raise TypeError(f"load_layer: layer must be an integer, got {layer!r}")
    require("torch", "reading a checkpoint", "checkpoints")
    from moiety._checkpoint.layer import Loader

    name = os.fsdecode(checkpoint)
    try:
        return Loader(Files(name, revision), layer, device, settings).load(experts_only)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
