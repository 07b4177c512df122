"""Tiny models as checkpoint folders, and vLLM started on them."""

import copy
import json

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import stored

VOCABULARY = 256
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": stored.HIDDEN,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": stored.TOP_K,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FAMILIES = {
    "qwen3_moe": {
        "num_experts": stored.EXPERTS,
        "moe_intermediate_size": stored.WIDTH,
        "norm_topk_prob": True,
    },
    "qwen2_moe": {"num_experts": 8, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 96},
    "deepseek_v3": {"n_routed_experts": 8, "moe_intermediate_size": 64, "intermediate_size": 64}
    | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "first_k_dense_replace": 0}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "head_dim": 32}
    | {"v_head_dim": 64, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "mixtral": {"num_local_experts": stored.EXPERTS, "intermediate_size": stored.WIDTH},
    "gpt_oss": {"num_local_experts": stored.EXPERTS, "intermediate_size": stored.GptOss.WIDTH},
}
PROMPTS = [[(7 * length + 13 * at) % VOCABULARY for at in range(length)] for length in (1, 5, 9, 20)]
STEPS = 8
BLOCK = "model.layers.0.mlp."
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 8, "enable_mixed_moe_lora_format": True}


def save(folder, family, **settings):
    """Returns transformers' model, in float32."""
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.uniform_(0, 0.3)
    model.save_pretrained(folder)
    return model


def save_with(folder, experts, quantization, family="qwen3_moe", **settings):
    """One layer, with those experts. Returns the checkpoint's tensors."""
    save(folder, family, num_hidden_layers=1, **settings)
    others = {
        name: t for name, t in load_file(folder / "model.safetensors").items() if ".experts." not in name
    }
    tensors = {name: tensor.bfloat16() for name, tensor in others.items()}
    tensors |= {f"{BLOCK}experts.{name}": tensor for name, tensor in experts.tensors.items()}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"dtype": "bfloat16"}
    config |= {"quantization_config": quantization} if quantization else {}
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


@torch.no_grad()
def continued(model):
    """transformers' greedy tokens after each prompt."""
    found = []
    for prompt in PROMPTS:
        tokens = list(prompt)
        for _ in range(STEPS):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        found.append(tokens[len(prompt) :])
    return found


def adapted(folder, model, rank, **settings):
    """A copy of the model with a random adapter on its experts, which is saved as PEFT saves it."""
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    config = peft.LoraConfig(r=rank, lora_alpha=3 * rank, init_lora_weights=False, **targets | settings)
    model = peft.get_peft_model(copy.deepcopy(model), config).eval()
    model.save_pretrained(folder)
    return model


def save_with_one_for_each(folder, experts, rank):
    """An adapter with matrices for each expert. Returns those experts with it added to their values."""
    w1, w2, tensors = experts.w1.double(), experts.w2.double(), {}
    for expert in range(stored.EXPERTS):
        for name, w in zip(stored.SHAPES, (*w1[expert].chunk(2), w2[expert]), strict=True):
            a, b = (torch.randn(shape).bfloat16() / 16 for shape in ((rank, w.shape[1]), (len(w), rank)))
            key = f"base_model.model.{BLOCK}experts.{expert}.{name}"
            tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
            w += 2 * b.double() @ a.double()
    peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(stored.SHAPES)).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    return experts._replace(w1=w1, w2=w2)


def arguments(folder, **settings):
    """With a model's class registered, vLLM starts no process to inspect it."""
    from vllm import ModelRegistry

    (name,) = json.loads((folder / "config.json").read_text())["architectures"]
    ModelRegistry.register_model(name, ModelRegistry._try_load_model_cls(name))
    return {
        "model": str(folder),
        "skip_tokenizer_init": True,
        "max_model_len": 64,
        "max_num_batched_tokens": 64,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": 16 << 20,
        "gpu_memory_utilization": 0.05,
        "enable_prefix_caching": False,
    } | settings


def request(number, folder):
    """For an adapter that PEFT has saved."""
    from vllm.lora.request import LoRARequest

    return LoRARequest(folder.name, number, str(folder), is_3d_lora_weight=True)


def generate(engine, prompts=PROMPTS, adapters=None, **settings):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, detokenize=False, **settings)
    given = [{"prompt_token_ids": prompt} for prompt in prompts]
    requests = engine.generate(given, sampling, lora_request=adapters, use_tqdm=False)
    return [request.outputs[0] for request in requests]


def tokens(engine, adapters=None):
    return [list(output.token_ids) for output in generate(engine, adapters=adapters)]
