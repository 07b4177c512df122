"""A step of real vLLM with its stock MoE kernels, and with MOIETY_SERVE=1.

The model has Qwen3-30B-A3B's shape and random weights. Each engine has a process of its own. They start side
by side, and are timed one at a time. One that fails leaves its traceback, and the others go on.
"""

import argparse
import faulthandler
import json
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.linalg import norm

ARMS = "stock", "moiety"
FORMATS = "bf16", "fp8_block", "int4"
MODEL = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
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
KV_BYTES = 4 * MODEL["num_key_value_heads"] * MODEL["head_dim"]  # of a token in a layer
INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
PROMPT, LONG_PROMPT, FEW_STEPS, RUNS = 32, 1024, 8, 3
COMPARED = 128  # tokens of each case
EMBEDDINGS, EXPERTS, OTHERS = 1, 0.02, 0.004  # the weights' sizes: an embedding outweighs what the layers add


def quantization(format, layers):
    """As in the model's published checkpoints, the routers and the head stay in BF16."""
    kept = ["lm_head", *(f"model.layers.{layer}.mlp.gate" for layer in range(layers))]
    if format == "fp8_block":
        blocks = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        return {"quant_method": "fp8", "modules_to_not_convert": kept} | blocks
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "ignore": kept,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
    }


def randomize(loader, model, *_):
    """Routing then follows each token's own embedding, so different tokens take different experts."""
    import torch

    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        data = parameter.data
        size = EMBEDDINGS if "embed" in name else EXPERTS if "experts" in name else OTHERS
        if "norm" in name:
            data.fill_(1)
        elif name.endswith("weight_scale_inv"):
            data.fill_(size)
        elif name.endswith("weight_scale"):
            data.fill_(size / 4)
        elif name.endswith("weight_packed"):  # codes of -7 to 7, whose mean is 0
            low, high = (torch.randint_like(data.view(torch.uint8), 1, 16) for _ in range(2))
            data.view(torch.uint8).copy_(high << 4 | low)
        elif name.endswith("weight") and data.itemsize == 1:
            data.copy_(torch.randn_like(data, dtype=torch.bfloat16))
        elif name.endswith("weight"):
            data.normal_(0, size)


def share_experts(sets):
    """The layers take turns with so many sets of experts, each of which is far larger than the L2 cache."""
    from torch.nn.modules.module import register_module_parameter_registration_hook
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.models.utils import extract_layer_index

    held = {}

    def share(layer, name, parameter):
        if isinstance(layer, RoutedExperts):
            turn = extract_layer_index(layer.layer_name) % sets
            parameter.data = held.setdefault((turn, name, parameter.shape), parameter.data)

    register_module_parameter_registration_hook(share)


def time_the_plug_in(tell):
    """Once a model is loaded, `tell` gets the seconds that went to packing it and to getting its kernels."""
    from moiety.serving import _patching, _vllm

    seconds = []

    def timed(function, *args):
        begun = time.perf_counter()
        function(*args)
        seconds.append(time.perf_counter() - begun)

    def last(function, *args):
        timed(function, *args)
        tell(sum(seconds))

    _patching.around(_vllm.Method, "process_weights_after_loading", timed)
    _patching.around(_vllm, "start", last)


def set_up(arm, folder, options):
    os.environ.update(
        MOIETY_SERVE=str(int(arm == "moiety")),
        MOIETY_CACHE_DIR=str(folder / "kernels"),
        CUDA_CACHE_PATH=str(folder / "nvrtc"),
        VLLM_CACHE_ROOT=str(folder / "vllm"),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
    )
    from vllm import ModelRegistry
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeForCausalLM

    from moiety.serving import register_vllm

    register_vllm()  # for a build that is not installed, and so has no entry point
    ModelRegistry.register_model("Qwen3MoeForCausalLM", Qwen3MoeForCausalLM)  # or a process inspects it
    DummyModelLoader.load_weights = randomize
    share_experts(options.expert_sets)


