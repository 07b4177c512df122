"""The MoE blocks of the installed transformers: small ones, saved as `save_pretrained` saves a model."""

import re
from importlib import import_module
from pathlib import Path

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

HIDDEN, EXPERTS = 48, 32
SECTIONS = ("thinker_config", "text_config", "ffn_config")
_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
SIZES = dict.fromkeys(_COUNTS, EXPERTS) | {  # each is set where a config has it
    "hidden_size": HIDDEN,
    "d_model": HIDDEN,
    "moe_hidden_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "index_num_heads": 1,
    "mamba_n_heads": 2,
    "mamba_d_head": HIDDEN,
    "zero_expert_num": 8,
}
SIZES |= dict.fromkeys(["intermediate_size", "ffn_hidden_size"], 40)
SIZES |= dict.fromkeys(["moe_intermediate_size", "expert_ffn_hidden_size"], 8)
SIZES |= dict.fromkeys(
    [
        "shared_expert_intermediate_size",
        "shared_experts_intermediate_size",
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "share_expert_dim",
    ],
    24,
)


def model_types():
    """The outermost of each folder of transformers whose config counts experts."""
    folder = Path(transformers.__file__).parent / "models"
    counts = re.compile(rf"^    ({'|'.join(_COUNTS)}): ", re.MULTILINE)
    with_experts = {
        p.parent.name for p in folder.glob("*/configuration_*.py") if counts.search(p.read_text())
    }
    found = {}
    for model_type in sorted(CONFIG_MAPPING_NAMES, key=lambda name: (name.endswith("_text"), len(name))):
        found.setdefault(model_type_to_module_name(model_type), model_type)
    found |= {"aria": "aria_text", "inkling": "inkling_mm_model", "step3p7": "step3p7"}
    del found["vitpose_backbone"]  # whose experts go by data set
    return sorted(model_type for name, model_type in found.items() if name in with_experts)


def section(values):
    """The dictionary in a config's that has the language model's settings."""
    return next(
        (section(values[name]) for name in SECTIONS[:2] if isinstance(values.get(name), dict)), values
    )


def _arguments(defaults, settings, changes):
    arguments = {key: value for key, value in (SIZES | changes).items() if key in defaults}
    inner = {name: defaults[name] for name in SECTIONS if isinstance(defaults.get(name), dict)}
    for name, values in inner.items():
        arguments[name] = _arguments(values, {} if name == "ffn_config" else settings, changes)
    for name in ("vision_config", "audio_config"):
        tower = defaults.get(name) or {}
        if widths := dict.fromkeys(
            tower.keys() & {"out_hidden_size", "text_hidden_size", "adapter_out_dim"}, HIDDEN
        ):
            arguments[name] = tower | widths
    if defaults.get("model_type") == "diffusion_gemma":
        arguments["vision_config"] = {"num_hidden_layers": 1}
    if "talker_config" in defaults:
        arguments["enable_audio_output"] = False
    return arguments if inner.keys() - {"ffn_config"} else arguments | settings


def _model(config):
    for auto in ("ImageTextToText", "CausalLM")[isinstance(config.get_text_config(), type(config)) :]:
        mapping = getattr(transformers, f"AutoModelFor{auto}")._model_mapping
        if type(config) in mapping:
            return mapping[type(config)]._from_config(config, experts_implementation="eager")
    module = import_module(type(config).__module__.replace("configuration_", "modeling_"))
    name = type(config).__name__.removesuffix("Config")
    whole = getattr(module, f"{name}ForConditionalGeneration", None) or getattr(module, f"{name}Model")
    return whole._from_config(config, experts_implementation="eager")


class Saved:
    """One decoder layer of a model that is otherwise never given memory.

    Its weights are large enough to reach every clamp. `changes` are set where the config has them.
    """

    def __init__(self, folder, model_type, settings=None, changes=None, number=None, **how):
        kind = transformers.CONFIG_MAPPING[model_type]
        self.defaults = kind().to_dict()
        config = kind(**_arguments(self.defaults, settings or {}, changes or {}))
        with torch.device("meta"):
            model = _model(config).eval().requires_grad_(False)
        places = [
            match
            for name, _ in model.named_modules()
            if (match := re.fullmatch(r"(\D*\.)(\d+)\.(\w+\.)?experts", name))
            and not re.search("mtp|talker|visual|vision|audio", name)
            and number in (None, int(match[2]))
        ]
        place = places[-1]
        self.number, prefix = int(place[2]), f"{place[1]}{place[2]}"
        self.layer, self.experts = model.get_submodule(prefix), model.get_submodule(place[0])
        self.block = model.get_submodule(place[0].removesuffix(".experts"))

        tensors = {}
        for name, module in self.layer.named_children():
            if module is self.block or not re.search("attn|attention|mixer|mamba", name):
                tensors |= {f"{prefix}.{name}.{key}": value for key, value in _filled(module).items()}
        model.save_pretrained(folder, state_dict=tensors, **how)

    def __call__(self, x):
        """The whole block."""
        layer = self.layer
        if self.block is layer:  # Gemma's, whose router reads what comes before the experts' norm
            _, weights, ids = layer.router(x)
            return layer.experts(layer.pre_feedforward_layernorm_2(x), ids, weights)
        out = self.block(x[None].clone())
        out = out[0] if isinstance(out, tuple) else out
        if getattr(layer, "shared_mlp", None) is not None:  # Granite's is beside the block
            out = out + layer.shared_mlp(x[None])
        return out.view(x.shape)


def _filled(module):
    state = module.to_empty(device="cpu").state_dict()
    for name, values in state.items():
        if not values.is_floating_point():
            values.zero_()
        elif "bias" in name or (values.ndim == 2 and re.search(r"(gate|router)(\.\w+)?\.weight|^proj", name)):
            values.normal_(0, 0.1)
        elif "norm" in name or "scale" in name:
            values.uniform_(0.5, 1.5)
        else:
            values.normal_()
    return state
