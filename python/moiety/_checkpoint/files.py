"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from moiety._extras import require

_MOST_BYTES = 64 << 20  # a path that names a model's weights by mistake must not have them read
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def read_json(path: Path, most_bytes: int = _MOST_BYTES) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            values = json.loads(file.read(most_bytes))  # from bytes, it detects a BOM and UTF-16
    except OSError as error:
        raise type(error)(f"cannot read {path}: {error.strerror}") from error
    except (RecursionError, ValueError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object, got a {type(values).__name__}")
    return values


def local_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # Path's own method raises for an unknown user


def is_hub_id(name: str) -> bool:
    return not (Path(name).exists() or name.endswith(".json")) and bool(_HUB_ID.fullmatch(name))


class Files:
    """Those on the Hub are downloaded one by one, when asked for, into its client's cache."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._revision = name, revision
        self.folder = None if is_hub_id(name) else local_path(name)
        if self.folder is None:
            self._hub = require("huggingface_hub", f"{name} is no file or folder, and a Hub id", "hub")
        elif self.folder.is_file():
            raise NotADirectoryError(f"{name} is a file: name the folder that holds config.json")
        elif not self.folder.is_dir():
            raise FileNotFoundError(f"{name} is neither a folder nor a Hub id such as owner/model")
        elif revision is not None:
            raise ValueError(f"a revision is for a Hub id, and {name} is a folder")

    def path(self, file: str) -> Path:
        """In a folder, it need not exist."""
        if self.folder is not None:
            return self.folder / file
        try:
            return Path(self._hub.hf_hub_download(self.name, file, revision=self._revision))
        except Exception as error:  # those of its HTTP client share no other base
            kind = FileNotFoundError if isinstance(error, self._hub.errors.EntryNotFoundError) else OSError
            raise kind(
                f"{self.name} is no file or folder, and the Hub did not give its {file}: {one_line(error)}"
            ) from error

    def names(self) -> list[str]:
        """Of them all, with a "/" after each subfolder."""
        if self.folder is not None:
            tree = os.walk(self.folder, followlinks=True)
            paths = filter(Path.is_file, (Path(parent, name) for parent, _, names in tree for name in names))
            return sorted(path.relative_to(self.folder).as_posix() for path in paths)
        try:
            return list(self._hub.list_repo_files(self.name, revision=self._revision))
        except Exception as error:
            raise OSError(f"the Hub did not list the files of {self.name}: {one_line(error)}") from error

    def find(self, file: str) -> Path | None:
        try:
            path = self.path(file)
        except FileNotFoundError:
            return None
        return path if path.exists() else None
