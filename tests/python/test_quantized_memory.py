"""Quantized weights in the caller's arrays: reading them in place, moving experts, and writing new values."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import torch
from support.arrays import BF16, FP16, FP32, name_of, offsets_of
from support.backends import every_device
from support.card import half
from support.checkpoints import MAKERS, each_tensor, imported
from support.compare import raises
from support.formats import E4M3, E8M0, FORMATS, same_bits, spread

import moiety
from moiety import QuantizedLayout, QuantizedWeights


def addresses(w):
    return [tensor.data_ptr() for tensor in w.tensors().values()]


def products(w, rows=5, dtype=BF16):
    """The same rows by each expert."""
    experts, _, k = w.shape
    x = torch.randn(rows, k, generator=torch.Generator().manual_seed(0)).repeat(experts, 1)
    x = x.to(w.device, dtype if w.device == "cpu" or dtype == FP16 else half("cuda"))
    out = moiety.grouped_gemm(x, w, offsets_of([rows] * experts, w.device), out_dtype=FP32)
    return out.view(experts, rows, -1)


@pytest.mark.parametrize("kind", MAKERS)
@every_device
def test_the_tensors_are_all_of_the_weights(backend, kind):
    w, values = imported(kind, 72, 328, backend.device)
    tensors = w.tensors()
    assert sum(tensor.nbytes for tensor in tensors.values()) == w.nbytes
    assert {name: (t.shape, name_of(t.dtype)) for name, t in tensors.items()} == w.layout.arrays
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    for given in (copies, list(copies.values())):
        wrapped = QuantizedWeights.from_tensors(w.layout.text, given)
        assert addresses(wrapped) == [tensor.data_ptr() for tensor in copies.values()]
        assert wrapped.layout == w.layout and same_bits(wrapped.dequantize(), values)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name_of)
@pytest.mark.parametrize("format", FORMATS)
@every_device
def test_writing_an_experts_rows_moves_it(backend, format, dtype):
    """The experts differ in size by more than float16's range."""
    sizes = torch.tensor([2.0**-20, 1, 1, 2.0**12])[:, None, None]
    w = moiety.quantize((torch.randn(4, 64, 256) * sizes).to(backend.device), format)
    assert w.layout == moiety.quantize(torch.zeros(4, 64, 256, device=backend.device), format).layout
    before = products(w, dtype=dtype)
    for tensor in w.tensors().values():
        tensor[0], tensor[3] = tensor[3].clone(), tensor[0].clone()
    assert before[0].ne(0).any() and torch.equal(products(w, dtype=dtype), before[[3, 1, 2, 0]])


def test_a_layout_is_a_value():
    layout = imported("awq", 64, 128)[0].layout
    assert (layout.format, layout.shape) == ("int4", (3, 64, 128))
    assert len({layout, QuantizedLayout(str(layout)), pickle.loads(pickle.dumps(layout))}) == 1
    assert layout != imported("awq", 64, 64)[0].layout
    with pytest.raises(AttributeError):
        layout.text = ""
    for text, words in [
        ("int4", "'int4'|key=value"),
        (layout.text.replace("plain", "packed0"), "arrays 'packed0'|plain, packed2 or in_order1"),
        (layout.text.replace("rows=64", "rows=-1"), "rows '-1'"),
        (layout.text + " more=1", "unknown key"),
    ]:
        with raises(ValueError, f"the layout|{words}"):
            QuantizedLayout(text)


def test_tensors_that_do_not_fit_the_layout_are_refused():
    w = imported("awq", 64, 128)[0]
    tensors = w.tensors()
    for change, error, words in [
        ({"scales": tensors["scales"].float()}, TypeError, "scales has dtype float32|float16"),
        ({"scales": tensors["scales"][:2]}, ValueError, "scales has shape [2, 64, 2]|[3, 64, 2]"),
        ({"codes": tensors["codes"].mT}, ValueError, "codes|dense"),
        ({"zeros": tensors["scales"].view(torch.int16)}, ValueError, "zeros overlaps scales"),
        ({"zeros": tensors["zeros"].numpy()}, TypeError, "one library"),
        ({"zeros": None}, TypeError, "zeros must be a torch, NumPy or CuPy array"),
        ({"more": tensors["zeros"]}, ValueError, "'more'|expected ['codes', 'scales', 'zeros']"),
    ]:
        with raises(error, f"from_tensors: |{words}"):
            QuantizedWeights.from_tensors(w.layout, tensors | change)
    packed = QuantizedLayout(w.layout.text.replace("plain", "packed2"))
    empty = [torch.empty(shape, dtype=getattr(torch, dtype)) for shape, dtype in packed.arrays.values()]
    with raises(ValueError, "packed|on cpu"):
        QuantizedWeights.from_tensors(packed, empty)


def test_a_group_that_the_caller_writes_is_clamped():
    w = imported("gptq-act-order", 8, 64)[0]
    w.tensors()["groups"].fill_(1)
    expected = w.dequantize(), products(w)
    w.tensors()["groups"].fill_(-(2**31))
    assert torch.equal(w.dequantize(), expected[0]) and torch.equal(products(w), expected[1])


