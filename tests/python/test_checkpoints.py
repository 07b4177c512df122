"""Importing checkpoints, bit for bit."""

import numpy as np
import pytest
import torch
from support.arrays import BF16, FP16, FP32
from support.backends import every_device
from support.checkpoints import MAKERS, E, each_tensor, fp8, imported, positive
from support.compare import raises
from support.formats import E4M3, E5M2, E8M0, fp4_values, pack_words, random_bytes, same_bits

from moiety import QuantizedWeights

N, K = 200, 328  # partial blocks of every size


@pytest.mark.parametrize("kind", MAKERS)
@every_device
def test_every_value_is_unchanged(backend, kind):
    w, values = imported(kind, N, K, backend.device)
    assert w.shape == (E, N, K) and w.device.startswith(backend.device)
    assert w.dequantize().device.type == backend.device
    assert same_bits(w.dequantize(), values)
    assert same_bits(w.dequantize(BF16), values.to(BF16))


@pytest.mark.parametrize("kind", MAKERS)
@every_device
def test_lists_single_experts_and_any_strides(backend, kind):
    name, arguments, values = MAKERS[kind](N, K)
    arguments = each_tensor(lambda tensor: tensor.to(backend.device), arguments)
    importer = getattr(QuantizedWeights, name)
    assert same_bits(importer(**each_tensor(list, arguments)).dequantize(), values)
    assert same_bits(importer(**each_tensor(lambda tensor: tensor[1], arguments)).dequantize(), values[1:2])
    spaced = each_tensor(lambda tensor: torch.stack([tensor, tensor], -1)[..., 1], arguments)
    assert same_bits(importer(**spaced).dequantize(), values)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@every_device
def test_every_fp8_code(backend, dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).view(1, 256).to(backend.device)
    values = QuantizedWeights.from_fp8(codes, torch.ones(()).to(backend.device)).dequantize()
    torch.testing.assert_close(values[0], codes.float(), rtol=0, atol=0, equal_nan=True)


@every_device
def test_every_e8m0_scale(backend):
    scales = torch.arange(256, dtype=torch.uint8).view(256, 1)
    ones = torch.full((256, 16), 0x22, dtype=torch.uint8)
    values = QuantizedWeights.from_mxfp4(ones.to(backend.device), scales.to(backend.device)).dequantize()
    torch.testing.assert_close(
        values[0, :, :1].cpu(), scales.view(E8M0).float(), rtol=0, atol=0, equal_nan=True
    )


def test_the_scales_shape_gives_the_fp8_format():
    weight = torch.ones(2, 256, 384).to(E4M3)
    for shape, format, block in [
        ((), "fp8", (256, 384)),
        ((2,), "fp8", (256, 384)),
        ((2, 1, 1), "fp8", (256, 384)),
        ((2, 2), "fp8", (128, 384)),
        ((2, 256), "fp8_channel", (1, 384)),
        ((2, 256, 1), "fp8_channel", (1, 384)),
        ((2, 2, 3), "fp8_block", (128, 128)),
    ]:
        w = QuantizedWeights.from_fp8(weight, torch.ones(shape, dtype=BF16))
        assert (w.format, w.block) == (format, block)
    powers = torch.full((2, 2, 3), 128, dtype=torch.uint8).view(E8M0)
    assert QuantizedWeights.from_fp8(weight, powers).dequantize().unique().tolist() == [2]
    _, arguments, values = fp8(N, K, (64, 32))
    assert same_bits(QuantizedWeights.from_fp8(**arguments, block=(64, 32)).dequantize(), values)


def test_gptq_version_1_stores_each_zero_point_less_one():
    """Every q is 15. A stored 15 is a zero point of 0, which borrowed from its neighbour."""
    qweight, scales = torch.full((4, 8), -1, dtype=torch.int32), torch.ones(1, 8, dtype=FP16)
    qzeros = torch.tensor([[0x777770F7]], dtype=torch.int32)
    for version, first in [(1, [7, 15, 13]), (2, [8, 0, 15])]:
        w = QuantizedWeights.from_gptq(qweight, qzeros, scales, version=version)
        assert w.dequantize()[0, :3, 0].tolist() == first


