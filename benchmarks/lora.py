"""A step of LoRA training on a model's experts: its time and peak memory, with PEFT alone and with Moiety.

The model has Qwen3-30B-A3B's shape and random weights. It is cut so that PEFT over transformers' default
experts fits in 80 GB. The whole model trains in INT4, with gradient checkpointing, and torch's allocator is
then held to what a 24 GiB card has beside its context. To fit, it needs
PYTORCH_ALLOC_CONF=expandable_segments:True.

A step is the forward pass, the loss, the backward pass and AdamW. Times are medians by the host's clock.
"""

import argparse
import gc
import math
import statistics
import time
from typing import NamedTuple

import peft
import torch
import transformers
from accelerate import init_empty_weights
from model import QWEN3_30B_A3B, TINY

from moiety.transformers import quantize_experts

LABELS = {"default": "transformers' default, BF16", "bf16": "Moiety, BF16", "int4": "Moiety, INT4"}
WARM_UP = 2
# With small embeddings, attention soon makes all tokens alike, and a few experts get them all.
EMBEDDINGS_DEVIATION = 4.0


class Case(NamedTuple):
    experts: str
    layers: int
    checkpoints: bool
    most_gib: float = math.inf


def built(shape: dict[str, object], case: Case) -> torch.nn.Module:
    """On torch's default device. Experts are quantized as they are made."""
    config = transformers.Qwen3MoeConfig(num_hidden_layers=case.layers, **shape)
    with init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, module in list(model.named_modules()):
        for key, empty in list(module.named_parameters(recurse=False)):
            w = torch.ones(empty.shape, dtype=empty.dtype)
            deviation = EMBEDDINGS_DEVIATION if name.endswith("embed_tokens") else w.shape[-1] ** -0.5
            setattr(module, key, torch.nn.Parameter(w.normal_(0, deviation) if w.ndim > 1 else w))
        if name.endswith(".experts") and case.experts == "int4":
            quantize_experts(module, case.experts)
    if case.experts != "default":
        model.set_experts_implementation("moiety")
    return model


def measure(options: argparse.Namespace, case: Case) -> tuple[float, str]:
    """The milliseconds of a step, and the cells of a row that have the memory and the loss."""
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=options.rank, target_modules=[], target_parameters=targets)
    if not options.tiny:
        card_bytes = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, case.most_gib * 2**30 / card_bytes))
    torch.manual_seed(0)
    with torch.device("cpu" if options.tiny else "cuda"):
        model = built(TINY if options.tiny else QWEN3_30B_A3B, case)
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=options.float32).train()
        ids = torch.randint(model.config.vocab_size, (1, options.tokens))
    if case.checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if options.compile:  # not whole layers, since PEFT over the default experts breaks the graph
        torch.compiler.reset()
        for layer in model.get_base_model().model.layers:
            for module in (layer.input_layernorm, layer.self_attn, layer.post_attention_layernorm):
                module.compile()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3, fused=True)

    if not options.tiny:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    seconds, losses = [], []
    for _ in range(WARM_UP + options.steps):
        start = time.perf_counter()
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # which waits for the whole step
        seconds.append(time.perf_counter() - start)
    peaks = torch.cuda.max_memory_allocated, torch.cuda.max_memory_reserved
    memory = " | ".join("-" if options.tiny else f"{peak() / 2**30:.1f}" for peak in peaks)
    return 1e3 * statistics.median(seconds[WARM_UP:]), f"{memory} | {losses[0]:.3f} to {losses[-1]:.3f}"


def cases(options: argparse.Namespace) -> list[Case]:
    plain, checkpointed = (
        [Case(experts, options.layers, checkpoints) for experts in LABELS] for checkpoints in (False, True)
    )
    every = [*plain, Case("int4", options.whole, True, options.gib), *checkpointed]
    return [case for case in every if case.layers and case.experts in options.experts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16, help="of the model that is cut; 0 leaves it out")
    parser.add_argument("--whole", type=int, default=48, help="the whole model's layers; 0 leaves it out")
    parser.add_argument("--gib", type=float, default=23.25, help="that torch may take for the whole model")
    parser.add_argument("--experts", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--float32", action="store_true", help="keep the adapters in float32, not in BF16")
    parser.add_argument("--compile", action="store_true", help="compile attention and norms, in every case")
    parser.add_argument("--tiny", action="store_true", help="a toy shape on the CPU, to check this script")
    options = parser.parse_args()
    if not options.tiny and not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU")

    card = "CPU" if options.tiny else torch.cuda.get_device_name()
    versions = ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, transformers, peft))
    adapters = f"{'float32' if options.float32 else 'BF16'} adapters of rank {options.rank}"
    mode = "compiled attention and norms" if options.compile else "eager"
    print(f"{card}, {versions}, {options.tokens} tokens, {adapters}, {mode}\n")
    print("| Experts | Layers | Checkpointing | Step, ms | Speed-up | Peak, GiB | Reserved, GiB | Loss |")
    print("|---|--:|---|--:|--:|--:|--:|--:|", flush=True)
    times: dict[Case, float] = {}
    for case in cases(options):
        try:
            times[case], others = measure(options, case)
        except torch.OutOfMemoryError:
            cells = "out of memory | - | - | - | -"
        else:
            peer = times.get(case._replace(experts="default"))
            cells = f"{times[case]:.1f} | {f'{peer / times[case]:.2f}x' if peer else '-'} | {others}"
        checkpoints = "yes" if case.checkpoints else "no"
        print(f"| {LABELS[case.experts]} | {case.layers} | {checkpoints} | {cells} |", flush=True)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
