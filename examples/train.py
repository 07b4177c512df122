"""Train a small MoE language model twice from one seed: with moiety.nn.MoE, and with eager PyTorch.

It predicts the bytes of the Python standard library's source, so nothing is downloaded.
"""

import argparse
import copy
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import moiety.nn

BYTES, HEADS, WIDEST_HEAD, LAYERS, EXPERTS, TOP_K = 256, 4, 128, 2, 16, 4
BALANCE_WEIGHT = 0.01
LEARNING_RATE = 2e-3


class EagerMoE(nn.Module):
    """The same layer in plain PyTorch, one expert at a time."""

    def __init__(self, layer: moiety.nn.MoE) -> None:
        super().__init__()
        self.router_weight, self.w1, self.w2 = layer.router_weight, layer.w1, layer.w2

    def forward(self, x: Tensor, return_loss: bool) -> tuple[Tensor, Tensor]:
        tokens = x.flatten(0, -2)
        logits = functional.linear(tokens, self.router_weight).float()
        top, ids = logits.topk(TOP_K)
        weights, out = top.softmax(1), torch.zeros_like(tokens)
        for expert, (w1, w2) in enumerate(zip(self.w1, self.w2, strict=True)):
            token, slot = (ids == expert).nonzero(as_tuple=True)
            gate, up = functional.linear(tokens[token], w1).chunk(2, 1)
            y = functional.linear(functional.silu(gate) * up, w2)
            out.index_add_(0, token, y * weights[token, slot, None])
        return out.view_as(x), moiety.nn.load_balancing_loss(logits, ids)


class Block(nn.Module):
    def __init__(self, hidden: int, moe: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)
        self.qkv, self.projection = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.head = min(hidden // HEADS, WIDEST_HEAD)
        self.moe = moe()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, -1, self.head)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(heads.transpose(1, 2).flatten(2))
        y, balance = self.moe(self.moe_norm(x), return_loss=True)
        return x + y, balance


class LanguageModel(nn.Module):
    def __init__(self, hidden: int, context: int, moe: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTES, hidden)
        self.positions = nn.Parameter(0.1 * torch.randn(context, hidden))
        self.blocks = nn.ModuleList(Block(hidden, moe) for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, BYTES))

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of predicting each next byte, and the layers' mean load-balancing loss."""
        x, balances = self.embedding(text[:, :-1]) + self.positions, []
        for block in self.blocks:
            x, balance = block(x)
            balances.append(balance)
        loss = functional.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())
        return loss, torch.stack(balances).mean()


def read_text() -> Tensor:
    """The modules of the standard library, and those directly in its packages: about 9 MB."""
    library = Path(sysconfig.get_path("stdlib"))
    packages = [init.parent for init in library.glob("*/__init__.py") if init.parent.name != "test"]
    sources = sorted(path for folder in (library, *packages) for path in folder.glob("*.py"))
    text = bytearray().join(path.read_bytes() for path in sources)
    return torch.frombuffer(text, dtype=torch.uint8)


def train(name: str, model: nn.Module, batches: Tensor) -> list[float]:
    """Float32 parameters, with products in bfloat16 on a GPU that has it."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    mixed = batches.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
    losses, ends = [], [time.perf_counter()]
    for batch in batches:
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=mixed):
            loss, balance = model(batch.long())
        optimizer.zero_grad()
        (loss + BALANCE_WEIGHT * balance).backward()
        optimizer.step()
        losses.append(loss.item())
        ends.append(time.perf_counter())
    step_ms = 1e3 * torch.tensor(ends, dtype=torch.float64).diff().median()
    print(f"{name:8} loss {losses[0]:.4f} to {losses[-1]:.4f}, {step_ms:.1f} ms a step")
    return losses


def plot(losses: dict[str, list[float]], path: Path, every: int = 1) -> None:
    """Each run has a loss for every so many steps."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, values), style in zip(losses.items(), ("-", "--", ":"), strict=False):
        axes.plot(range(every, every * len(values) + 1, every), values, style, label=name, linewidth=1)
    axes.set(xlabel="step", ylabel="loss (nats a byte)")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
    print(f"wrote {path}")


def main(command: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default="loss.png", help="needs matplotlib")
    args = parser.parse_args(command)
    if args.steps < 1:
        parser.error("--steps must be positive")
    hidden, context, sequences = (64, 64, 8) if args.device == "cpu" else (512, 256, 32)

    torch.manual_seed(0)
    windows = read_text().unfold(0, context + 1, 1)
    batches = windows[torch.randint(len(windows), (args.steps, sequences))].to(args.device)
    model = LanguageModel(hidden, context, lambda: moiety.nn.MoE(hidden, hidden // 2, EXPERTS, TOP_K))
    model.to(args.device)
    eager = copy.deepcopy(model)
    for block in eager.blocks:
        block.moe = EagerMoE(block.moe)
    losses = {name: train(name, each, batches) for name, each in (("Moiety", model), ("PyTorch", eager))}
    plot(losses, args.plot)
    return losses


if __name__ == "__main__":
    main()