def test_groups_in_order_and_symmetric_zero_points_take_no_room():
    _, arguments, _ = MAKERS["gptq"](256, 256)
    symmetric = arguments | {"qzeros": torch.full_like(arguments["qzeros"], 0x77777777)}
    w = QuantizedWeights.from_gptq(**symmetric, symmetric=True)
    assert (w.block, w.nbytes) == ((1, 32), E * 256 * (128 + 8 * 2))
    assert imported("gptq-act-order", 256, 256)[0].block == (1, 0)


def test_a_layout_does_not_follow_the_zero_points_values():
    _, arguments, _ = MAKERS["gptq"](64, 64)
    symmetric = arguments | {"qzeros": torch.full_like(arguments["qzeros"], 0x77777777)}
    assert QuantizedWeights.from_gptq(**symmetric).layout == QuantizedWeights.from_gptq(**arguments).layout
    ordered = QuantizedWeights.from_gptq(**arguments, act_order=True)
    assert ordered.layout == imported("gptq-act-order", 64, 64)[0].layout


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("version", [1, 2])
@every_device
def test_symmetric_gptq_under_the_other_versions_label(backend, version, bits):
    middle = 2 ** (bits - 1)

    def values(stored, **options):
        qzeros = pack_words(torch.as_tensor(stored).expand(1, 8), bits)
        tensors = torch.zeros(bits, 8, dtype=torch.int32), qzeros, torch.ones(1, 8, dtype=FP16)
        w = QuantizedWeights.from_gptq(*(t.to(backend.device) for t in tensors), version=version, **options)
        return w.dequantize().unique().tolist()

    own, other = (middle - 1, middle) if version == 1 else (middle, middle - 1)
    assert values(own) == values(own, symmetric=True) == values(other, symmetric=True) == [-middle]
    assert values(other, symmetric=False) == [-middle - (other - own)]
    with raises(ValueError, f"qzeros holds {other} everywhere|version is {version}|symmetric"):
        values(other)
    with raises(ValueError, "symmetric is set|qzeros holds other zero points"):
        values([own] * 7 + [other], symmetric=True)


def test_the_experts_of_a_list_may_be_stored_differently():
    weights = [torch.ones(4, 8).to(E4M3), torch.ones(8, 4).to(E4M3).T]
    w = QuantizedWeights.from_fp8(weights, [2.0, torch.tensor(3.0)])
    assert w.dequantize().amax((1, 2)).tolist() == [2, 3]
    with raises(ValueError, "scale has shape [3]|element 1 of the list"):
        QuantizedWeights.from_fp8(weights, [2.0, torch.ones(3)])


def test_a_group_size_is_inferred_only_if_one_fits():
    def size(k, groups, **options):
        q = torch.zeros(4, k, dtype=torch.int8)
        return QuantizedWeights.from_integers(q, torch.ones(4, groups), **options).block[1]

    assert [size(256, 2), size(2880, 23), size(2880, 30), size(100, 1)] == [128, 128, 96, 100]
    with raises(ValueError, "scales|2 groups for 192 columns|96 or of 128|group_size"):
        size(192, 2)
    assert [size(192, 2, group_size=96), size(192, 1, group_size=-1)] == [96, 192]


def test_a_scale_may_be_a_number():
    assert QuantizedWeights.from_fp8(torch.ones(2, 2).to(E4M3), 0.5).dequantize().unique().tolist() == [0.5]


def test_numpy_tensors_give_numpy_values():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    weight = np.arange(8).reshape(2, 4).astype(ml_dtypes.float8_e4m3fn)
    values = QuantizedWeights.from_fp8(weight, np.float32([2, 3])).dequantize()
    assert isinstance(values, np.ndarray)
    assert values.tolist() == [[[0, 2, 4, 6], [12, 15, 18, 21]]]


