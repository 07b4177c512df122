"""Gradients through torch's autograd, of the product and of the float64 oracle."""

from functools import partial

import torch
from torch.utils import _pytree as pytree

import moiety
from support import oracle
from support.arrays import BF16, FP16, FP32, offsets_of, place
from support.backends import native
from support.calls import random_gemm, random_ids, random_layer

COUNTS, N, K = (5, 0, 77, 130), 144, 72
LIMITS = {BF16: 1e-2, FP16: 1.5e-3, FP32: 2e-5}  # relative L2 error of a gradient


def leaves_of(call, names=None):
    """The call with new leaves for the named arguments, by default every float tensor; and those leaves."""
    leaves = {}

    def leaf(path, value):
        if not (torch.is_tensor(value) and value.is_floating_point()):
            return value
        if path[0].key not in (names or call.keys() - {"expert_activation", "selection_bias"}):
            return value
        return leaves.setdefault(pytree.keystr(path), value.detach().requires_grad_())

    return pytree.tree_map_with_path(leaf, call), leaves


def gradients(function, call, dout=None, names=None):
    """The output, and each leaf's gradient. By default `dout` is random, and the same in any dtype."""
    call, leaves = leaves_of(call, names)
    out = function(**call)
    if dout is None:
        dout = torch.randint(-16, 17, out.shape, generator=torch.Generator().manual_seed(1)) / 8
    found = torch.autograd.grad(out, list(leaves.values()), dout.to(out), allow_unused=True)
    return out.detach(), dict(zip(leaves, found, strict=True))


def in_float64(call):
    def widened(value):
        if isinstance(value, moiety.QuantizedWeights):
            value = value.dequantize()
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    return pytree.tree_map(widened, call)


def assert_gradient_close(actual, expected, limit, name=""):
    """Where the oracle has no gradient, or a row of zeros, so must the product."""
    expected = torch.zeros_like(actual) if expected is None else expected.to(actual.device)
    assert actual.shape == expected.shape, name
    error = (actual.double() - expected).norm()
    assert error <= limit * expected.norm(), f"{name}: relative error {error / expected.norm():.2g}"
    assert not actual[(expected == 0).all(-1)].any(), name


def assert_gradients_match(function, reference, call, names=None, limit=None):
    limit = limit or LIMITS[next(iter(call.values())).dtype]
    names = names or {name for name, value in call.items() if not isinstance(value, moiety.QuantizedWeights)}
    names = set(names) - {"expert_activation", "selection_bias"}
    out, actual = gradients(lambda **given: function(**native(given)), call, names=names)
    expected_out, expected = gradients(reference, in_float64(call), names=names)
    assert_gradient_close(out, expected_out, limit, "the output")
    for name, leaf in leaves_of(call, names)[1].items():
        assert (actual[name].dtype, actual[name].device) == (leaf.dtype, leaf.device), name
        assert_gradient_close(actual[name], expected[name], limit, name)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def grouped_gemm(x, w, offsets, bias=None, row_bias=None, alpha=1.0, row_scale=None, activation=None):
    """The oracle's, written so that alpha and row_scale have gradients too."""
    alphas = torch.as_tensor(alpha, dtype=torch.float64).to(x.device).flatten().expand(len(w))
    out = oracle.zeros(x, len(w[0]) // oracle.rows_per_column(activation))
    ends = offsets.tolist()
    for e, rows in enumerate(map(slice, [0, *ends], ends)):
        if rows.start == rows.stop:
            continue
        z = alphas[e] * (x[rows] @ w[e].T)
        z = z + (0 if bias is None else bias[e]) + (0 if row_bias is None else row_bias[rows])
        out[rows] = oracle.activate(activation, z) * (1 if row_scale is None else row_scale[rows, None])
    return out


def ragged_gemm(device, n=N, **options):
    """With an empty group, and NaN in the rows past the last offset."""
    call = random_gemm(device, (*COUNTS[:-1], COUNTS[-1] + 3), n, K, **options)
    call["x"][sum(COUNTS) :] = torch.nan
    return call | {"offsets": offsets_of(COUNTS, device)}


def biased_layer(device, **options):
    """Expert 5 has no tokens, and some slots have no expert."""
    call = random_layer(device, random_ids(90, 3, 6) - 1, **options)
    biases = {f"bias{i}": torch.randn(call[f"w{i}"].shape[:2]) / 2 for i in (1, 2)}
    return call | {name: place(bias, call["x"].dtype, device) for name, bias in biases.items()}


assert_gemm_matches = partial(assert_gradients_match, moiety.grouped_gemm, grouped_gemm)
assert_layer_matches = partial(assert_gradients_match, moiety.fused_moe, oracle.fused_moe)
