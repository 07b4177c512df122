"""`moiety warm`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from moiety import _native
from moiety._cli.command import Report, progress
from moiety._cli.model import Model, model_option
from moiety._cli.options import any_device, check_writable

_ANY_RANK = 16  # kernels take every rank


def warm(
    *,
    model: Model,
    out: Annotated[Path, typer.Option(help="The bundle. One that exists is extended.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in one call.")] = 8192,
    device: Annotated[
        str | None, typer.Option(help="cuda:N, or a card such as L40S, which need not be present.")
    ] = None,
    lora: Annotated[bool, model_option("Either projection may have an adapter.", "--lora")] = False,
    lora_dtype: Annotated[str | None, model_option("float32, if the factors do not have --dtype.")] = None,
    lora_pair: Annotated[bool, model_option("lora1 is a pair (gate, up).", "--lora-pair")] = False,
    lora_stacked: Annotated[bool, model_option("Calls name each token's adapter.", "--lora-stacked")] = False,
    backward: Annotated[bool, model_option("Also the kernels of training.", "--backward")] = False,
) -> Report:
    """Compile a model's kernels into a bundle, which then runs with no NVRTC."""
    model = replace(model, backward=backward)
    if lora or lora_dtype or lora_pair or lora_stacked:
        model = replace(
            model, lora_rank=_ANY_RANK, lora_dtype=lora_dtype, lora_pair=lora_pair, lora_stacked=lora_stacked
        )
    device = any_device(device)
    if device == "cpu":
        raise ValueError("warm compiles for a GPU: name a card, as in --device L40S")
    check_writable("--out", out)
    kernels = 0
    with progress("Compiling") as show:

        def report(done: int, total: int) -> None:
            nonlocal kernels
            kernels = total
            show(done, total)

        _native.warm(model, device, max_tokens, os.fsencode(out), report)
    size = out.stat().st_size
    data = {"device": device, "model": model.data(), "max_tokens": max_tokens, "kernels": kernels}
    text = [
        f"{device}, up to {max_tokens:,} tokens: {model}",
        f"{kernels} kernels are in {out} ({size:,} bytes). Use it with MOIETY_BUNDLE or moiety.load_bundle.",
    ]
    return Report(data | {"bundle": str(out), "bytes": size}, text)
