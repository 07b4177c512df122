"""Train the language model of train.py three times: in bfloat16 from two seeds, and in FP8 from the first.

It prints each run's loss on held-out text. The two seeds show how far runs differ by chance. On a GPU the
experts are wide enough for all six of their products to gain by FP8. The CPU has none, and only rehearses.
"""

import argparse
import math
import time
from pathlib import Path

import torch
from torch import Tensor
from train import BALANCE_WEIGHT, LanguageModel, plot, read_text

import moiety.nn

EXPERTS, TOP_K = 4, 2
LEARNING_RATE, WARM_UP = 4e-4, 0.05
EVALUATIONS, HELD_OUT_BATCHES = 20, 8


def held_out_loss(model: LanguageModel, batches: Tensor) -> float:
    with torch.no_grad(), torch.autocast(batches.device.type, torch.bfloat16):
        return float(torch.stack([model(batch.long())[0] for batch in batches]).mean())


def run(
    windows: Tensor, hidden: int, sequences: int, steps: int, seed: int, precision: str | None
) -> list[float]:
    """The held-out losses along the way. The seed sets the first weights and the order of the text."""
    held_out, rest = windows.tensor_split([HELD_OUT_BATCHES * sequences])
    torch.manual_seed(seed)
    with windows.device:
        context = windows.shape[1] - 1
        model = LanguageModel(
            hidden, context, lambda: moiety.nn.MoE(hidden, hidden, EXPERTS, TOP_K, precision=precision)
        )
        order = torch.randint(len(rest), (steps, sequences))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / (WARM_UP * steps), (1 + math.cos(math.pi * step / steps)) / 2),
    )
    losses = []
    for step, picked in enumerate(order, 1):
        with torch.autocast(windows.device.type, torch.bfloat16):
            loss, balance = model(rest[picked].long())
        (loss + BALANCE_WEIGHT * balance).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % (steps // EVALUATIONS) == 0:
            losses.append(held_out_loss(model, held_out.unflatten(0, (-1, sequences))))
    return losses


def main(command: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", type=Path, default="fp8-loss.png", help="needs matplotlib")
    args = parser.parse_args(command)
    if args.steps < 1 or args.steps % EVALUATIONS:
        parser.error(f"--steps must be a positive multiple of {EVALUATIONS}")
    hidden, context, sequences = (32, 16, 2) if args.device == "cpu" else (2048, 256, 32)

    windows = read_text().unfold(0, context + 1, context + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))].to(
        args.device
    )
    losses = {}
    for name, seed, precision in (("BF16", 0, None), ("FP8", 0, "fp8"), ("BF16, another seed", 1, None)):
        start = time.perf_counter()
        losses[name] = run(windows, hidden, sequences, args.steps, seed, precision)
        last, seconds = losses[name][-1], time.perf_counter() - start
        print(f"{name:20} {last:.4f}, {last / losses['BF16'][-1] - 1:+.2%} beside the first; {seconds:.0f} s")
    plot(losses, args.plot, args.steps // EVALUATIONS)
    return losses


if __name__ == "__main__":
    main()
