"""Low-rank adapters in the kernels, against weights that are merged in float64."""

import pytest
import torch
from support import gradients
from support import lora as reference
from support.arrays import BF16, FP16, FP32, name_of
from support.backends import (
    TACTICS,
    Backend,
    every_device,
    every_family,
    every_tactic,
    first_of_each_family,
    native,
    on,
    tactics_of,
)
from support.card import half
from support.compare import assert_close, assert_exact, raises, relative_error
from support.formats import FORMATS
from support.lora import (
    as_pair,
    each_factor,
    factors_of,
    integers,
    layer_call,
    normal,
    on_cpu,
    random_lora,
    some_adapters,
)
from support.oracle import LAYOUTS, Activation

import moiety
from moiety import LoRA

SIZES = (3, 0, 171, 40)
GPU_FAMILIES = first_of_each_family(TACTICS["cuda"])
once_on_the_cpu = on([Backend("cpu"), *GPU_FAMILIES])


def integer_gemm(device, n=144, k=72, sizes=SIZES, dtype=None):
    """Every sum is exact, and so is every shrunk row."""
    dtype = dtype or half(device)
    return {
        "x": integers(sum(sizes) + 2, k).to(device, dtype),
        "w": integers(len(sizes), n, k).to(device, dtype),
        "offsets": torch.tensor(sizes).cumsum(0).to(device),
    }


