"""What quantizing rows, as `precision=` allows, adds to the error of a real model's experts.

python benchmarks/precision.py

It needs no GPU. The products are float32, of rows that the tests' oracle has rounded.
"""

import argparse
import runpy
from pathlib import Path
from pydoc_data.topics import topics

import torch
from quality import passages
from transformers import AutoModelForCausalLM, AutoTokenizer

import moiety.transformers

ORACLE = runpy.run_path(str(Path(__file__).parents[1] / "tests/python/support/formats.py"))
ROWS = {  # "fp8" is Hopper's, with a scale for each row. The others are Blackwell's.
    "mxfp8": [None, "mxfp8"],
    "int4": [None, "fp8"],
    "mxfp4": [None, "fp8", "mxfp8", "mxfp4"],
    "nvfp4": [None, "fp8", "nvfp4"],
}


def inputs_of(model, layers, tokens):
    """Each of those layers' experts, with the x, ids and weights that they got."""
    experts = [module for name, module in model.named_modules() if name.endswith(".experts")]
    seen = []
    for layer in layers:
        experts[layer].register_forward_pre_hook(lambda module, given: seen.append((module, *given)))
    model(tokens, use_cache=False, logits_to_keep=1)
    return seen


def decoded_to_fp8(w, original):
    """NVFP4's values as Hopper rounds them. A global scale is its expert's largest weight over 6 x 448."""
    factors = original.float().abs().amax((1, 2), keepdim=True) / 448
    return (w / factors).to(torch.float8_e4m3fn).float() * factors


def layer_output(x, w1, w2, ids, weights, rows=None):
    def rounded(values):
        if rows == "fp8":
            return ORACLE["fp8_of_rows"](values).float()
        return (ORACLE["microscaled_rows"](values, rows) if rows else values).float()

    grouped, offsets, places = moiety.permute(rounded(x), ids, len(w1))
    hidden = moiety.grouped_gemm(grouped, w1, offsets, activation="swiglu", out_dtype=x.dtype)
    return moiety.combine(moiety.grouped_gemm(rounded(hidden), w2, offsets), places, weights.float())


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--layers", nargs="+", type=int, default=[2, 12, 22])
    parser.add_argument("--sequences", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = passages(" ".join(topics.values()), tokenizer, options.sequences, options.length)
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.bfloat16, experts_implementation="moiety"
    )

    errors = {(format, rows): [] for format, choices in ROWS.items() for rows in choices}
    for experts, x, ids, weights in inputs_of(model, options.layers, tokens):
        given = experts.gate_up_proj, experts.down_proj
        expected = layer_output(x, *(w.float() for w in given), ids, weights)
        for format, choices in ROWS.items():
            exact = [moiety.quantize(w, format).dequantize() for w in given]
            for rows in choices:
                w1, w2 = map(decoded_to_fp8, exact, given) if (format, rows) == ("nvfp4", "fp8") else exact
                difference = layer_output(x, w1, w2, ids, weights, rows) - expected
                errors[format, rows].append(difference.norm(dim=1) / expected.norm(dim=1))

    print("weights  rows      a token's relative L2 error: mean   99th percentile")
    for (format, rows), each in errors.items():
        every = torch.cat(each)
        print(f"{format:8} {rows or 'bfloat16':9} {every.mean():33.4f} {every.quantile(0.99):17.4f}")


if __name__ == "__main__":
    main()
