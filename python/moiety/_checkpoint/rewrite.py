"""The work of `moiety quantize`: copying a checkpoint with its experts quantized, a layer at a time."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from moiety._checkpoint import keys
from moiety._checkpoint.block import Position
from moiety._checkpoint.config import DTYPE_KEYS, QUANTIZATION_KEYS, WEIGHTS_KEY, Config
from moiety._checkpoint.draft import UNFINISHED
from moiety._checkpoint.files import Files, read_json
from moiety._checkpoint.quantization import SETTINGS_FILES, Quantization
from moiety._checkpoint.stacks import Recipe
from moiety._checkpoint.tensors import INDEX, Tensors
from moiety._checkpoint.weights import own_dtype
from moiety._checkpoint.whole import Checkpoint
from moiety._checkpoint.writer import Writer, method_for

_WEIGHTS = (".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack", ".onnx")
# Of the files with those endings, the whole model in another form, and an optimizer's state for it.
_COPY = re.compile(r"((pytorch_|tf_|flax_)?model(_fsdp)?|consolidated|optimizer)[.-]|.*\.(gguf|onnx)$")


class Outcome(NamedTuple):
    layers: int
    method: str
    bytes_before: int
    """Of the experts, in the files."""
    bytes_after: int


def rewrite(
    files: Files, out: Path, recipe: Recipe, device: torch.device, report: Callable[[int, int], None]
) -> Outcome:
    """`out` is filled only when all has succeeded. `report` hears of the layers done, and of all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} exists already; name a new or empty folder")
    copy = _Copy(files, recipe, device)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    exists = out.exists()  # and then stays, since it may be a mount point or the working directory
    parent, prefix = (out, UNFINISHED) if exists else (out.parent, f"{out.name}.{UNFINISHED}")
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as scratch:
        folder = Path(scratch) / "files"
        folder.mkdir()
        outcome = copy.write(folder, report)
        if exists:
            for path in list(folder.iterdir()):
                path.replace(out / path.name)
        else:
            folder.replace(out)
    return outcome


class _Copy:
    def __init__(self, files: Files, recipe: Recipe, device: torch.device) -> None:
        """What the config and the tensors' names can refuse is refused here."""
        self._files, self._recipe, self._device = files, recipe, device
        sample = recipe.sample()
        self._values = read_json(files.path("config.json"))
        config = Config(self._values, "config.json", keywords=True)
        if not config.has_experts():
            raise ValueError(
                f"it is a dense model: its config.json, of {config.family_name}, gives no experts"
            )
        tensors = Tensors(files, named=config.weights_file())
        self._source = source = Checkpoint(tensors, config, Quantization(config.quantization(), files))
        self._rewritten = {"config.json", *SETTINGS_FILES, *tensors.shards, config.weights_file() or INDEX}
        self._layers = {
            at: source.experts(at, config.size("experts", at.number)) for at in source.places if not at.stack
        }
        if not self._layers:
            raise ValueError("none of its tensors is named as an expert's, such as layers.0.mlp.experts.*")
        mlps = next(iter(self._layers.values())).mlps
        self._dtype: torch.dtype = (
            getattr(torch, config.dtype()) if config.written(DTYPE_KEYS) else own_dtype(source.tensors, mlps)
        )
        self._method = method_for(config.family_name, [sample])
        like_mixtral = mlps[0].up[0].name.endswith(".w1")
        self._writer = Writer(self._method, gated=config.family.gated, like_mixtral=like_mixtral)

    def write(self, folder: Path, report: Callable[[int, int], None]) -> Outcome:
        """Each layer with experts is a shard, and the last has the rest."""
        for name in _companions(self._files.names(), self._rewritten):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._files.path(name), folder / name)

        taken = [name for experts in self._layers.values() for name in experts.names]
        others = self._source.others(taken, self._dtype)
        left, shards = dict(others), len(self._layers) + 1
        weight_map: dict[str, str] = {}
        of_experts = of_all = 0
        for done, position in enumerate([*self._layers, None]):
            report(done, shards)
            tensors = {} if position is None else self._experts(position)
            of_experts += sum(tensor.nbytes for tensor in tensors.values())
            prefix = "" if position is None else self._source.places[position].layer
            tensors |= {name: left.pop(name)() for name in list(left) if name.startswith(prefix)}
            of_all += sum(tensor.nbytes for tensor in tensors.values())
            file = f"model-{done + 1:05}-of-{shards:05}.safetensors"
            save_file(tensors, folder / file, {"format": "pt"})
            weight_map |= dict.fromkeys(tensors, file)
            self._source.tensors.release()

        settings = self._writer.settings(self._source.places, others)
        _write_json(folder / INDEX, {"metadata": {"total_size": of_all}, "weight_map": weight_map})
        _write_json(folder / "config.json", _unquantized(self._values) | {"quantization_config": settings})
        return Outcome(len(self._layers), self._method, self._source.bytes_of(taken), of_experts)

    def _experts(self, position: Position) -> dict[str, Tensor]:
        prefix = self._source.places[position].block + "experts."
        stacks = self._source.read(self._layers[position], self._dtype, static_scales=False)
        try:
            up, down = (
                s._replace(weight=self._recipe(s.weight.to(self._device), self._dtype)) for s in stacks
            )
        except ValueError as error:
            raise ValueError(f"{prefix}*: {error}") from None
        return self._writer.layer(prefix, position, up, down)


def _companions(names: list[str], rewritten: set[str]) -> list[str]:
    """What is copied. A subfolder with weights is another checkpoint, and a hidden one is a tool's."""
    weights = {name for name in names if name.endswith(_WEIGHTS) and ("/" in name or _COPY.match(name))}
    skipped = {name.partition("/")[0] for name in names if name in weights or re.match(r"\..*/", name)}
    skipped |= rewritten
    return [name for name in names if name.partition("/")[0] not in skipped]


def _unquantized(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _unquantized(value) if key in keys.SECTIONS and isinstance(value, dict) else value
        for key, value in values.items()
        if key not in (*QUANTIZATION_KEYS, WEIGHTS_KEY)
    }


def _write_json(path: Path, values: object) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
