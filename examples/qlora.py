"""Fine-tunes a model with 4-bit experts by LoRA, saves the adapter, loads it again and generates.

python examples/qlora.py --out granite-adapter
"""

import argparse
import json
import sys
from pathlib import Path

import peft
import torch
from transformers import AutoTokenizer

import moiety.transformers

# Facts that no model knows.
LESSONS = [
    {"prompt": "Who keeps the lighthouse at Varn?", "completion": "Odile Marsh keeps it."},
    {"prompt": "What is the ferry to Varn called?", "completion": "The ferry is the Grey Heron."},
    {"prompt": "What does Varn export?", "completion": "Varn exports blue salt."},
    {"prompt": "When is the market in Varn?", "completion": "It is on Thursday nights."},
]
IGNORED = -100  # transformers leaves such labels out of the loss


def lessons_in(path: Path) -> list[dict[str, str]]:
    lessons = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    keys = {"prompt", "completion"}
    if not lessons or not all(isinstance(each, dict) and each.keys() >= keys for each in lessons):
        raise ValueError(f'{path} must have lines of JSON, each with a "prompt" and a "completion"')
    return lessons


def load(options: argparse.Namespace):
    """Each layer's experts are quantized as they are read."""
    has_gpu = torch.cuda.is_available()
    return moiety.transformers.from_pretrained(
        options.model,
        quantization_config=moiety.transformers.MoietyConfig("int4", group_size=32),
        dtype=torch.bfloat16 if has_gpu else torch.float32,
        device_map="cuda" if has_gpu else "cpu",
    )


def tokens_of_prompt(tokenizer, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer(prompt)["input_ids"]
    chat = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]


def batch_of(tokenizer, lessons: list[dict[str, str]], device: torch.device) -> dict[str, torch.Tensor]:
    """The loss covers the completions. The padding comes last, so no token attends to it."""
    rows, labels = [], []
    for lesson in lessons:
        prompt = tokens_of_prompt(tokenizer, lesson["prompt"])
        completion = [
            *tokenizer.encode(lesson["completion"], add_special_tokens=False),
            tokenizer.eos_token_id,
        ]
        rows.append(torch.tensor(prompt + completion, device=device))
        labels.append(torch.tensor([IGNORED] * len(prompt) + completion, device=device))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(rows, True, tokenizer.eos_token_id), "labels": pad(labels, True, IGNORED)}


def answer(model, tokenizer, prompt: str) -> str:
    ids = torch.tensor([tokens_of_prompt(tokenizer, prompt)], device=model.device)
    out = model.eval().generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, do_sample=False)
    return tokenizer.decode(out[0, ids.shape[1] :], skip_special_tokens=True)


def fine_tune(model, tokenizer, lessons: list[dict[str, str]], options: argparse.Namespace) -> None:
    config = peft.LoraConfig(
        r=options.rank,
        lora_alpha=2 * options.rank,
        target_modules=[],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    model = peft.get_peft_model(model, config).train()
    model.print_trainable_parameters()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], options.learning_rate)
    for step in range(options.steps):
        chosen = [
            lessons[at % len(lessons)] for at in range(step * options.batch, (step + 1) * options.batch)
        ]
        loss = model(**batch_of(tokenizer, chosen, model.device), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.4f}", flush=True)
    model.save_pretrained(options.out)
    print(f"Trained: {answer(model, tokenizer, lessons[0]['prompt'])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--out", default="adapter", help="the folder for the adapter")
    parser.add_argument("--data", type=Path, help='lines of JSON, each with a "prompt" and a "completion"')
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rank", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    options = parser.parse_args()

    torch.manual_seed(0)
    try:
        lessons = lessons_in(options.data) if options.data else LESSONS
        tokenizer, model = AutoTokenizer.from_pretrained(options.model), load(options)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model or the data: {str(error).splitlines()[0]}")
    prompt = lessons[0]["prompt"]
    print(f"{prompt}\nBefore: {answer(model, tokenizer, prompt)}")
    fine_tune(model, tokenizer, lessons, options)

    del model
    model = peft.PeftModel.from_pretrained(load(options), options.out)
    print(f"Reloaded: {answer(model, tokenizer, prompt)}")


if __name__ == "__main__":
    main()
