"""The work of `load_layer`: from its arguments to the config, the block's names, and the layer."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

import torch

from moiety import _native
from moiety._checkpoint import routers
from moiety._checkpoint.block import Block, Place, blocks, runs
from moiety._checkpoint.builder import Builder
from moiety._checkpoint.composed import ComposedMoE
from moiety._checkpoint.config import DTYPE_KEYS, DTYPES, Config
from moiety._checkpoint.contents import Contents, refuse_the_whole
from moiety._checkpoint.files import Files, read_json
from moiety._checkpoint.quantization import Quantization
from moiety._checkpoint.tensors import Tensors
from moiety._checkpoint.weights import Weights, own_dtype
from moiety._layer import MoE

_SHARD_SETTINGS = {"first_expert", "num_experts", "expert_map", "tensor_parallel"}
_NONE_IS_UNSET = ("dtype", "top_k", "activation", "expert_parallel", "score", "renormalize")
_SETTINGS = {field.name for field in fields(MoE) if field.init} - _SHARD_SETTINGS


def load(
    files: Files,
    layer: int | None,
    device: object,
    experts_only: bool,
    ignored: Collection[str],
    given: dict[str, Any],
) -> MoE | ComposedMoE:
    """What the config and the tensors' names can refuse is refused before any weights are fetched."""
    if unknown := sorted(given.keys() - _SETTINGS):
        advice = "; use expert_parallel, or MoE.shard" * (unknown[0] in _SHARD_SETTINGS)
        raise TypeError(f"load_layer takes no {unknown[0]}{advice}")
    _native.check_ranks(given.get("expert_parallel"), None)
    given = {name: value for name, value in given.items() if value is not None or name not in _NONE_IS_UNSET}
    place = named_device(device)

    config = Config(read_json(files.path("config.json")), "config.json", keywords=True, ignored=ignored)
    family = config.family
    if not config.has_experts():
        raise ValueError(f"it is a dense model: its config.json, of {config.family_name}, gives no experts")
    if not family.has_readable_experts:
        raise ValueError(f"a block of {config.family_name} is not read, since {family.refusal}")
    if family.refusal and not experts_only:
        refuse_the_whole(f"a block of {config.family_name} is not read, since {family.refusal}")
    config.require_understood(experts_only)
    if dtype := given.get("dtype") or next(
        (d for d in config.written(DTYPE_KEYS).values() if d in DTYPES), None
    ):
        given["dtype"] = _dtype(dtype)
    routing = None if experts_only else routers.routing(config, given)
    quantization = Quantization(config.quantization(), files)

    tensors = Tensors(files, named=config.weights_file())
    number, names = _chosen(layer, {at.number: place for at, place in blocks(tensors.names).items()})
    block = Block(tensors.names, names, family)
    contents = Contents(block, config, number, given, whole=not experts_only)
    if "dtype" not in given:
        experts = contents.experts if contents.is_stacked else contents.experts[contents.own]
        given["dtype"] = own_dtype(tensors, [*experts, *filter(None, [contents.shared])])
    weights = Weights(tensors, config, quantization, place, given)
    return Builder(config, weights, number, given).build(contents, routing)


def named_device(given: object) -> torch.device:
    name = str(given)
    kind, colon, index = name.partition(":")
    if not (name == "cpu" or (kind == "cuda" and (not colon or index.isdecimal()))):
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", got {given!r}')
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {name}, and torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(name)


def _dtype(given: object) -> torch.dtype:
    name = str(given).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"dtype must be {' or '.join(DTYPES)}, got {given!r}")
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _chosen(layer: int | None, found: dict[int, Place]) -> tuple[int, Place]:
    if not found:
        raise ValueError("none of its tensors is named as an expert's, such as layers.0.mlp.experts.*")
    layer = min(found) if layer is None else layer
    if layer not in found:
        raise ValueError(f"layer {layer} has no experts; those that have are {runs(found)}")
    return layer, found[layer]