def engine_on(format, folder, options):
    from vllm import LLM

    config = MODEL | {"num_hidden_layers": options.layers}
    config |= {} if format == "bf16" else {"quantization_config": quantization(format, options.layers)}
    (folder / "config.json").write_text(json.dumps(config))
    settings = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "max_model_len": 2 * LONG_PROMPT,
        "max_num_seqs": max(*options.batches, options.prefill // LONG_PROMPT),
        "max_num_batched_tokens": max(options.prefill, 2 * LONG_PROMPT),
        "kv_cache_memory_bytes": options.layers * KV_BYTES * cached_tokens(options),
        "gpu_memory_utilization": 0.02,  # it is only checked against what is free
        "enable_prefix_caching": False,
    }
    return LLM(str(folder), **settings | options.engine)


def cached_tokens(options):
    """With room to spare, so that no request is preempted."""
    decoded = max(options.batches) * (PROMPT + FEW_STEPS + options.steps + 16)  # a page has 16
    return 5 * max(decoded, options.prefill, 2 * LONG_PROMPT) // 4


def generate(engine, batch, length, steps):
    """Milliseconds, and the last tokens. They are sampled, so that a batch's do not fall together."""
    import torch
    from vllm import SamplingParams

    prompts = torch.randint(100_000, (batch, length), generator=torch.Generator().manual_seed(batch))
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts.tolist()]
    sampling = SamplingParams(max_tokens=steps, ignore_eos=True, detokenize=False)
    begun = time.perf_counter()
    requests = engine.generate(prompts, sampling, use_tqdm=False)
    return 1e3 * (time.perf_counter() - begun), [request.outputs[0].token_ids[-1] for request in requests]


