"""The tensors of a safetensors checkpoint, by name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from moiety._checkpoint.config import WEIGHTS_KEY
from moiety._checkpoint.files import Files, one_line, read_json
from moiety._extras import require

_SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")
_LFS_POINTER = b"version https://git-lfs"


class Tensors:
    """With an index, a shard is neither downloaded nor opened until one of its tensors is read."""

    def __init__(self, files: Files, shards: list[str] | None = None, *, named: str | None = None) -> None:
        """`shards` are the files that hold them, if the caller knows. The config may have `named` one."""
        self._safetensors = require("safetensors", "reading a checkpoint", "checkpoints")
        self._files = files
        self._opened: dict[str, Any] = {}
        if shards is not None:
            self._places = self._listed(shards)
        elif named is not None:
            _require_inside(named, f"config.json's {WEIGHTS_KEY}")
            self._places = (
                _weight_map(files.path(named)) if named.endswith(".json") else self._listed([named])
            )
        elif files.find(_SINGLE):
            self._places = self._listed([_SINGLE])
        elif index := files.find(INDEX):
            self._places = _weight_map(index)
        else:
            self._places = self._listed(self._unindexed())
        self.names, self.shards = list(self._places), set(self._places.values())

    def read(self, name: str, rows: slice | None = None) -> Any:
        """The tensor, or some of its first axis. It may be a view of the mapped file."""
        with self._holding(name) as opened:
            return opened.get_tensor(name) if rows is None else opened.get_slice(name)[rows]

    def shape(self, name: str) -> tuple[int, ...]:
        with self._holding(name) as opened:
            return tuple(opened.get_slice(name).get_shape())

    def dtype(self, name: str) -> str:
        """As safetensors names it, such as "BF16"."""
        with self._holding(name) as opened:
            return str(opened.get_slice(name).get_dtype())

    def release(self) -> None:
        """Unmaps the files, so that what was read of them leaves the process's memory. They open again."""
        self._opened.clear()

    @contextmanager
    def _holding(self, name: str) -> Iterator[Any]:
        file = self._places[name]
        try:
            yield self._open(file)
        except self._safetensors.SafetensorError as error:
            raise ValueError(f"cannot read {name} from {file}: {one_line(error)}") from error

    def _unindexed(self) -> list[str]:
        """The files that are there, and those that their numbers say should be."""
        folder = self._files.folder
        found = {path.name for path in folder.glob("[!.]*.safetensors")} if folder else set()
        found.discard("adapter_model.safetensors")
        if not found:
            doubt = "" if folder else ", or the Hub cannot be reached"
            raise FileNotFoundError(
                f"{self._files.name} has neither {_SINGLE} nor {INDEX}{doubt}; only safetensors are read"
            )
        present = len(found)
        for match in filter(None, [_SHARD.fullmatch(file) for file in found]):
            start, number, end, count = match.groups()
            if f"{start}{0:0{len(number)}}{end}" not in found:  # or they count from 0, to either end
                last = min(int(count), present + 1)  # enough to name one that is missing
                found |= {f"{start}{each:0{len(number)}}{end}" for each in range(1, last + 1)}
        return sorted(found)

    def _listed(self, files: list[str]) -> dict[str, str]:
        places: dict[str, str] = {}
        for file in files:
            for name in self._open(file).keys():  # noqa: SIM118 (it is no dict)
                if places.setdefault(name, file) != file:
                    raise ValueError(f"{name} is in both {places[name]} and {file}, and there is no {INDEX}")
        return places

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            path = self._files.path(file)
            if not path.is_file():
                raise FileNotFoundError(f"{self._files.name} lacks the shard {file}")
            with path.open("rb") as stream:
                if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise ValueError(f"{file} is a Git LFS pointer, not the weights: run `git lfs pull`")
            try:
                self._opened[file] = self._safetensors.safe_open(path, framework="pt")
            except self._safetensors.SafetensorError as error:
                size = path.stat().st_size
                raise ValueError(
                    f"{file} is truncated or damaged, at {size:,} bytes: {one_line(error)}"
                ) from error
        return self._opened[file]


def _weight_map(index: Path) -> dict[str, str]:
    places = read_json(index, index.stat().st_size).get("weight_map")
    if not (isinstance(places, dict) and all(isinstance(file, str) for file in places.values())):
        raise ValueError(f"{INDEX} must have a weight_map from tensors' names to files")
    for file in set(places.values()):
        _require_inside(file, INDEX)
    return places


def _require_inside(file: str, source: str) -> None:
    if Path(file).is_absolute() or ".." in Path(file).parts:
        raise ValueError(f"{source} names a file outside the checkpoint: {file}")
