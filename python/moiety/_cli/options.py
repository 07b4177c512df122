"""Options that several subcommands take, and what the machine can offer them."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from moiety import _native

TokenCounts = Annotated[str | None, typer.Option(metavar="T,T,...", help="Token counts, such as 1,16,128.")]


def token_counts(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and 0 < int(word) < 2**31 for word in words):
        raise ValueError(f"--tokens must be positive 32-bit integers between commas, got {text!r}")
    return sorted(set(map(int, words)))


def installation() -> dict[str, Any]:
    facts: dict[str, Any] = json.loads(_native.doctor())
    return facts


def _present_devices() -> list[str]:
    return [*(gpu["device"] for gpu in installation()["gpus"]), "cpu"]


def any_device(given: str | None) -> str:
    """By default the first GPU, or else the CPU."""
    if given is None:
        return _present_devices()[0]
    return "cuda:0" if given == "cuda" else given


def real_device(given: str | None) -> str:
    """As `any_device`, for work that a card's profile cannot do."""
    device, present = any_device(given), _present_devices()
    if device not in present:
        raise ValueError(f"--device must be one of this machine's ({', '.join(present)}), got {given!r}")
    return device


def check_writable(option: str, path: Path) -> None:
    """Before the work, which may take minutes."""
    if path.is_dir():
        raise ValueError(f"{option} must be a file, got the folder {path}")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"{option} must be in a folder that exists and can be written, got {path}")
