"""The adapters for torch's grouped products, against torch's own and against float64."""

import pytest
import torch
from support.arrays import BF16, FP16, FP32, integers, name_of, offsets_of, powers_of_two
from support.backends import every_device
from support.card import CARD
from support.compare import assert_exact, raises

from moiety.compat import grouped_mm, scaled_grouped_mm

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNED, ODD = [32, 16, 80, 48], [5, 0, 33, 1]
every_form = pytest.mark.parametrize("form", ["2x3", "2x2", "3x2", "3x3"])


def operands(form, counts, device, dtype, sizes=(48, 64, 32), spare=0):
    """Small integers, so that every product is exact. Both operands are contiguous along K."""
    (m, k, n), groups, split = sizes, len(counts), sum(counts) + spare
    a, b = {
        "2x3": ((split, k), (groups, n, k)),
        "2x2": ((m, split), (n, split)),
        "3x2": ((groups, m, k), (split, k)),
        "3x3": ((groups, m, k), (groups, n, k)),
    }[form]
    a, b = (integers(*shape).float().to(dtype).to(device) for shape in (a, b))
    return a, b.mT, None if form == "3x3" else offsets_of(counts, device)


def in_float64(a, b, offs, scale_a=None, scale_b=None):
    a, b = a.double(), b.double()
    groups = len(a) if offs is None else len(offs)
    ends = [0] * groups if offs is None else offs.tolist()
    results = []
    for g, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        left, right = a[g] if a.ndim == 3 else a, b[g] if b.ndim == 3 else b
        if scale_a is not None:
            stacked = a.ndim == b.ndim
            left = left * (scale_a.view(groups, -1)[g] if stacked or a.ndim == 3 else scale_a)[:, None]
            right = right * (scale_b.view(groups, -1)[g] if stacked or b.ndim == 3 else scale_b)
        if a.ndim == b.ndim:
            results.append(left @ right if offs is None else left[:, start:end] @ right[start:end])
        else:
            results.append(left[start:end] @ right if a.ndim == 2 else left @ right[:, start:end])
    if a.ndim == b.ndim:
        return torch.stack(results)
    if a.ndim == 2:
        return torch.cat([*results, a.new_zeros(len(a) - ends[-1], b.shape[2])])
    return torch.cat([*results, a.new_zeros(a.shape[1], b.shape[1] - ends[-1])], 1)


def with_gradients(function, a, b, offs):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    out = function(a, b, offs=offs)
    torch.manual_seed(1)
    return out, *torch.autograd.grad(out, (a, b), integers(*out.shape).to(out))


def assert_all_exact(actual, expected):
    for mine, theirs in zip(actual, expected, strict=True):
        assert mine.shape == theirs.shape
        assert_exact(mine.flatten(0, -2), theirs.flatten(0, -2))


@every_device
@every_form
def test_it_equals_torchs_own(backend, form):
    a, b, offs = operands(form, ALIGNED, backend.device, BF16)
    actual = with_gradients(grouped_mm, a, b, offs)
    on_host = (None if value is None else value.cpu() for value in (a, b, offs))
    assert_all_exact(actual, with_gradients(torch.nn.functional.grouped_mm, *on_host))
    assert actual[0].dtype == BF16 and actual[0].is_contiguous()


@every_form
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=name_of)
@pytest.mark.parametrize("transposed", [False, True])
def test_sizes_and_orders_that_torch_refuses(form, dtype, transposed):
    a, b, offs = operands(form, ODD, "cpu", dtype, (7, 13, 9), spare=3)
    if transposed:
        a, b = a.mT.contiguous().mT, b.contiguous()
    assert_all_exact(with_gradients(grouped_mm, a, b, offs), with_gradients(in_float64, a, b, offs))


@every_form
@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty_operands(form, sizes):
    a, b, offs = operands(form, [0, 0], "cpu", FP32, sizes)
    assert_all_exact(with_gradients(grouped_mm, a, b, offs), with_gradients(in_float64, a, b, offs))


@every_form
def test_out_dtype_and_autocast(form):
    a, b, offs = operands(form, ODD, "cpu", FP16)
    with torch.autocast("cpu", BF16):
        assert grouped_mm(a, b, offs=offs).dtype == FP16
    actual = with_gradients(lambda a, b, offs: grouped_mm(a, b, offs=offs, out_dtype=FP32), a, b, offs)
    assert actual[0].dtype == FP32
    assert_all_exact(actual, with_gradients(in_float64, a, b, offs))


@every_form
def test_it_compiles_as_one_graph(form):
    a, b, offs = operands(form, ODD, "cpu", FP32)
    torch.compiler.reset()
    compiled = torch.compile(grouped_mm, fullgraph=True, backend="aot_eager")
    assert_all_exact(with_gradients(compiled, a, b, offs), with_gradients(in_float64, a, b, offs))