def milliseconds(engine, options, steps, runs):
    def least(*case):
        taken, tokens = min(generate(engine, *case) for _ in range(runs))
        if len(set(tokens)) < 0.8 * len(tokens):
            raise RuntimeError(f"{len(set(tokens))} of {len(tokens)} tokens differ: routing was not spread")
        return taken

    times = {
        f"batch {batch}": (least(batch, PROMPT, FEW_STEPS + steps) - least(batch, PROMPT, FEW_STEPS)) / steps
        for batch in sorted(options.batches)
    }
    return times | {f"prefill of {options.prefill:,}": least(options.prefill // LONG_PROMPT, LONG_PROMPT, 1)}


def outputs(engine, options):
    """Of the last MoE block, for each case. Tokens would not do: one tie in a router changes them."""
    import torch
    from vllm.forward_context import set_forward_context

    @torch.inference_mode()
    def of_block(model, tokens):
        block, generator = model.model.layers[-1].mlp, torch.Generator().manual_seed(tokens)
        x = torch.randn(max(tokens, COMPARED), MODEL["hidden_size"], generator=generator)
        with set_forward_context(None, engine.llm_engine.vllm_config, num_tokens=tokens):
            found = [block(batch) for batch in x.to(block.gate.weight).split(tokens)]
        return torch.cat(found)[:COMPARED].float().cpu().numpy()

    cases = *options.batches, options.prefill
    return [engine.apply_model(partial(of_block, tokens=tokens))[0] for tokens in cases]


def difference(stock, ours):
    """A token's relative L2 error: the median, which leaves the ties out, in the worst case."""
    errors = norm(np.subtract(ours, stock), axis=2) / norm(stock, axis=2)
    return np.median(errors, axis=1).max()


def serve(pipe, format, arm, folder, options):
    """Says when it is warm, and measures when it is asked to."""
    facts = {"started": True}
    set_up(arm, folder, options)
    if arm == "moiety":
        time_the_plug_in(lambda seconds: facts.update(cold=seconds))
    engine = engine_on(format, folder, options)
    milliseconds(engine, options, steps=1, runs=1)
    pipe.send(facts)
    pipe.recv()
    pipe.send({"times": milliseconds(engine, options, options.steps, RUNS)})
    pipe.send({"outputs": outputs(engine, options)})


def load_again(pipe, format, arm, folder, options):
    """When it is asked to, loads the model with the kernels that `serve` has cached."""
    set_up(arm, folder, options)
    time_the_plug_in(lambda seconds: (pipe.send({"warm": seconds}), pipe.recv()))
    pipe.recv()
    engine_on(format, folder, options)


def in_process(job, *arguments):
    faulthandler.enable()
    job(*arguments)


class Process:
    """Its answers are dicts. If it fails or is late, it ends and they are empty."""

    def __init__(self, job, format, arm, root, options):
        context, folder = multiprocessing.get_context("spawn"), Path(root, f"{format}-{arm}")
        folder.mkdir(exist_ok=True)
        self._pipe, far_end = context.Pipe()
        arguments = job, far_end, format, arm, folder, options
        self._process = context.Process(target=in_process, args=arguments, name=f"{format}, {arm}")
        self._process.start()
        far_end.close()

    def ask(self):
        with suppress(ConnectionError):
            self._pipe.send(None)

    def answer(self, deadline):
        with suppress(EOFError, ConnectionError):
            if self._pipe.poll(max(0, deadline - time.monotonic())):
                return self._pipe.recv()
            os.kill(self._process.pid, signal.SIGABRT)  # so that it says where it was
        self._process.join(1)
        self.end()
        print(f"{self._process.name}: failed, or ran out of time", flush=True)
        return {}

    def end(self):
        self._process.kill()
        self._process.join()


def run(root, stack, options):
    """What is known of each engine, by its format and arm."""

    def begin(job, arms):
        keys = [(format, arm) for format in options.formats for arm in arms]
        processes = {key: Process(job, *key, root, options) for key in keys}
        for process in processes.values():
            stack.callback(process.end)
        return processes

    def deadline():
        return time.monotonic() + options.limit

    engines, loaders = begin(serve, ARMS[options.no_stock :]), begin(load_again, ["moiety"])
    ready_by = deadline()
    results = {key: engine.answer(ready_by) for key, engine in engines.items()}
    results = {key: facts for key, facts in results.items() if facts}
    print(f"Timing {len(results)} engines", flush=True)
    for key, facts in results.items():
        engines[key].ask()
        facts |= engines[key].answer(deadline())
        print(*key, facts, flush=True)
        facts |= engines[key].answer(deadline())
        engines[key].end()
    print("Loading again", flush=True)
    for key in loaders.keys() & results.keys():
        loaders[key].ask()
    for key in loaders.keys() & results.keys():
        results[key] |= loaders[key].answer(deadline())
    return results


def report(results, formats):
    """Each cell is stock / Moiety, in milliseconds."""
    timed = {key: facts for key, facts in results.items() if "times" in facts}
    cases = list(next(iter(timed.values()))["times"])
    print(f"\n| Format | {' | '.join(cases)} |\n|---|{'--:|' * len(cases)}")
    gains, notes = {}, []
    for format in formats:
        stock, ours = arms = [timed.get((format, arm)) for arm in ARMS]
        cells = [" / ".join(f"{arm['times'][case]:.2f}" if arm else "-" for arm in arms) for case in cases]
        print(f"| {format} | {' | '.join(cells)} |")
        if ours and "warm" in ours:
            notes.append(f"{format}: Moiety loads in {ours['cold']:.1f} s cold, {ours['warm']:.2f} s warm.")
        if stock and ours:
            gains |= {f"{format}, {case}": stock["times"][case] / ours["times"][case] for case in cases}
        if all(arm and "outputs" in arm for arm in arms):
            error = difference(stock["outputs"], ours["outputs"])
            notes.append(f"{format}: a block's output differs from stock's by {error:.1e}.")
    if gains:
        worst, mean = min(gains, key=gains.get), statistics.geometric_mean(gains.values())
        notes.append(f"Geometric mean: {mean:.2f}x stock; at worst {gains[worst]:.2f}x ({worst}).")
    print("", *notes, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 128])
    parser.add_argument("--prefill", type=int, default=8192, help=f"tokens, in prompts of {LONG_PROMPT}")
    parser.add_argument("--steps", type=int, default=64, help="of decoding that are timed")
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--expert-sets", type=int, default=3, help="that the layers share")
    parser.add_argument("--no-stock", action="store_true", help="time only Moiety")
    parser.add_argument("--limit", type=float, default=900, help="seconds to start, or to be timed")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments of vllm.LLM, as JSON")
    options = parser.parse_args()
    if min(*options.batches, options.steps, options.layers, options.expert_sets) < 1:
        parser.error("--batches, --steps, --layers and --expert-sets must be positive")
    if options.prefill <= 0 or options.prefill % LONG_PROMPT:
        parser.error(f"--prefill must be a multiple of {LONG_PROMPT}")

    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        results = run(root, stack, options)
    if any("times" in facts for facts in results.values()):
        report(results, options.formats)
    finished = sum("outputs" in facts for facts in results.values())
    sys.exit(finished < len(options.formats) * len(ARMS[options.no_stock :]))


if __name__ == "__main__":
    main()
