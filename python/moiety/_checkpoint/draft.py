"""Writing a checkpoint into a folder, whose earlier one stays whole until the new one is."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

UNFINISHED = "unfinished-"
"""In the name of a draft. It is not hidden, since a process that is killed leaves it behind."""


@contextmanager
def draft_in(folder: Path, variant: str | None) -> Iterator[Path]:
    """An empty folder. Once it is filled, its files take the place of their namesakes and the old weights."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=UNFINISHED, dir=folder))
    try:
        yield draft
    except BaseException:
        shutil.rmtree(draft)
        raise
    # Renaming is quick and deleting is slow, so nothing is deleted until all the files are in place.
    if written := [path for path in draft.rglob("*") if path.is_file()]:
        old = Path(tempfile.mkdtemp(dir=draft))
        for path in _weights_in(folder, variant):
            path.replace(old / path.name)
        for path in written:
            target = folder / path.relative_to(draft)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
    shutil.rmtree(draft)


def _weights_in(folder: Path, variant: str | None) -> list[Path]:
    """Some readers prefer a single file to an index, and others the reverse, so neither may be left."""
    infix = re.escape(f".{variant}" if variant else "")
    names = rf"model{infix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{infix}\.json"
    return [path for path in folder.iterdir() if re.fullmatch(names, path.name)]
