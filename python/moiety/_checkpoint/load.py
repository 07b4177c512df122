"""`moiety.load_layer`."""

import os
from collections.abc import Collection
from typing import Any

from moiety._checkpoint.composed import ComposedMoE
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
    ignore_keys: Collection[str] = (),
    **settings: Any,
) -> MoE | ComposedMoE:
    """One MoE block of a Hugging Face checkpoint, in torch tensors or QuantizedWeights.

    Only its own tensors are read, and only the files that hold them are downloaded. The result is a
    ComposedMoE if the block does more than a MoE can. What is not understood is refused.

    Args:
        checkpoint: A folder with config.json and safetensors files, or a Hub id.
        layer: Its number in the model, where dense layers count too. By default the first with experts.
        device: "cpu", "cuda", "cuda:N" or a torch device.
        revision: A branch, tag or commit on the Hub.
        experts_only: Leave out the router, its settings and the shared expert. Call the layer with ids.
        ignore_keys: Keys of config.json to read it without.
        settings: Those of `MoE`, which replace the checkpoint's. `dtype` converts what is not quantized, and
            `expert_parallel` reads only that rank's experts.
    """
    if layer is not None and (isinstance(layer, bool) or not isinstance(layer, int)):
        raise TypeError(f"load_layer: layer must be an integer, got {layer!r}")
    if isinstance(ignore_keys, str):
        raise TypeError(f"load_layer: ignore_keys must be a list of keys, got {ignore_keys!r}")
    require("torch", "reading a checkpoint", "checkpoints")
    from moiety._checkpoint.layer import load

    name = os.fsdecode(checkpoint)
    try:
        return load(Files(name, revision), layer, device, experts_only, ignore_keys, settings)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
