"""`load_layer` on the small ways in which exporters differ. The tensors say more than their labels."""

import pytest
import torch
from support.arrays import BF16, FP16
from support.backends import every_device
from support.checkpoints import MAKERS, E, awq, fp8, gptq, positive
from support.compare import assert_layer_close, raises
from support.folders import BLOCK, HIDDEN, SHAPES, WIDTH, others, per_expert, random, write
from support.formats import E4M3, pack_words, same_bits, spread

import moiety

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def maker(make, change=lambda tensors: {}, **names):
    """A function from a shape to a projection's stacked tensors and their values."""

    def made(n, k):
        _, arguments, values = make(n, k)
        tensors = {
            names.get(name, name): value for name, value in arguments.items() if torch.is_tensor(value)
        }
        return tensors | change(tensors), values

    return made


def in_gptq(change=lambda tensors: {}, **settings):
    return maker(lambda n, k: gptq(n, k, **{"group": 128} | settings), change)


def symmetric_gptq(stored, bits=4):
    def make(n, k):
        q, scales = torch.randint(2**bits, (E, k, n)), positive(E, k // 128, n, dtype=FP16)
        tensors = {"qweight": pack_words(q.mT, bits).mT, "scales": scales}
        if stored is not None:
            tensors["qzeros"] = pack_words(torch.full(scales.shape, stored), bits)
        return tensors, ((q - 2 ** (bits - 1)) * spread(scales.float(), (128, 1), (k, n))).mT

    return make


def compressed_integers(bits, group, **more):
    def make(n, k):
        q, scales = torch.randint(2**bits, (E, n, k)), positive(E, n, k // group, dtype=BF16)
        tensors = {"weight_packed": pack_words(q, bits), "weight_scale": scales}
        tensors |= {"weight_shape": torch.tensor([[n, k]] * E)} | more
        return tensors, (q - 2 ** (bits - 1)) * spread(scales.float(), (1, group), (n, k))

    return make


def quark_int4(signed):
    def make(n, k):
        q, zeros = (torch.randint(16, (E, rows, n)) - 8 * signed for rows in (k, k // 64))
        scales = positive(E, k // 64, n, dtype=BF16)
        tensors = {"weight": q, "weight_zero_point": zeros}
        tensors = {part: pack_words(codes & 15, 4, AWQ_ORDER) for part, codes in tensors.items()}
        values = (q - spread(zeros, (64, 1), (k, n))) * spread(scales.float(), (64, 1), (k, n))
        return tensors | {"weight_scale": scales}, values.mT

    return make


def int8_rows(n, k):
    q, scales = torch.randint(-128, 128, (E, n, k), dtype=torch.int8), positive(E, n)
    return {"weight": q, "weight_scale": scales}, q * scales[..., None]


def dividing_fp8(n, k):
    weight, scales = torch.randn(E, n, k).to(E4M3), 2.0 ** torch.randint(3, 9, (E, n))
    return {"weight": weight, "weight_scale_inv": scales}, weight.float() / scales[..., None]


def unquantized(n, k):
    weight = random(E, n, k)
    return {"weight": weight}, weight.float()


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | more


def quark(dtype, inputs=None):
    scheme = {"weight": {"dtype": dtype, "group_size": 64}, "input_tensors": inputs}
    return {"quant_method": "quark", "global_quant_config": scheme, "export": {"pack_method": "reorder"}}


def auto_round(packing):
    return {"quant_method": "auto-round", "bits": 4, "sym": False, "packing_format": packing}


def groups(*schemes, targets=("Linear",)):
    listed = {str(n): {"targets": list(targets), "weights": scheme} for n, scheme in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": listed}


NVFP4 = maker(MAKERS["nvfp4-modelopt"])
MXFP4 = maker(MAKERS["mxfp4"], blocks="weight", scales="weight_scale")
FP8_BLOCKS = maker(MAKERS["fp8-block"], scale="weight_scale_inv")
FP8_TENSORS = maker(MAKERS["fp8-tensor"], scale="weight_scale")
EMPTY = torch.zeros(E, 0, dtype=torch.int32)

SCHEMES = {
    "nvfp4 labelled fp8": (FP8 | {"moe_quant_algo": "NVFP4"}, NVFP4),
    "nvfp4 with no label": (None, NVFP4),
    "modelopt w4a16": (modelopt("W4A16_NVFP4", group_size=16), NVFP4),
    "modelopt mxfp4": (modelopt("MXFP4", group_size=32), MXFP4),
    "modelopt int8": (modelopt("W8A16"), int8_rows),
    "modelopt blocks": (
        modelopt("FP8_PB_WO", group_size=64),
        maker(
            lambda n, k: fp8(n, k, (64, 64), squeeze=lambda s: s[:, :, None, :, None]), scale="weight_scale"
        ),
    ),
    "modelopt blocks in one row": (
        modelopt("FP8_PB_WO"),
        maker(
            lambda n, k: fp8(n, k, (128, 128), squeeze=lambda s: s[:, :, None, :, None]), scale="weight_scale"
        ),
    ),
    "fp8 tensors labelled blocks": (FP8, FP8_TENSORS),
    "fp8 rows with more axes": (
        {"quant_method": "fp8"},
        maker(lambda n, k: fp8(n, k, (1, 0), squeeze=lambda s: s[:, None]), scale="weight_scale"),
    ),
    "gptqmodel fp8": ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, dividing_fp8),
    "auto-round gptq": (auto_round("auto_round:auto_gptq"), in_gptq(lambda _: {"g_idx": EMPTY})),
    "auto-round gptqmodel": (auto_round("auto_round:gptqmodel"), in_gptq(version=2)),
    "auto-round's own": (auto_round("auto_round"), in_gptq(version=2)),
    "auto-round awq": (auto_round("auto_round:auto_awq"), maker(awq)),
    "gptq 8 bits by a rule": (GPTQ | {"dynamic": {"+:.*experts.*": {"bits": 8}}}, in_gptq(bits=8, group=32)),
    "gptq symmetric": (GPTQ | {"sym": True}, symmetric_gptq(7)),
    "gptq v2 labelled v1": (GPTQ | {"sym": True}, symmetric_gptq(8)),
    "gptq v1 labelled v2": (GPTQ | {"sym": True, "format": "gptq_v2", "bits": 8}, symmetric_gptq(127, 8)),
    "gptq with no zeros": (GPTQ | {"sym": True}, symmetric_gptq(None)),
    "compressed, other targets": (
        groups({"num_bits": 8, "group_size": 128}, {"num_bits": 4, "group_size": 32}, targets=["re:.*fc$"]),
        compressed_integers(4, 32),
    ),
    "compressed, empty parts": (
        groups({"num_bits": 4, "group_size": 32}),
        compressed_integers(4, 32, weight_g_idx=EMPTY, weight_zero_point=EMPTY, weight_shape=EMPTY),
    ),
    "compressed fp8 with zeros": (
        groups({"num_bits": 8, "type": "float"}),
        maker(
            MAKERS["fp8-tensor"],
            lambda _: {"weight_zero_point": torch.zeros(E, 1).to(E4M3)},
            scale="weight_scale",
        ),
    ),
    "quark fp8": (quark("fp8_e4m3"), FP8_TENSORS),
    "quark mxfp4": (quark("fp4"), MXFP4),
    "quark int8": (quark("int8"), int8_rows),
    "quark int4": (quark("int4"), quark_int4(True)),
    "quark uint4": (quark("uint4"), quark_int4(False)),
}


def checkpoint(*makes):
    """Expert e is made by makes[e], or by the last. It gives the tensors, and the values of w1 and w2."""
    tensors, values = others(), []
    for projection, shape in SHAPES.items():
        own = []
        for expert in range(E):
            stacks, each = makes[min(expert, len(makes) - 1)](*shape)
            tensors |= {f"{BLOCK}experts.{expert}.{projection}.{part}": t[0] for part, t in stacks.items()}
            own.append(each[0])
        values.append(torch.stack(own))
    return tensors, torch.cat(values[:2], 1), values[2]


def as_shared(tensors):
    return {n.replace("experts.0", "shared_experts"): t for n, t in tensors.items() if "experts.0" in n}


def assert_holds(layer, w1, w2):
    assert torch.equal(layer.w1.dequantize(), w1) and torch.equal(layer.w2.dequantize(), w2)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_value_is_unchanged(tmp_path, scheme):
    settings, make = SCHEMES[scheme]
    tensors, w1, w2 = checkpoint(make)
    assert_holds(moiety.load_layer(write(tmp_path, tensors, quantization_config=settings)), w1, w2)


MIXED = {
    "groups": (GPTQ, in_gptq(), in_gptq(group=32), in_gptq()),
    "bits": (GPTQ, in_gptq(), in_gptq(bits=8, group=64)),
    "act-order": (GPTQ, in_gptq(act_order=True, group=32), in_gptq(bits=8), in_gptq(group=64)),
    "symmetry": (GPTQ, symmetric_gptq(7), in_gptq()),
    "compressed": (groups(), compressed_integers(4, 32), compressed_integers(8, 128), int8_rows),
    "scales' dtypes": (GPTQ, in_gptq(), in_gptq(lambda tensors: {"scales": tensors["scales"].float()})),
}


@pytest.mark.parametrize("kind", MIXED)
def test_experts_that_differ_take_a_common_exact_form(tmp_path, kind):
    settings, *makes = MIXED[kind]
    tensors, w1, w2 = checkpoint(*makes)
    assert_holds(moiety.load_layer(write(tmp_path, tensors, quantization_config=settings)), w1, w2)


@pytest.mark.parametrize("other", [unquantized, NVFP4])
def test_experts_with_no_form_in_common_are_dequantized(tmp_path, other):
    tensors, w1, w2 = checkpoint(FP8_BLOCKS, other, FP8_BLOCKS)
    layer = moiety.load_layer(write(tmp_path, tensors, quantization_config=FP8), dtype="float32")
    assert torch.equal(layer.w1, w1) and torch.equal(layer.w2, w2)


@pytest.mark.parametrize(
    ("settings", "routed", "shared"),
    [(FP8 | {"moe_quant_algo": "NVFP4"}, NVFP4, FP8_BLOCKS), (GPTQ, in_gptq(), in_gptq(bits=8))],
)
def test_a_shared_expert_in_another_format(tmp_path, settings, routed, shared):
    (tensors, w1, w2), (source, s1, s2) = checkpoint(routed), checkpoint(shared)
    layer = moiety.load_layer(write(tmp_path, tensors | as_shared(source), quantization_config=settings))
    assert_holds(layer, w1, w2)
    assert_holds(layer.shared, s1[:1], s2[:1])


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_nvfp4_in_either_order(tmp_path, transposed):
    tensors, values = others(), []
    for projection, shape in {"gate_up_proj": (2 * WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}.items():
        stacks, _ = NVFP4(*shape)
        values.append(moiety.QuantizedWeights.from_nvfp4(*[*stacks.values()][:2], torch.full((E,), 0.25)))
        for suffix, part in {"": "weight", "_weight_scale": "weight_scale"}.items():
            tensors[f"{BLOCK}experts.{projection}{suffix}"] = stacks[part].mT if transposed else stacks[part]
        for part in ("weight_scale_2", "input_scale"):
            tensors[f"{BLOCK}experts.{projection}_{part}"] = torch.tensor(0.25)
    write(tmp_path, tensors, model_type="llama4_text", quantization_config=modelopt("NVFP4"))
    assert_holds(moiety.load_layer(tmp_path), *(each.dequantize() for each in values))


def test_a_quantized_router_keeps_its_values(tmp_path):
    tensors, *_ = checkpoint(FP8_TENSORS)
    stacks, values = FP8_TENSORS(E, HIDDEN)
    tensors |= {f"{BLOCK}gate.{part}": stack[0] for part, stack in stacks.items()}
    layer = moiety.load_layer(write(tmp_path, tensors, quantization_config=FP8))
    assert same_bits(layer.router_weight, values[0])

    tensors[BLOCK + "gate.input_scale"], x = torch.tensor(2.0**-9), torch.randn(5, HIDDEN).to(BF16)
    rounded = (x.float() * 512).clamp(-448, 448).to(E4M3).float() / 512
    static = moiety.load_layer(write(tmp_path, tensors, quantization_config=FP8))
    assert_layer_close(static(x), layer(x, rounded @ values[0].T).double())


def test_zeros_for_a_bias_may_be_missing_for_one_expert(tmp_path):
    tensors, *_ = checkpoint(in_gptq())
    tensors[BLOCK + "experts.1.down_proj.bias"] = torch.zeros(HIDDEN)
    assert (
        moiety.load_layer(write(tmp_path, tensors, quantization_config=GPTQ, torch_dtype=None)).bias2 is None
    )
    assert moiety.load_layer(tmp_path).dtype == FP16


def with_input_scales(tensors, scales):
    for projection in SHAPES:
        tensors |= per_expert(projection, {"input_scale": torch.tensor(scales)})
    return tensors


def test_an_expert_that_calibration_missed_takes_the_others_scale(tmp_path):
    tensors = with_input_scales(checkpoint(FP8_TENSORS)[0], [0.5, 0.0, 4.0])
    tensors = {
        name: tensor for name, tensor in tensors.items() if name != BLOCK + "experts.2.down_proj.input_scale"
    }
    layer = moiety.load_layer(write(tmp_path, tensors, quantization_config=FP8))
    assert (layer.x_scale, layer.hidden_scale) == (4, 0.5)


@every_device
def test_static_scales_reach_the_shared_expert(backend, tmp_path):
    tensors = with_input_scales(checkpoint(FP8_TENSORS)[0], [2.0**-10, 0.5, 0.5])
    write(tmp_path, tensors | as_shared(tensors), quantization_config=FP8)
    layer, plain = (
        moiety.load_layer(tmp_path, device=backend.device, **settings)
        for settings in ({}, {"x_scale": None, "hidden_scale": None})
    )
    assert (layer.x_scale, layer.shared.x_scale, layer.shared.hidden_scale) == (0.5, 2.0**-10, 2.0**-10)
    assert (plain.x_scale, plain.shared.x_scale, plain.shared.hidden_scale) == (None, None, None)


@pytest.mark.parametrize(
    ("settings", "makes", "scales", "words"),
    [
        (modelopt("W4A8_MXFP4_FP8"), [MXFP4], True, "input_scale is a static FP8 scale|these are mxfp4"),
        (quark("fp4", {"dtype": "fp8_e4m3"}), [MXFP4], True, "input_scale is a static FP8 scale"),
        (FP8, [unquantized], True, "these are unquantized"),
        (FP8, [FP8_TENSORS, unquantized], True, "these are of mixed formats"),
        (FP8 | {"activation_scheme": "static"}, [FP8_TENSORS], False, "gate_proj.input_scale is missing"),
    ],
)
def test_a_static_scale_that_cannot_be_applied(tmp_path, settings, makes, scales, words):
    tensors, *_ = checkpoint(*makes)
    write(
        tmp_path, with_input_scales(tensors, [1.0] * E) if scales else tensors, quantization_config=settings
    )
    with raises(ValueError, f"{words}|pass x_scale=None and hidden_scale=None"):
        moiety.load_layer(tmp_path)
    assert moiety.load_layer(tmp_path, x_scale=None, hidden_scale=None).x_scale is None


def without(make, part):
    def made(n, k):
        tensors, values = make(n, k)
        return {name: tensor for name, tensor in tensors.items() if name != part}, values

    return made


@pytest.mark.parametrize(
    ("settings", "make", "words"),
    [
        (GPTQ | {"desc_act": True}, without(in_gptq(act_order=True), "g_idx"), "g_idx is missing|desc_act"),
        (GPTQ, without(in_gptq(), "qzeros"), "qzeros is missing"),
        (GPTQ, in_gptq(lambda tensors: {"qzeros": tensors["qzeros"][..., ::2]}), "qzeros has 2 bits"),
        (groups({"num_bits": 4, "symmetric": False}), compressed_integers(4, 32), "zero_point is missing"),
        (groups({"num_bits": 4, "actorder": "group"}), compressed_integers(4, 32), "g_idx is missing"),
        (modelopt("NVFP4"), without(NVFP4, "weight_scale_2"), "weight_scale_2 is missing"),
    ],
)
def test_a_part_that_the_values_depend_on_is_named(tmp_path, settings, make, words):
    with raises(ValueError, f"experts.0.gate_proj.|{words}"):
        moiety.load_layer(write(tmp_path, checkpoint(make)[0], quantization_config=settings))
