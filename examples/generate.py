"""Generates text with a Mixture-of-Experts model from the Hub or a folder, with Moiety as its experts.

python examples/generate.py --compare "Why is the sky blue?"
"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moiety.transformers


def generate(model, tokenizer, prompt: str, tokens: int) -> str:
    """Prints the greedy text, and returns it."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    start = time.perf_counter()
    ids = model.generate(**inputs.to(model.device), max_new_tokens=tokens, do_sample=False)
    new = ids[0, inputs["input_ids"].shape[1] :].tolist()
    seconds = time.perf_counter() - start
    text = tokenizer.decode(new, skip_special_tokens=True)
    print(f"{model.get_experts_implementation()['']}: {len(new)} tokens in {seconds:.1f} s\n{text}\n")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--quantize", metavar="FORMAT", help="quantize the experts, such as to int4")
    parser.add_argument("--compare", action="store_true", help="first run transformers' eager experts")
    options = parser.parse_args()

    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {options.model}: {str(error).splitlines()[0]}")
    try:
        model.to("cuda" if torch.cuda.is_available() else "cpu").set_experts_implementation("moiety")
    except ValueError as error:
        sys.exit(str(error))

    if options.compare:
        model.set_experts_implementation("eager")
        expected = generate(model, tokenizer, options.prompt, options.tokens)
        model.set_experts_implementation("moiety")
    if options.quantize:
        try:
            moiety.transformers.quantize_experts(model, options.quantize)
        except ValueError as error:
            sys.exit(str(error))
    text = generate(model, tokenizer, options.prompt, options.tokens)
    if options.compare:
        print("The texts are equal." if text == expected else "The texts differ.")


if __name__ == "__main__":
    main()