def scales_for(a, b, offs):
    repeats = len(offs) if a.ndim == b.ndim == 2 else 1
    shapes = [
        (len(v), v.shape[axis]) if v.ndim == 3 else (repeats * v.shape[axis],)
        for v, axis in ((a, -2), (b, -1))
    ]
    return [powers_of_two(*shape).to(a.device) for shape in shapes]


@every_device
@every_form
def test_scaled(backend, form):
    a, b, offs = operands(form, ODD, backend.device, E4M3, spare=9)
    scales = scales_for(a, b, offs)
    actual = scaled_grouped_mm(a, b, *scales, offs)
    assert actual.dtype == BF16 and actual.is_contiguous()
    assert_all_exact([actual], [in_float64(a, b, offs, *scales)])


@every_form
def test_scaled_with_other_types_and_orders(form):
    a, b, offs = operands(form, ODD, "cpu", E4M3, (7, 13, 9))
    a, b, scales = a.float().to(E5M2).mT.contiguous().mT, b.contiguous(), scales_for(a, b, offs)
    actual = scaled_grouped_mm(a, b, *scales, offs, None, None, FP32, True)
    assert actual.dtype == FP32
    assert_all_exact([actual], [in_float64(a, b, offs, *scales)])


@pytest.mark.parametrize("place", range(4))
def test_scaled_refuses_a_backward_pass(place):
    a, b, offs = operands("2x3", ALIGNED, "cpu", E4M3)
    call = (a, b, *scales_for(a, b, offs), offs)
    expected = scaled_grouped_mm(*call)
    call[place].requires_grad_()
    actual = scaled_grouped_mm(*call)
    assert torch.equal(actual, expected)
    with raises(NotImplementedError, "scaled_grouped_mm has no backward pass"):
        actual.sum().backward()


@pytest.mark.gpu
@every_form
def test_scaled_equals_torchs_own(form):
    if torch.cuda.get_device_capability() != (9, 0) or not CARD.has_fp8:
        pytest.skip("torch's row-wise kernel is for compute capability 9.0")
    a, b, offs = operands(form, ALIGNED, "cuda", E4M3)
    call = (a, b, *scales_for(a, b, offs), offs, None, None, BF16)
    assert_all_exact([scaled_grouped_mm(*call)], [torch._scaled_grouped_mm(*call)])


@every_form
def test_scaled_takes_the_shapes_that_torch_takes(form):
    a, b, offs = operands(form, ALIGNED, "cpu", E4M3)
    call = (a, b, *scales_for(a, b, offs), offs)
    theirs = torch._scaled_grouped_mm(*(None if value is None else value.to("meta") for value in call))
    mine = scaled_grouped_mm(*call)
    assert (mine.shape, mine.dtype, mine.stride()) == (theirs.shape, theirs.dtype, theirs.stride())


def test_bad_arguments():
    a, b, offs = operands("2x3", ALIGNED, "cpu", BF16)
    for error, words, change in [
        (TypeError, "mat_b must be a torch tensor|list", {"mat_b": [b]}),
        (ValueError, "shapes [176, 64] and [4, 32, 64]", {"mat_b": b.mT}),
        (ValueError, "offs is None", {"offs": None}),
        (ValueError, "offs is given", {"mat_a": a.view(4, -1, 64)}),
        (ValueError, "second operand has 4 groups; expected 3", {"offs": offs[:3]}),
        (TypeError, "torch.float32 and torch.bfloat16", {"mat_a": a.float()}),
        (ValueError, "bias|moiety.grouped_gemm", {"bias": a}),
        (ValueError, "offsets", {"offs": offs.flip(0)}),
    ]:
        with raises(error, words):
            grouped_mm(**{"mat_a": a, "mat_b": b, "offs": offs} | change)

    scale_a, scale_b = scales_for(a, b, offs)
    call = {"input": a.to(E4M3), "mat2": b.to(E4M3), "scale_a": scale_a, "scale_b": scale_b, "offs": offs}
    for error, words, change in [
        (TypeError, "bfloat16; expected float8", {"input": a}),
        (TypeError, "scale_a|row-wise|QuantizedWeights", {"scale_a": scale_a.abs().to(torch.float8_e8m0fnu)}),
        (ValueError, "scale_b has shape [32]; expected [4, 32]", {"scale_b": scale_b[0]}),
        (ValueError, "scale_result must be None", {"scale_result": scale_a}),
        (TypeError, "out_dtype", {"out_dtype": E4M3}),
    ]:
        with raises(error, words):
            scaled_grouped_mm(**call | change)