@pytest.mark.parametrize("kind", MAKERS)
@every_device
def test_a_copy_keeps_the_addresses(backend, kind):
    w, before = imported(kind, 72, 328, backend.device)
    kept, where = copy.deepcopy(w), addresses(w)
    for device in (backend.device, "cpu"):
        other, values = imported(kind, 72, 328, device)
        assert w.copy_(other) is w and addresses(w) == where and same_bits(w.dequantize(), values)
    assert same_bits(w.copy_(w).dequantize(), values) and same_bits(kept.dequantize(), before)


@pytest.mark.parametrize("format", FORMATS)
@every_device
def test_a_copy_quantizes_floats(backend, format):
    old, new = torch.randn(2, 3, 150, 272).to(backend.device, BF16)
    w, expected = moiety.quantize(old, format), moiety.quantize(new * 50, format).dequantize()
    for source in (new * 50, list(new * 50), (new * 50).cpu()):
        assert same_bits(w.copy_(old).copy_(source).dequantize(), expected)


@pytest.mark.parametrize(
    "kind", ["fp8-halves", "fp8-channel-e5m2", "gptq", "awq", "nvfp4-modelopt", "nvfp4-divided"]
)
@every_device
def test_floats_are_quantized_to_a_checkpoints_layout(backend, kind):
    w = imported(kind, 64, 256, backend.device)[0]
    new = torch.randn(w.shape, device=backend.device)
    new[:, 32:] *= 1000
    errors = (w.copy_(new).dequantize() - new).norm(dim=2) / new.norm(dim=2)
    assert errors.max() < 0.13


@every_device
def test_a_copy_between_layouts_changes_no_value(backend):
    _, arguments, _ = MAKERS["gptq"](64, 256)
    arguments = each_tensor(lambda tensor: tensor.to(backend.device), arguments)
    symmetric = QuantizedWeights.from_gptq(
        **arguments | {"qzeros": arguments["qzeros"] * 0 + 0x77777777}, symmetric=True
    )
    for kind in ("gptq", "gptq-act-order"):
        assert torch.equal(
            imported(kind, 64, 256, backend.device)[0].copy_(symmetric).dequantize(), symmetric.dequantize()
        )


def test_a_refused_copy_leaves_the_weights_intact():
    w, values = moiety.quantize(torch.ones(2, 8, 256) * 7, "int4"), torch.ones(2, 8, 256) * 7
    bad = torch.randn(2, 8, 256)
    bad[1, 3, 5] = torch.nan
    for source, error, words in [
        (bad, ValueError, "w[1, 3] holds NaN"),
        (list(bad), ValueError, "holds NaN"),
        (bad[:1], ValueError, "shape [1, 8, 256]|[2, 8, 256]"),
        (w[:, :4], ValueError, "shape [2, 4, 256]|[2, 8, 256]"),
        (moiety.quantize(values, "int8"), ValueError, "format is int8 in the source|int4"),
        (moiety.quantize(values, "int4", group_size=32), ValueError, "group size is 32|128"),
        (moiety.quantize(values, "int4", zero_points=True), ValueError, "zeros' dtype is int16"),
        ("weights", TypeError, "source must be an array"),
    ]:
        with raises(error, f"copy_: |{words}"):
            w.copy_(source)
    assert torch.equal(w.dequantize(), values)
    with raises(ValueError, "act-order"):
        imported("gptq-act-order", 8, 64)[0].copy_(torch.ones(3, 8, 64))


@every_device
def test_a_share_of_the_experts_is_a_view(backend):
    w, values = imported("gptq", 64, 128, backend.device)
    front, back = (
        QuantizedWeights.from_tensors(w[:2].layout, [t[at : at + 2] for t in w.tensors().values()])
        for at in (0, 1)
    )
    last = w.shard(0, (2, 3))
    back.copy_(front)  # they overlap
    assert same_bits(w.dequantize(), values[[0, 0, 1]]) and same_bits(last.dequantize(), values[1:2])


def test_a_copy_counts_as_a_write_for_autograd():
    w = moiety.quantize(torch.ones(1, 8, 32), "fp8")
    factor = torch.ones(1, requires_grad=True)
    product = (factor * w.tensors()["scales"]).sum()
    w.copy_(torch.zeros(1, 8, 32))
    with raises(RuntimeError, "modified by an inplace operation"):
        product.backward()