def integer_lora(call, rank, halved=False, **options):
    experts, n, k = call["w"].shape
    x = call["x"]
    return random_lora((experts, n // (1 + halved), k), rank, x.dtype, x.device, draw=integers, **options)


def check_exact(backend, call, **options):
    expected = reference.grouped_gemm(**on_cpu(call)).detach()
    assert_exact(backend.grouped_gemm(**call, **options).cpu(), expected, call["offsets"].cpu())


@every_tactic
def test_one_adapter_joins_every_tactic(backend):
    call = integer_gemm(backend.device)
    check_exact(backend, call | {"lora": integer_lora(call, 24, wide="ab"), "alpha": 0.5})


@every_tactic
def test_pairs_of_several_adapters_join_every_tactic(backend):
    call = integer_gemm(backend.device) | {"activation": "reglu"}
    pair = (
        integer_lora(call, 5, True, count=3, scale=1.0),
        integer_lora(call, 17, True, count=3, wide="b", scale=-0.5),
    )
    check_exact(backend, call | {"lora": pair, "adapters": some_adapters(call["x"], 3)}, out_dtype=FP32)


@every_tactic
def test_a_tile_takes_many_steps_of_many_adapters(backend):
    call = integer_gemm(backend.device, sizes=(1, 2, 171, 5))
    call |= {"lora": integer_lora(call, 36, count=5), "adapters": some_adapters(call["x"], 5)}
    check_exact(backend, call, out_dtype=FP32)


@on([backend for backend in tactics_of("cuda", "packed", choosy=True) if backend.family != "simt"])
def test_runs_of_adapters_join_every_packed_tactic(backend):
    """An adapter has all of some eights of rows, a part of others, and none of the rest. One is all NaN."""
    call = integer_gemm(backend.device, k=128, sizes=(160, 43))
    adapters = torch.tensor([2, 0, -1, 1, 3, 0]).repeat_interleave(torch.tensor([16, 61, 11, 40, 8, 69]))
    lora = integer_lora(call, 8, count=4)
    lora.b[3] = torch.nan
    w = moiety.QuantizedWeights.from_integers(
        call["w"].cpu().char(), torch.ones(2, 144, 1).to(call["x"].dtype), bits=4, group_size=128
    )
    out = backend.grouped_gemm(**call | {"w": w.to("cuda")}, lora=lora, adapters=adapters.cuda()).cpu()
    lora.b[3] = 0
    expected = reference.grouped_gemm(**on_cpu(call | {"lora": lora, "adapters": adapters})).detach()
    assert out[adapters == 3].isnan().all()
    assert_exact(out[adapters != 3], expected[adapters != 3])


@once_on_the_cpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_either_of_a_pair_may_be_missing(backend, layout):
    call = integer_gemm(backend.device, sizes=(20, 7)) | {"activation": Activation("reglu", layout=layout)}
    only = integer_lora(call, 8, True)
    check_exact(
        backend,
        call | {"lora": (only, None) if "32" in layout or layout == "up_gate" else (None, only)},
        out_dtype=FP32,
    )


def transposed(factor):
    return factor.mT.contiguous().mT


def scattered(factor):
    room = factor.new_full((*factor.shape[:-1], 3 * factor.shape[-1] + 1), torch.nan)
    return room[..., 1::3].copy_(factor)


def experts_innermost(factor):
    return factor.movedim(-3, -1).contiguous().movedim(-1, -3)


@every_device
@pytest.mark.parametrize(
    ("rank", "options", "arrange"),
    [
        (1, {"shared": "a"}, transposed),
        (16, {"shared": "b", "wide": "a"}, scattered),
        (256, {"shared": "ab", "wide": "b"}, torch.clone),
        (33, {"count": 2}, experts_innermost),
    ],
    ids=["1", "16", "256", "33"],
)
def test_any_rank_and_strides(backend, rank, options, arrange):
    call = integer_gemm(backend.device, n=40, k=536, sizes=(35, 2))
    call["lora"] = each_factor(arrange, integer_lora(call, rank, scale=1.0, **options))
    if "count" in options:
        call["adapters"] = some_adapters(call["x"], 2).int()
    check_exact(backend, call, out_dtype=FP32)


@every_device
def test_only_the_first_adapter_is_aligned(backend):
    def spaced(factor):
        room = factor.new_full((len(factor), factor[0].numel() + 1), torch.nan)
        return room[:, :-1].view(factor.shape).copy_(factor)

    call = integer_gemm(backend.device, sizes=(35, 2))
    call["lora"] = each_factor(spaced, integer_lora(call, 8, count=3))
    check_exact(backend, call | {"adapters": some_adapters(call["x"], 3)}, out_dtype=FP32)


@every_device
@pytest.mark.parametrize("max_sms", [1, None])
def test_runs_of_adapters_in_many_uneven_groups(backend, max_sms):
    """One block of the shrink takes every tile, or many take turns at a tile's adapters."""
    sizes = (0, 300, *[0] * 40, *[1, 0, 2] * 14, 33, 17, 0)
    call = integer_gemm(backend.device, n=8, k=1064, sizes=sizes)
    adapters = some_adapters(call["x"], 2)
    adapters[40:290] = torch.tensor([1, -1, 0]).repeat_interleave(torch.tensor([15, 35, 200]))
    call |= {"lora": integer_lora(call, 20, count=2, scale=1.0), "adapters": adapters}
    check_exact(backend, call, out_dtype=FP32, max_sms=max_sms)


@every_device
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=name_of)
def test_odd_sizes_in_every_dtype(backend, dtype):
    call = integer_gemm(backend.device, n=37, k=43, sizes=(5, 0, 34), dtype=dtype)
    check_exact(backend, call | {"lora": integer_lora(call, 7), "bias": integers(3, 37).to(backend.device)})


@every_device
@pytest.mark.parametrize(("n", "k", "sizes"), [(16, 0, (3,)), (0, 16, (3,)), (16, 16, (0, 0))])
def test_empty_products(backend, n, k, sizes):
    call = integer_gemm(backend.device, n, k, sizes)
    check_exact(backend, call | {"lora": integer_lora(call, 4)})


def check_quantized(backend, name, **options):
    """The adapter's part alone, which no rounding of the weights or of x disturbs."""
    call = integer_gemm(backend.device, n=256, k=256, sizes=(70, 9))
    q = moiety.quantize(normal(2, 256, 256).to(call["x"].dtype), name).to(backend.device)
    adapted = {"lora": integer_lora(call, 8, count=2), "adapters": some_adapters(call["x"], 2)}
    expected = reference.grouped_gemm(**on_cpu(call | adapted | {"w": torch.zeros(2, 256, 256)})).detach()
    call |= {"w": q, "out_dtype": FP32} | options
    added = backend.grouped_gemm(**call | adapted).cpu() - backend.grouped_gemm(**call).cpu()
    assert_exact(added.round(), expected)
    assert (added - expected).abs().max() < 1e-3


@every_device
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_takes_an_adapter(backend, name):
    check_quantized(backend, name)


@on(tactics_of("cuda", "packed"))
def test_every_tactic_of_packed_weights_takes_an_adapter(backend):
    check_quantized(backend, "nvfp4")


@on(tactics_of("cuda", "fp8"))
def test_every_tactic_of_fp8_takes_an_adapter(backend):
    check_quantized(backend, "fp8_block")


@every_device
@pytest.mark.parametrize("precision", ["fp8", "fp4"])
def test_rows_of_a_lower_precision_take_an_adapter(backend, precision):
    check_quantized(backend, "mxfp4", precision=precision)


@every_family
def test_a_broken_adapter_reaches_only_its_own_rows(backend):
    call = integer_gemm(backend.device, sizes=(30, 9))
    lora, adapters = integer_lora(call, 8, count=2), some_adapters(call["x"], 2)
    call |= {"lora": lora, "adapters": adapters}
    sound, others = backend.grouped_gemm(**call).cpu(), adapters.cpu() != 1
    lora.a[1], lora.b[1] = torch.nan, torch.inf
    broken = backend.grouped_gemm(**call).cpu()
    assert torch.equal(broken[others], sound[others])
    assert broken[:39][~others[:39]].isnan().all()


def without(call, name):
    return {key: value for key, value in call.items() if key != name}


LAYERS = {
    "both": layer_call,
    "only_lora1": lambda device: without(layer_call(device), "lora2"),
    "only_lora2": lambda device: without(layer_call(device, wide="ab"), "lora1"),
    "several": lambda device: layer_call(device, count=3, shared="a", wide="a"),
    "shared_b": lambda device: layer_call(device, tokens=150, shared="b"),
    "weight_on_input": lambda device: layer_call(device) | {"weight_on_input": True},
    "shard": lambda device: layer_call(device) | {"first_expert": 1},
    "float16": lambda device: layer_call(device, FP16, count=2, wide="a"),
    "float32": lambda device: layer_call(device, FP32, hidden=50, width=21, count=2),
    **{
        layout: lambda device, layout=layout: as_pair(layer_call(device, width=40), layout)
        for layout in LAYOUTS
    },
}


def check_layer(backend, call, values=None):
    """`values` stand in for quantized weights."""
    exact = call | (values or {})
    out, _ = gradients.forward(backend, call)
    assert_close(out.cpu(), reference.fused_moe(**on_cpu(exact)).detach(), roundings=3)
    names = [name for name in ("x", "weights", "w1", "w2", "lora1", "lora2") if name in call]
    names = [name for name in names if name not in (values or {})]
    dout = gradients.random_like(call["x"])
    found = gradients.backward(backend, call, dout)
    actual = reference.leaves_of({name: getattr(found, name) for name in names}, names)
    expected = reference.expected_gradients(reference.fused_moe, exact, dout, names)
    for index, (ours, right, operand) in enumerate(
        zip(actual, expected, reference.leaves_of(call, names), strict=True)
    ):
        assert ours.dtype == operand.dtype
        limit = 1e-4 if call["x"].dtype == FP32 else 1e-2
        ours, right = (g.cpu().flatten(0, 1) if g.ndim == 4 else g.cpu() for g in (ours, right))
        gradients.assert_gradient_close(ours, right, f"gradient {index}", limit)


@every_family
def test_both_passes_in_every_family(backend):
    check_layer(backend, LAYERS["several"](backend.device))


@every_device
@pytest.mark.parametrize("case", LAYERS)
def test_both_passes(backend, case):
    check_layer(backend, LAYERS[case](backend.device))


@every_device
@pytest.mark.parametrize("name", ["int4", "mxfp4"])
def test_both_passes_through_quantized_weights(backend, name):
    call = layer_call(backend.device, width=128, wide="ab")
    quantized = {key: moiety.quantize(call[key].cpu(), name) for key in ("w1", "w2")}
    values = {key: q.dequantize(FP32) for key, q in quantized.items()}
    check_layer(backend, call | {key: q.to(backend.device) for key, q in quantized.items()}, values)


@pytest.mark.slow
@every_device
def test_each_expert_keeps_its_factors_when_a_few_are_dequantized_at_a_time(backend):
    """w1 would take 72 MiB in 16 bits. Its experts are all alike, and only two late ones have rows."""
    few = layer_call(backend.device, tokens=8, experts=3, hidden=1024, width=1024)
    many = few | {"ids": few["ids"] + 15}
    for name in ("w1", "w2"):
        q = moiety.quantize(few[name][:1].cpu(), "int8").to(backend.device)
        few[name], many[name] = q[[0] * 3], q[[0] * 18]
    for name in ("lora1", "lora2"):
        many[name] = each_factor(lambda factor: torch.cat([-factor] * 5 + [factor]), few[name])
    dout = gradients.random_like(few["x"])
    options = {"needs": ["x"], "tactic": gradients.dequantizing_tactic(backend.device)}
    ours, right = (gradients.backward(backend, call, dout, **options).x for call in (many, few))
    assert_close(ours.cpu(), right.cpu().double())


@pytest.mark.slow
@every_device
def test_slabs_of_columns_take_their_own_part_of_b(backend):
    call = layer_call(backend.device, tokens=1400, hidden=2824, width=8)
    call["ids"] = torch.nn.functional.pad(call["ids"], (0, 62), value=-1)
    call["ids"][:-20] = -1
    call["weights"] = call["weights"].repeat(1, 32)
    assert moiety.explain(moiety.fused_moe, **call).workspace_bytes < 1400 * 64 * 2824 * 2
    last = call | {name: call[name][-20:] for name in ("x", "ids", "weights")}
    assert_close(
        moiety.fused_moe(**call)[-20:].cpu(), reference.fused_moe(**on_cpu(last)).detach(), roundings=3
    )


@every_device
def test_fp8_weights_leave_the_adapters_their_16_bit_rows(backend):
    """w2 is 0, so only lora2 reads the activations; and w1 is 0, so only lora1 reads x."""
    call = layer_call(backend.device, width=128)
    zeros = {key: torch.zeros(call[key].shape) for key in ("w1", "w2")}
    quantized = {key: moiety.quantize(w, "fp8_block").to(backend.device) for key, w in zeros.items()}
    out = moiety.fused_moe(**call | quantized)
    assert relative_error(out.cpu(), reference.fused_moe(**on_cpu(call | zeros)).detach()) < 1e-2


@every_device
@pytest.mark.parametrize("needs", [("lora1",), ("lora2",), ("x",)], ids="_".join)
def test_a_gradient_does_not_depend_on_which_others_are_needed(backend, needs):
    call = layer_call(backend.device)
    dout = gradients.random_like(call["x"])
    alone, together = (
        gradients.backward(backend, call, dout, **options) for options in ({"needs": needs}, {})
    )
    [name] = needs
    for ours, right in zip(
        *(reference.leaves_of({name: getattr(g, name)}, needs) for g in (alone, together)), strict=True
    ):
        assert torch.equal(ours, right)
    assert all(getattr(alone, other) is None for other in ("x", "w1", "lora1", "lora2") if other != name)


@every_device
def test_no_tokens_give_gradients_of_zero(backend):
    call = layer_call(backend.device, tokens=0, shared="a")
    found = gradients.backward(backend, call, call["x"].clone())
    assert not any(gradient.any() for gradient in factors_of(found.lora1, found.lora2))


@every_device
def test_bits_depend_neither_on_the_batch_nor_on_chunks_or_strides(backend):
    call = layer_call(backend.device, count=2) | {"batch_invariant": True}
    whole = moiety.fused_moe(**call)
    few = call | {name: call[name][7:9] for name in ("x", "ids", "weights", "adapters")}
    assert torch.equal(moiety.fused_moe(**few), whole[7:9])
    cap = moiety.explain(moiety.fused_moe, **call).workspace_bytes // 2
    assert moiety.explain(moiety.fused_moe, **call, max_workspace_bytes=cap).chunks > 1
    assert torch.equal(moiety.fused_moe(**call, max_workspace_bytes=cap), whole)
    assert torch.equal(moiety.fused_moe(**call | {"lora1": each_factor(transposed, call["lora1"])}), whole)


@every_device
def test_a_token_with_no_adapter_gets_the_frozen_layer(backend):
    call = layer_call(backend.device, count=2) | {"batch_invariant": True}
    frozen = moiety.fused_moe(**call | {"lora1": None, "lora2": None, "adapters": None})
    none = call["adapters"].cpu() % 3 == 2
    assert torch.equal(moiety.fused_moe(**call).cpu()[none], frozen.cpu()[none])


def test_adapters_add_only_rank_sized_rows_to_the_workspace():
    call = layer_call("cpu", tokens=512)
    frozen = call | {"lora1": None, "lora2": None}
    backward = {"dout": call["x"], "preactivation": torch.empty(1024, 128, dtype=BF16)}
    backward["needs"] = ("x", "weights", "lora1", "lora2")
    for operation, more, columns in [
        (moiety.fused_moe, {}, 16 + 32),
        (moiety.fused_moe_backward, backward, 32),
    ]:
        ours, theirs = (moiety.explain(operation, **each, **more).workspace_bytes for each in (call, frozen))
        assert ours - theirs == 1024 * columns * 2


def test_explain_lists_the_steps():
    call = layer_call("cpu")
    steps = [kernel.step for kernel in moiety.explain(moiety.fused_moe, **call).kernels]
    assert steps == ["sort", "shrink by lora1.a", "up", "shrink by lora2.a", "down", "combine"]
    steps = gradients.backward_steps(call, needs=["lora2"])
    assert steps == ["sort", "shrink by lora2.b", "activate", "d_lora2.a", "shrink by lora2.a", "d_lora2.b"]


def test_the_gradients_still_unpack_as_six():
    call = layer_call("cpu")
    assert len(gradients.backward(Backend("cpu"), call, call["x"])) == 6


def test_numpy_arrays():
    call = layer_call("cpu", FP32, count=2)
    arrays = {
        name: each_factor(torch.Tensor.numpy, value) if "lora" in name else value.numpy()
        for name, value in call.items()
    }
    assert torch.equal(torch.from_numpy(moiety.fused_moe(**arrays)), moiety.fused_moe(**call))


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


A, B = zeros(4, 8, 128), zeros(4, 128, 8)
HALF = LoRA(A, B[:, :64])
SEVERAL = LoRA(A.expand(3, -1, -1, -1), B.expand(3, -1, -1, -1))
ADAPTERS = torch.zeros(45, dtype=torch.int32)
FP8_WEIGHTS = zeros(4, 128, 128, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"lora1": (A, B)}, TypeError, "lora1.gate must be a moiety.LoRA or None"),
        ({"lora1": A}, TypeError, "lora1 must be a moiety.LoRA, or a pair"),
        ({"lora1": LoRA(A, None)}, TypeError, "lora1.b must be"),
        ({"lora1": LoRA(A, B, torch.ones(()))}, TypeError, "lora1.scale must be a number"),
        ({"lora1": LoRA(A, B, torch.inf)}, ValueError, "the scale of lora1 is inf|finite"),
        ({"lora1": LoRA(A.half(), B)}, TypeError, "lora1.a has dtype float16|bfloat16 or float32"),
        ({"lora1": LoRA(A[..., :64], B)}, ValueError, "lora1.a has shape [4, 8, 64]|expected [E, r, 128]"),
        ({"lora1": LoRA(A, B[..., :4])}, ValueError, "lora1.b has shape [4, 128, 4]|expected [E, 128, 8]"),
        ({"lora1": LoRA(A[:2], B)}, ValueError, "lora1.a has shape [2, 8, 128]|4 experts, or 1"),
        ({"lora1": LoRA(A[:, :0], B[..., :0])}, ValueError, "a rank from 1 to 256"),
        ({"lora1": LoRA(zeros(1, 257, 128), zeros(1, 128, 257))}, ValueError, "a rank from 1 to 256"),
        ({"lora1": (LoRA(A, B), None)}, ValueError, "lora1.gate.b has shape [4, 128, 8]|expected [E, 64, 8]"),
        ({"lora2": (HALF, HALF)}, ValueError, "lora2 is a pair|no gated activation"),
        ({"lora1": SEVERAL, "lora2": None}, ValueError, "an axis of adapters, but adapters is not given"),
        ({"lora1": SEVERAL, "adapters": ADAPTERS}, ValueError, "lora1 holds 3 adapters, but lora2 holds 1"),
        ({"lora1": SEVERAL._replace(b=B)}, ValueError, "lora1.a has shape [3, 4, 8, 128]|as many adapters"),
        ({"lora1": LoRA(A[None][:0], B[None][:0])}, ValueError, "lora1.a holds 0 adapters"),
        ({"lora1": None, "lora2": None, "adapters": ADAPTERS}, ValueError, "adapters is given, but no"),
        ({"adapters": ADAPTERS[1:]}, ValueError, "adapters has shape [44]|expected [45]"),
        ({"adapters": ADAPTERS.float()}, TypeError, "adapters has dtype float32"),
        ({"x": FP8_WEIGHTS[0, :45], "w1": FP8_WEIGHTS}, TypeError, "x is quantized, which lora1 cannot read"),
    ],
)
def test_bad_adapters_are_refused(changes, error, words):
    with raises(error, words):
        moiety.fused_moe(**native(layer_call("cpu")) | changes)


def test_out_may_not_overlap_a_later_adapter():
    call = without(layer_call("cpu", count=6), "lora2")
    with raises(ValueError, "out overlaps lora1.a"):
        moiety.fused_moe(**call, out=call["lora1"].a[4:].view(-1, 128)[:45])
