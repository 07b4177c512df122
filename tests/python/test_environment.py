"""Environment variables, and paths that start with a tilde."""

import json
import re

import pytest
from support import process
from support.manual import ROOT

import moiety
from moiety import _cli

# How C++ and Python read a variable, by its name or in a loop over several.
READS = r'(?:environment\(|getenv\(|environ\.get\(|environ\[)"(\w+)"|variable : \{(.*?)\}'


def test_the_manuals_table_has_every_variable_that_is_read():
    sources = [path for top in ("src", "python") for path in (ROOT / top).rglob("*")]
    text = "".join(path.read_text() for path in sources if path.suffix in (".h", ".cpp", ".py"))
    read = {name for found in re.findall(READS, text) for name in re.findall(r"\w+", " ".join(found))}
    read.add("OMP_NUM_THREADS")  # by the OpenMP library
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/environment.md").read_text(), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == read


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    yield tmp_path / "home"
    assert not list((tmp_path / "work").iterdir())


def test_a_tuning_file_is_found_in_the_home_folder(home, capfd):
    (home / "tuning.txt").write_text("a shopping list\n")
    with moiety.autotune("~/tuning.txt"):
        pass
    assert "neither used nor changed" in capfd.readouterr().err


def test_a_bundle_and_the_cache_are_found_in_the_home_folder(home):
    (home / "old.bundle").write_bytes((ROOT / "tests/cpp/cuda/format1.bundle").read_bytes())
    program = "import moiety; moiety.load_bundle('~/old.bundle'); print(moiety._native.doctor())"
    facts = json.loads(process.run(program, MOIETY_CACHE_DIR="~/kernels", MOIETY_BUNDLE="~/old.bundle"))
    assert facts["cache"]["folder"] == str(home / "kernels")
    assert [(bundle["kernels"], bundle["error"]) for bundle in facts["bundles"]] == [(2, None)]


def test_the_command_takes_paths_in_the_home_folder(home, capsys):
    (home / "report").mkdir()
    assert _cli.main(["selftest", "--out=~/report"]) == 1
    assert f"got the folder {home / 'report'}" in capsys.readouterr().err


def test_an_unknown_log_level_is_reported():
    program = """
        import os, moiety
        os.dup2(1, 2)
        with moiety.autotune("absent", measure=False):
            pass
    """
    assert "MOIETY_LOG is 'verbose'; expected quiet" in process.run(program, MOIETY_LOG="verbose")


@pytest.mark.gpu
def test_an_unknown_setting_of_the_check_is_refused(monkeypatch):
    import torch

    monkeypatch.setenv("MOIETY_CHECK", "true")
    with pytest.raises(ValueError, match="MOIETY_CHECK is 'true'; expected 0 or 1"):
        moiety.grouped_gemm(torch.ones(2, 8).cuda(), torch.ones(1, 8, 8).cuda(), torch.tensor([2]).cuda())
