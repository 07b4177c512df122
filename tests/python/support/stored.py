"""Random experts as each kind of checkpoint stores them, with the values that they stand for."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from support import oracle
from support.formats import E4M3, e8m0_values, fp4_values, pack_words, random_bytes, spread

EXPERTS, TOP_K, HIDDEN, WIDTH = 4, 2, 128, 256
SHAPES = {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
OTHERS = ["lm_head", "re:.*self_attn.*", r"re:.*mlp\.gate$"]


def positive(*shape):
    """They are the same in every float dtype."""
    return torch.randint(64, 128, shape) / 128


def plain(n, k):
    weight = (torch.randn(n, k) / k**0.5).bfloat16()
    return {"weight": weight}, weight


def fp8(block, name="weight_scale", static=False):
    def make(n, k):
        rows, columns = block[0] or n, block[1] or k
        weight, scale = torch.randn(n, k).to(E4M3), positive(n // rows, k // columns) / 16
        tensors = {"weight": weight, name: scale if any(block) else scale.reshape(())}
        tensors |= {"input_scale": torch.tensor(0.01)} if static else {}
        return tensors, weight.float() * spread(scale, (rows, columns), (n, k))

    return make


def integers(n, k, bits, group, symmetric):
    codes, scales = torch.randint(2**bits, (n, k)), positive(n, k // group) / 2 ** (bits + 2)
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, scales.shape)
    values = (codes - spread(zeros, (1, group), (n, k))) * spread(scales, (1, group), (n, k))
    return codes, scales, zeros, values


def compressed(bits, group, symmetric=True):
    def make(n, k):
        codes, scales, zeros, values = integers(n, k, bits, group or k, symmetric)
        tensors = {"weight_packed": pack_words(codes, bits), "weight_scale": scales}
        tensors |= {} if symmetric else {"weight_zero_point": pack_words(zeros.T, bits).T}
        return tensors | {"weight_shape": torch.tensor([n, k])}, values

    return make


def gptq(n, k):
    codes, scales, zeros, values = integers(n, k, 4, 64, True)
    tensors = {"qweight": pack_words(codes, 4).T, "qzeros": pack_words(zeros.T - 1, 4), "scales": scales.T}
    return tensors, values


def awq(n, k):
    codes, scales, zeros, values = integers(n, k, 4, 64, False)
    qweight, qzeros = (pack_words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, values


def mxfp4(n, k):
    codes, scales = random_bytes(n, k // 2), random_bytes(n, k // 32, low=120, high=124)
    values = fp4_values(codes) * spread(e8m0_values(scales), (1, 32), (n, k))
    return {"weight": codes, "weight_scale": scales}, values


def packed_mxfp4(n, k):
    tensors, values = mxfp4(n, k)
    return {"weight_packed": tensors["weight"], "weight_scale": tensors["weight_scale"]}, values


def mxfp8(name):
    def make(n, k):
        weight, scales = torch.randn(n, k).to(E4M3), random_bytes(n, k // 32, low=121, high=125)
        return {"weight": weight, name: scales}, weight.float() * spread(e8m0_values(scales), (1, 32), (n, k))

    return make


def nvfp4(by_modelopt):
    def make(n, k):
        """Gate and up have different global scales."""
        codes, scales, factor = (
            random_bytes(n, k // 2),
            (positive(n, k // 16) * 64).to(E4M3),
            positive() / 2048,
        )
        values = fp4_values(codes) * spread(scales.float(), (1, 16), (n, k)) * factor
        if by_modelopt:
            own = {"weight": codes, "weight_scale_2": factor, "input_scale": torch.tensor(1.0)}
        else:
            own = {"weight_packed": codes, "weight_global_scale": 1 / factor[None]}
        return own | {"weight_scale": scales}, values

    return make


def scheme(format, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "ignore": OTHERS,
        "config_groups": {"group_0": group},
    }


def packed(bits, group, symmetric=True):
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return scheme("pack-quantized", num_bits=bits, type="int", symmetric=symmetric, **strategy)


def by_modelopt(algorithm, **settings):
    skipped = ["lm_head", "*self_attn*", "*mlp.gate"]
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": skipped} | settings


class Format(NamedTuple):
    held: str
    """Its name in the line at start-up."""
    make: Callable
    config: dict | None = None


ATTENTION = [f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"]
FP8 = {"quant_method": "fp8", "ignored_layers": [*ATTENTION, "model.layers.0.mlp.gate"]}
FP8_CODES = {"num_bits": 8, "type": "float"}
FORMATS = {
    "plain": Format("bfloat16", plain),
    "fp8-tensor": Format("fp8", fp8((0, 0), static=True), FP8 | {"activation_scheme": "static"}),
    "fp8-modelopt": Format("fp8", fp8((0, 0), static=True), by_modelopt("FP8")),
    "fp8-channel": Format(
        "fp8_channel",
        fp8((1, 0)),
        scheme(
            "float-quantized",
            FP8_CODES | {"strategy": "token", "dynamic": True},
            strategy="channel",
            **FP8_CODES,
        ),
    ),
    "fp8-block": Format(
        "fp8_block",
        fp8((128, 128), "weight_scale_inv"),
        FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    ),
    "w4a16": Format("int4", compressed(4, 32), packed(4, 32)),
    "w4a16-zeros": Format("int4", compressed(4, 64, False), packed(4, 64, False)),
    "w8a16": Format("int8", compressed(8, None), packed(8, None)),
    "gptq": Format(
        "int4",
        gptq,
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False}
        | {"dynamic": {r"-:.*self_attn.*": {}, r"-:.*mlp\.gate$": {}}},
    ),
    "awq": Format(
        "int4",
        awq,
        {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}
        | {"modules_to_not_convert": ["self_attn", "mlp.gate"]},
    ),
    "nvfp4-modelopt": Format("nvfp4", nvfp4(True), by_modelopt("NVFP4", group_size=16)),
    "nvfp4-compressed": Format(
        "nvfp4",
        nvfp4(False),
        scheme("nvfp4-pack-quantized", num_bits=4, type="float", strategy="tensor_group", group_size=16),
    ),
}

MICRO = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
FP8_TOKENS = FP8_CODES | {"strategy": "token", "dynamic": True}
IN_VLLM = FORMATS | {
    "mxfp4-w4a16": Format("mxfp4", packed_mxfp4, scheme("mxfp4-pack-quantized", num_bits=4, **MICRO)),
    "mxfp4-w4a8": Format(
        "mxfp4", packed_mxfp4, scheme("mxfp4-pack-quantized", FP8_TOKENS, num_bits=4, **MICRO)
    ),
    "mxfp8-modelopt": Format("mxfp8", mxfp8("weight_scale"), by_modelopt("MXFP8")),
}
IN_SGLANG = FORMATS | {
    "mxfp8": Format(
        "mxfp8", mxfp8("weight_scale_inv"), FP8 | {"quant_method": "mxfp8", "activation_scheme": "dynamic"}
    )
}


class Experts(NamedTuple):
    tensors: dict
    """By names such as "0.gate_proj.weight"."""
    w1: torch.Tensor
    w2: torch.Tensor

    def __call__(self, x, ids, weights, **settings):
        return oracle.fused_moe(x.cpu(), self.w1, self.w2, ids.cpu(), weights.cpu(), **settings)


def experts(format):
    tensors, values = {}, {name: [] for name in SHAPES}
    for expert in range(EXPERTS):
        for name, shape in SHAPES.items():
            own, value = (IN_VLLM | IN_SGLANG)[format].make(*shape)
            tensors |= {f"{expert}.{name}.{part}": tensor.contiguous() for part, tensor in own.items()}
            values[name].append(value)
    gate, up, down = (torch.stack(each) for each in values.values())
    return Experts(tensors, torch.cat([gate, up], 1), down)


class GptOss(NamedTuple):
    """Stacked, biased and interleaved. A rank's half of its width is not whole blocks of 32."""

    tensors: dict
    w1: torch.Tensor
    w2: torch.Tensor

    WIDTH = 96

    def __call__(self, x, ids, weights):
        activation = oracle.Activation("swiglu", 1.702, 1, 7, "interleaved")
        biases = {"bias1": self.tensors["gate_up_proj_bias"], "bias2": self.tensors["down_proj_bias"]}
        return oracle.fused_moe(x, self.w1, self.w2, ids, weights, activation=activation, **biases)


def gpt_oss():
    tensors, values = {}, []
    for name, (n, k) in {
        "gate_up_proj": (2 * GptOss.WIDTH, HIDDEN),
        "down_proj": (HIDDEN, GptOss.WIDTH),
    }.items():
        own, value = mxfp4(EXPERTS * n, k)
        tensors[f"{name}_blocks"] = own["weight"].view(EXPERTS, n, k // 32, 16)
        tensors[f"{name}_scales"] = own["weight_scale"].view(EXPERTS, n, k // 32)
        tensors[f"{name}_bias"] = (torch.randn(EXPERTS, n) * 4).bfloat16()  # which reach the clamp
        values.append(value.view(EXPERTS, n, k))
    return GptOss(tensors, *values)


def routing(tokens):
    return torch.rand(tokens, EXPERTS).argsort()[:, :TOP_K].int().contiguous(), torch.rand(tokens, TOP_K)
