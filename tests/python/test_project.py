"""What the project declares and checks about itself."""

import re
import subprocess
import sys
import tomllib

import pytest
from support.manual import PAGES, ROOT


def test_the_oldest_libraries_that_are_tested_are_the_oldest_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    declared = [line for extra in ("torch", "transformers") for line in extras[extra] if ">=" in line]
    assert project["dependency-groups"]["oldest"] == [line.replace(">=", "==") for line in declared]


def test_every_page_installs_the_package_in_the_same_way():
    """NVIDIA's wheels are installed by their own names."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    extra = "|".join(extras)
    for page in PAGES:
        for what in re.findall(r"pip\s+install\s+(?:-U\s+)?([^\s`]+)", page.read_text()):
            assert re.fullmatch(rf"\.|'\.\[({extra})(,({extra}))*\]'|nvidia-[\w-]+", what), page


IMPORTS = {
    "": {"python/moiety/_layer.py": "from moiety._arrays import a", "python/moiety/_arrays/a.py": ""},
    "A circle: moiety.": {
        "python/moiety/a.py": "def later():\n  from . import b",
        "python/moiety/b.py": "if TYPE_CHECKING:\n  from moiety.a import later",
    },
    "A circle: moiety ": {
        "python/moiety/__init__.py": "import moiety.a",
        "python/moiety/a.py": "import moiety",
    },
    "in a higher layer": {"python/moiety/_layer.py": "from moiety import nn", "python/moiety/nn.py": ""},
    "A circle: src/": {"src/a.h": '#include "src/b.h"', "src/b.h": '#include "a.h"'},
    "A circle of folders": {
        "src/a/a.cpp": '#include "src/b/b.h"',
        "src/b/b.cpp": '#include "src/a/a.h"',
        "src/a/a.h": "",
        "src/b/b.h": "",
    },
}


@pytest.mark.parametrize(("fault", "files"), IMPORTS.items(), ids=[fault or "none" for fault in IMPORTS])
def test_the_check_of_imports_finds(fault, files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    check = [sys.executable, ROOT / "tools/check_imports.py", tmp_path]
    done = subprocess.run(check, capture_output=True, text=True)
    assert done.returncode == bool(fault)
    assert fault in done.stderr