SCALES = {
    "blocks": ((3, 2, 3), (128, 128)),
    "tensor": ((3,), (256, 384)),
    "tensor-3d": ((3, 1, 1), (256, 384)),
    "halves": ((3, 2), (128, 384)),
    "channel": ((3, 256), (1, 384)),
    "channel-3d": ((3, 256, 1), (1, 384)),
}


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16, E8M0], ids=name_of)
@pytest.mark.parametrize("scales", SCALES)
@every_device
def test_fp8_is_read_in_place(backend, scales, dtype):
    shape, block = SCALES[scales]

    def drawn():
        return torch.randn(3, 256, 384).to(E4M3), torch.exp2(torch.randint(-6, 3, shape).float()).to(dtype)

    weight, scale = (tensor.to(backend.device) for tensor in drawn())
    w = QuantizedWeights.from_fp8(weight, scale, copy=False)
    assert addresses(w) == [weight.data_ptr(), scale.data_ptr()] and w.nbytes == weight.nbytes + scale.nbytes
    products(w)
    new_weight, new_scale = drawn()
    weight.data.copy_(new_weight), scale.data.copy_(new_scale)
    values = new_weight.float() * spread(new_scale.float().view(3, 256 // block[0], -1), block, weight.shape)
    assert same_bits(w.dequantize(), values)
    expected = products(QuantizedWeights.from_fp8(weight, new_scale.float().to(backend.device)))
    assert (products(w) - expected).norm() < 1e-5 * expected.norm()


def test_what_cannot_be_read_in_place_is_refused():
    weight, scale = torch.ones(2, 256, 256).to(E4M3), torch.ones(2, 2, 2)
    for arguments, words in [
        ((weight.mT, scale), "weight|not contiguous"),
        ((weight, scale.mT), "scale|not contiguous"),
        ((weight, torch.ones(1).expand(2)), "scale|not contiguous"),
        ((weight, torch.ones(())), "scale|a scale for each"),
        ((weight, 0.5), "scale must be one array"),
        ((list(weight), list(scale)), "weight must be one array"),
        ((weight, scale._neg_view()), "scale cannot be read in place"),
    ]:
        with raises(ValueError, f"from_fp8: |{words}"):
            QuantizedWeights.from_fp8(*arguments, copy=False)


@pytest.mark.parametrize("move", [lambda p: p.share_memory_(), lambda p: setattr(p, "data", p.data * 2)])
def test_weights_whose_tensor_has_moved_are_refused(move):
    scale = torch.nn.Parameter(torch.ones(2))
    w = QuantizedWeights.from_fp8(torch.ones(2, 8, 32).to(E4M3), scale, copy=False)
    move(scale)
    for use in (products, QuantizedWeights.dequantize, copy.deepcopy, pickle.dumps):
        with raises(ValueError, "'scales' has been moved or freed"):
            use(w)


def test_a_deep_copy_lies_over_the_copy_of_a_parameter():
    scale = torch.nn.Parameter(torch.ones(2))
    w = QuantizedWeights.from_fp8(torch.ones(2, 8, 32).to(E4M3), scale, copy=False)
    other_scale, other = copy.deepcopy((scale, w))
    other_scale.data.fill_(3)
    assert (w.dequantize().max(), other.dequantize().max()) == (1, 3)


def test_numpy_arrays_hold_the_weights_until_the_last_view_is_gone():
    w = moiety.quantize(np.ones((2, 8, 32), np.float32) * 7, "int4")
    arrays = {name: array.copy() for name, array in w.tensors().items()}
    view = QuantizedWeights.from_tensors(w.layout, arrays).shard(0, (1, 2))
    alive = [weakref.ref(array) for array in (w.tensors()["codes"].base, arrays["codes"])]
    arrays["scales"].flags.writeable = False
    with raises(ValueError, "read-only"):
        QuantizedWeights.from_tensors(w.layout, arrays).copy_(w)
    del arrays
    assert view.dequantize().max() == 7 and all(array() is not None for array in alive)
    del view, w
    gc.collect()
    assert [array() for array in alive] == [None, None]


def test_an_output_may_not_overlap_the_weights():
    w = moiety.quantize(torch.ones(1, 32, 32), "int8")
    x, offsets = torch.ones(1, 32), offsets_of([1], "cpu")
    for tensor in w.tensors().values():
        with raises(ValueError, "out overlaps w"):
            moiety.grouped_gemm(x, w, offsets, out=tensor.flatten().view(FP32)[None, :32])


@pytest.mark.gpu
def test_the_memory_is_torchs():
    floats = torch.randn(4, 512, 1024, device="cuda")
    gc.collect()
    before = torch.cuda.memory_allocated()
    w = moiety.quantize(floats, "int4")
    assert w.nbytes <= torch.cuda.memory_allocated() - before < w.nbytes + 4096
    del w
    assert torch.cuda.memory_allocated() == before


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_a_graph_sees_a_copy_and_can_hold_one(format):
    w, other, staged = (
        moiety.quantize(torch.randn(2, 128, 256, device="cuda") * size, format) for size in (1, 99, 1)
    )
    x, offsets = torch.randn(40, 256).to("cuda", half("cuda")), offsets_of([7, 33], "cuda")
    expected = moiety.grouped_gemm(x, other, offsets)
    graph = torch.cuda.CUDAGraph()
    w.clone().copy_(staged)
    with torch.cuda.graph(graph):
        out = moiety.grouped_gemm(x, w.copy_(staged), offsets)
    staged.copy_(other)
    graph.replay()
    assert torch.equal(out, expected)