def compressed(format, **settings):
    """One matrix as compressed-tensors stores it, and as it reads it back."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments = quantization.QuantizationArgs(**settings)
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=arguments)
    weight = torch.randn(256, 384).to(BF16)
    rows, columns = arguments.block_structure or (1, arguments.group_size or 384)
    blocks = weight.view(256 // rows, rows, 384 // columns, columns)
    state = {"weight": weight}
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if arguments.strategy == "tensor":
        low, high = low.min(), high.max()
    state["weight_scale"], zero_point = calculate_qparams(
        low, high, arguments, state.get("weight_global_scale")
    )
    if not arguments.symmetric:
        state["weight_zero_point"] = zero_point
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"], weight


MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
SCHEMES = {
    "int4": ("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
    "int4-zeros": (
        "pack-quantized",
        {"num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": False},
    ),
    "int8-zeros": ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
    "int4-tensor": ("pack-quantized", {"num_bits": 4, "strategy": "tensor", "symmetric": False}),
    "int8-tensor": ("int-quantized", {"num_bits": 8, "strategy": "tensor"}),
    "fp8": ("float-quantized", {"type": "float", "strategy": "tensor"}),
    "fp8_block-groups": ("float-quantized", {"type": "float", "strategy": "group", "group_size": 64}),
    "fp8_block-64": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [64, 64]}),
    "int8-unpacked": ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
    "fp8_channel": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "fp8_block": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [128, 128]}),
    "mxfp8": ("mxfp8-quantized", MX | {"num_bits": 8}),
    "mxfp4": ("mxfp4-pack-quantized", MX | {"num_bits": 4}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": E4M3},
    ),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_what_compressed_tensors_packs(scheme):
    format, settings = SCHEMES[scheme]
    stored, expected, original = compressed(format, **settings)
    if "weight" in stored:
        stored["weight_packed"] = stored.pop("weight")
    w = QuantizedWeights.from_compressed_tensors(
        **stored, group_size=settings.get("group_size"), block=settings.get("block_structure")
    )
    assert w.format == scheme.partition("-")[0]
    assert torch.equal(w.dequantize(expected.dtype)[0], expected)
    assert (expected - original).float().norm() < 0.2 * original.float().norm()


def test_compressed_tensors_with_an_order_of_its_own():
    """Its groups of a shuffled matrix are the shuffled groups of the matrix."""
    stored, expected, _ = compressed("pack-quantized", num_bits=4, strategy="group", group_size=32)
    order = torch.randperm(12)
    stored |= {
        "weight_scale": stored["weight_scale"][:, order],
        "weight_g_idx": order.argsort().repeat_interleave(32),
    }
    assert torch.equal(QuantizedWeights.from_compressed_tensors(**stored).dequantize(BF16)[0], expected)


def test_mxfp4_as_transformers_reads_gpt_oss():
    integration = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = random_bytes(E, 24, 5, 16), random_bytes(E, 24, 5, low=100, high=150)
    expected = integration.convert_moe_packed_tensors(blocks, scales, dtype=FP32).cpu().mT
    assert torch.equal(QuantizedWeights.from_mxfp4(blocks, scales).dequantize(), expected)
    assert torch.equal(QuantizedWeights.from_mxfp4(list(blocks), list(scales)).dequantize(), expected)
    assert torch.equal(expected[..., :32], fp4_values(blocks[:, :, 0]) * 2.0 ** (scales[..., :1] - 127.0))


def test_fp8_blocks_as_transformers_writes_and_reads_them():
    integration = pytest.importorskip("transformers.integrations.finegrained_fp8")
    transformers = pytest.importorskip("transformers")
    quantizer = type("Quantizer", (), {"quantization_config": transformers.FineGrainedFP8Config()})()
    stored = integration.Fp8Quantize(quantizer).convert({"w.weight": [torch.randn(E, 256, 384)]})
    weight, scale = stored["w.weight"], stored["w.weight_scale_inv"]
    expected = integration.Fp8Dequantize(quantizer)._dequantize_one(weight, scale, FP32)
    assert torch.equal(QuantizedWeights.from_fp8(weight, scale).dequantize(), expected)


@pytest.mark.parametrize(
    ("kind", "change", "error", "words"),
    [
        (
            "fp8-block",
            {"scale": positive(E, 2, 2)},
            ValueError,
            "scale has shape [3, 2, 2]|expected [3, 2, 3]",
        ),
        ("fp8-block", {"scale": positive(2, 2, 3)}, ValueError, "scale has shape [2, 2, 3]|[3, any, any]"),
        ("fp8-block", {"scale": positive(E, 7)}, ValueError, "scale has shape [3, 7]|[3, 200] for the rows"),
        (
            "fp8-block",
            {"scale": positive(E, 4)},
            ValueError,
            "scale has shape [3, 4]|[3, 2] for the two halves",
        ),
        ("fp8-block", {"scale": None}, ValueError, "scale is missing"),
        ("fp8-block", {"block": (64, 64)}, ValueError, "scale|expected [3, 4, 6]"),
        ("fp8-block", {"block": 64}, TypeError, "block|pair"),
        ("fp8-block", {"weight": torch.ones(E, N, K)}, TypeError, "weight has dtype float32|float8_e4m3fn"),
        ("fp8-block", {"weight": torch.ones(K).to(E4M3)}, ValueError, "weight has shape [328]|[E, N, K]"),
        ("fp8-block", {"weight": [torch.ones(N, K).to(E4M3)] * 2}, ValueError, "scale must be a list"),
        (
            "gptq",
            {"scales": positive(E, 11, N + 8)},
            ValueError,
            "scales|[3, 11, 208]|expected [3, any, 200]",
        ),
        ("gptq", {"qzeros": torch.ones(E, 10, 25).int()}, ValueError, "qzeros|expected [3, 11, 25]"),
        ("gptq", {"g_idx": torch.full((E, K), 11)}, ValueError, "g_idx holds 11|0 to 10"),
        ("gptq", {"g_idx": torch.zeros(E, 8).int()}, ValueError, "g_idx|expected [3, 328]"),
        ("gptq", {"bits": 3}, ValueError, "bits is 3|4 or 8"),
        ("gptq", {"version": 3}, ValueError, "version must be 1 or 2"),
        ("awq", {"group_size": 32}, ValueError, "scales|6 groups|expected 11"),
        ("mxfp4", {"scales": random_bytes(E, N, 10)}, ValueError, "scales|expected [3, 200, 11]"),
        ("mxfp4", {"scales": positive(E, N, 11)}, TypeError, "scales has dtype float32"),
        ("nvfp4-modelopt", {"weight_scale_2": None}, ValueError, "exactly one"),
        ("nvfp4-modelopt", {"weight_scale_2": positive(5)}, ValueError, "global scale has shape [5]"),
        ("int4-groups", {"q": torch.full((E, N, K), 8).char()}, ValueError, "q holds 8|-8 to 7"),
        ("int4-groups", {"zeros": positive(E, N)}, ValueError, "zeros has shape [3, 200]|scales"),
    ],
)
def test_a_bad_checkpoint_is_refused(kind, change, error, words):
    name, arguments, _ = MAKERS[kind](N, K)
    with raises(error, f"{name}: |{words}"):
        getattr(QuantizedWeights, name)(**arguments | change)


def test_packed_integers_need_their_shape():
    packed, scale = torch.zeros(4, 8, dtype=torch.int32), torch.ones(4, 1)
    with raises(ValueError, "weight_shape is missing"):
        QuantizedWeights.from_compressed_tensors(packed, scale)
    with raises(ValueError, "weight_packed|weight_shape gives 128 columns|16 words"):
        QuantizedWeights.from_compressed_tensors(packed, scale, torch.tensor([4, 128]))


def test_unpacked_integers_must_fit_their_bits():
    with raises(ValueError, "weight_packed holds 100 at [0, 0, 1]|-8 to 7"):
        QuantizedWeights.from_compressed_tensors(torch.tensor([[1, 100]]).char(), torch.ones(1, 1), bits=4)
