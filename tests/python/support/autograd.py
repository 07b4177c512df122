"""Gradients through torch's autograd, of the product and of the float64 oracle."""

import torch
from torch.utils import _pytree as pytree

import moiety
from support import oracle
from support.arrays import BF16, FP16, FP32
from support.backends import native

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
