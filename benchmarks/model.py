"""A whole transformers model with its default experts and with Moiety's: prefill, decode and a training step.

The model has Qwen3-30B-A3B's shape, fewer layers and random BF16 weights. Both run on the same parameters, in
turns. Times are medians by the host's clock, so they include Python.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import transformers
from transformers.generation.streamers import BaseStreamer

import moiety.transformers  # noqa: F401

QWEN3_30B_A3B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
TINY = QWEN3_30B_A3B | {"vocab_size": 256, "hidden_size": 64, "head_dim": 8, "moe_intermediate_size": 16}
SEQUENCE = 2048
PROMPT = 128
NEW_TOKENS = 32
ROUNDS = 3


class Clock(BaseStreamer):
    """Notes when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Benchmark:
    def __init__(self, shape: dict[str, object], layers: int, device: str) -> None:
        torch.manual_seed(0)
        config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, **shape)
        with torch.device(device):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        self.default = self.model.config._experts_implementation
        self.wait = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize

    def tokens(self, batch: int, length: int) -> torch.Tensor:
        return torch.randint(self.model.config.vocab_size, (batch, length), device=self.model.device)

    def compare(self, label: str, measure: Callable[[], list[float]]) -> None:
        """Each has a round to warm up, which is not counted."""
        seconds: dict[str, list[float]] = {self.default: [], "moiety": []}
        for counted in [False] + [True] * ROUNDS:
            for name, found in seconds.items():
                self.model.set_experts_implementation(name)
                times = measure()
                found += times if counted else []
        default, own = (1e3 * statistics.median(found) for found in seconds.values())
        print(f"| {label} | {default:.2f} | {own:.2f} | {default / own:.2f}x |", flush=True)

    def timed(self, call: Callable[[], object]) -> list[float]:
        marks = []
        for _ in range(2):
            self.wait()
            start = time.perf_counter()
            call()
            self.wait()
            marks.append(time.perf_counter() - start)
        return marks

    @torch.no_grad()
    def prefill(self, ids: torch.Tensor) -> torch.Tensor:
        """As `generate` does it: with a cache, and logits for the last position only."""
        return self.model(ids, use_cache=True, logits_to_keep=1).logits

    def decode(self, ids: torch.Tensor, compiled: bool) -> list[float]:
        """The times between tokens in `generate`, which picks its own kernels for the default."""
        clock = Clock()
        self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            streamer=clock,
            cache_implementation="static" if compiled else None,  # on a GPU, a static cache makes it compile
        )
        return [later - earlier for earlier, later in pairwise(clock.times[2:])]

    def train(self, ids: torch.Tensor, optimizer: torch.optim.Optimizer | None) -> None:
        self.model(ids, labels=ids, use_cache=False).loss.backward()
        if optimizer is not None:
            optimizer.step()
        self.model.zero_grad()

    def train_layers(self, ids: torch.Tensor) -> None:
        """With no vocabulary head and no loss, which cost as much at 8 layers as at the whole model's 48."""
        self.model.model(ids, use_cache=False).last_hidden_state.sum().backward()
        self.model.zero_grad()

    @torch.no_grad()
    def losses(self, ids: torch.Tensor) -> str:
        found = []
        for name in (self.default, "moiety"):
            self.model.set_experts_implementation(name)
            found.append(f"{self.model(ids, labels=ids).loss:.4f} with {name}")
        return ", ".join(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--prefill", type=int, nargs="*", default=[512, 2048, 8192], metavar="TOKENS")
    parser.add_argument("--decode", type=int, nargs="*", metavar="BATCH", help="1 and 16; compiled, 1")
    parser.add_argument("--train", type=int, nargs="*", default=[2048, 8192], metavar="TOKENS")
    parser.add_argument("--compiled", action="store_true", help="only decode, compiled: it takes minutes")
    parser.add_argument("--tiny", action="store_true", help="a toy shape on the CPU, to check this script")
    options = parser.parse_args()
    if not options.tiny and not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU")
    if options.decode is None:
        options.decode = [1] if options.compiled else [1, 16]

    shape, device = (TINY, "cpu") if options.tiny else (QWEN3_30B_A3B, "cuda")
    bench = Benchmark(shape, options.layers, device)
    card = "CPU" if options.tiny else torch.cuda.get_device_name()
    print(
        f"{card}, torch {torch.__version__}, transformers {transformers.__version__}, {options.layers} layers"
    )
    print(f"Loss on random tokens: {bench.losses(bench.tokens(1, PROMPT))}\n")
    print(f"| | Default ({bench.default}), ms | Moiety, ms | Speed-up |\n|---|--:|--:|--:|", flush=True)

    def batches(counts: list[int]) -> list[torch.Tensor]:
        return (
            []
            if options.compiled
            else [bench.tokens(max(1, n // SEQUENCE), min(n, SEQUENCE)) for n in counts]
        )

    for ids in batches(options.prefill):
        bench.compare(f"Prefill, {ids.numel()} tokens", partial(bench.timed, partial(bench.prefill, ids)))
    for batch in options.decode:
        label = f"Decode, {'compiled' if options.compiled else 'eager'}, batch {batch}"
        bench.compare(label, partial(bench.decode, bench.tokens(batch, PROMPT), options.compiled))

    bench.model.train()
    sgd = torch.optim.SGD(
        bench.model.parameters(), lr=0.0, fused=True
    )  # all the work, and no drift in routing
    for ids in batches(options.train):
        for label, optimizer in (("Forward and backward", None), ("Training step with SGD", sgd)):
            step = partial(bench.train, ids, optimizer)
            bench.compare(f"{label}, {ids.numel()} tokens", partial(bench.timed, step))
        step = partial(bench.train_layers, ids)
        bench.compare(f"Forward and backward with no head, {ids.numel()} tokens", partial(bench.timed, step))


if __name__ == "__main__":
    main()
