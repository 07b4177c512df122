"""The examples of docs/migration.md, each against the formula of the library that it replaces."""

import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.arrays import BF16, FP16, FP32, integers, offsets_of, poison, powers_of_two
from support.compare import assert_close, assert_exact

import moiety

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
COUNTS = [256, 0, 512]
GROUP = torch.arange(3).repeat_interleave(torch.tensor(COUNTS))  # of each row
ENDS = offsets_of(COUNTS, "cpu")
L, M, N, K = len(COUNTS), sum(COUNTS), 128, 32


@pytest.fixture(scope="module")
def page():
    text, names = (Path(__file__).parents[2] / "docs/migration.md").read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    return SimpleNamespace(**names)


def product(x, w):
    """Each row times its group's [N,K], transposed."""
    return torch.cat(
        [rows @ matrix.T for rows, matrix in zip(x.double().split(COUNTS), w.double(), strict=True)]
    )


def test_every_example_is_tested(page):
    source = Path(__file__).read_text()
    examples = [name for name, value in vars(page).items() if getattr(value, "__globals__", {}).get("moiety")]
    own = [name for name in examples if not hasattr(moiety.compat, name)]
    assert len(own) >= 10 and all(f"page.{name}(" in source for name in own)


def test_fixed_fp8_weights(page):
    a, w = integers(M, K).to(E4M3), integers(L, N, K).to(E4M3)
    scale_a, scale_b = powers_of_two(M), powers_of_two(L, N).abs()
    out = page.with_fixed_weights(w.mT, scale_b)(a, scale_a, ENDS)
    assert_exact(out, product(a, w) * scale_a[:, None] * scale_b[GROUP])


@pytest.mark.parametrize("dtypes", [(FP16, FP16), *itertools.product((E4M3, E5M2), repeat=2)])
def test_tvm(page, dtypes):
    x, w = torch.randn(M, K).to(dtypes[0]), torch.randn(L, N, K).to(dtypes[1])
    alpha, out = None if dtypes[0] == FP16 else torch.tensor([0.3]), poison((M, N), FP16, "cpu")
    page.tvm_group_gemm(x, w, ENDS.long(), out, alpha)
    assert_close(out, product(x, w) * (1 if alpha is None else alpha))


@pytest.mark.parametrize("broadcast", [True, False])
def test_trtllm_bias_and_activation(page, broadcast):
    x, w, bias = (
        torch.randn(M, K).half(),
        torch.randn(L, N, K).half(),
        torch.randn(L if broadcast else M, N).half(),
    )
    alpha = torch.rand(L) + 0.1
    z = alpha[GROUP, None] * product(x, w) + (bias[GROUP] if broadcast else bias)
    up, gate = z.chunk(2, 1)
    assert_close(page.trtllm_moe_gemm(x, w, ENDS.long(), bias, broadcast, alpha, "relu"), z.relu())
    out = page.trtllm_moe_gemm(x, w, ENDS.long(), bias, broadcast, alpha, page.TRTLLM_SWIGLU)
    assert_close(out, gate * gate.sigmoid() * up)


@pytest.mark.parametrize(("bits", "groups", "has_zeros"), [(8, 1, False), (4, 2, False), (4, 2, True)])
def test_trtllm_weight_only(page, bits, groups, has_zeros):
    x, q = torch.randn(M, 128).half(), torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (L, N, 128)).char()
    scales, zeros = (torch.rand(L, groups, N).half() + 0.1 for _ in range(2))
    s, z = (values.double().mT.repeat_interleave(128 // groups, 2) for values in (scales, zeros))
    w = page.trtllm_weight_only(q, scales, zeros if has_zeros else None, bits)
    assert_close(page.trtllm_moe_gemm(x, w, ENDS.long()), product(x, q * s + z * has_zeros))


def test_trtllm_finalize(page):
    x, w, bias = torch.randn(M, K), torch.randn(L, N, K), torch.randn(L, N)
    rows, scales = torch.randperm(M).view(-1, 2), torch.rand(M // 2, 2)
    expected = ((product(x, w) + bias[GROUP])[rows] * scales[..., None]).sum(1)
    assert_close(page.trtllm_finalize(x, w, ENDS.long(), bias, rows, scales), expected)


def cudnn_operands():
    """a, b, alpha, prob and bias with cuDNN's shapes and strides, and the products A @ B.T."""
    a, w = torch.randn(M, K, 1).to(BF16), torch.randn(L, N, K).to(BF16)
    alpha, prob, bias = torch.rand(L) + 0.5, torch.rand(M, 1, 1), torch.randn(L, N).to(BF16).T
    return a, w.permute(1, 2, 0), alpha, prob, bias, product(a[..., 0], w)


def gate_columns(width):
    j = torch.arange(width)
    return 64 * (j // 32) + j % 32


def test_cudnn_grouped_gemm(page):
    a, b, alpha, prob, bias, ab = cudnn_operands()
    p = alpha[GROUP, None] * ab
    d, c = page.cudnn_grouped_gemm(a, b, ENDS, alpha, prob)
    assert_close(c, p)
    assert_close(d, prob[:, 0] * p)
    for result in page.cudnn_grouped_gemm(a, b, ENDS, alpha, prob, bias):
        assert_close(result, p + prob[:, 0] * bias.T[GROUP])


@pytest.mark.parametrize("name", ["swiglu", "geglu", "situglu"])
def test_cudnn_glu(page, name):
    a, b, alpha, prob, bias, ab = cudnn_operands()
    z = alpha[GROUP, None] * ab + bias.T[GROUP]
    g, u = z[:, gate_columns(N // 2)], z[:, gate_columns(N // 2) + 32]
    activated = {
        "swiglu": g * g.sigmoid() * u,
        "geglu": g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid() * (u.clamp(-7, 7) + 1),
        "situglu": 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
    }
    c, d = page.cudnn_glu(a, b, ENDS, alpha, prob, bias, name)
    assert_close(c, z)
    assert_close(d, prob[:, 0] * activated[name])


@pytest.mark.parametrize("name", ["swiglu", "geglu"])
def test_cudnn_dglu(page, name):
    a, b, alpha, prob, _, ab = cudnn_operands()
    c, beta, gates = (4 * torch.randn(M, 2 * N, 1)).to(BF16), torch.tensor([1, 3, 2.0]), gate_columns(N)
    r, x = alpha[GROUP, None].double() ** 2 * ab, beta[GROUP, None] * c[..., 0].double()
    g, u, expected = x[:, gates], x[:, gates + 32], torch.empty_like(x)
    slope, passes_g, passes_u = 1, 1, 1
    if name == "geglu":
        slope, passes_g, passes_u, g, u = 1.702, g <= 7, u.abs() <= 7, g.clamp(max=7), u.clamp(-7, 7) + 1
    s = (slope * g).sigmoid()
    expected[:, gates] = r * prob[:, 0] * u * s * (1 + slope * g * (1 - s)) * passes_g
    expected[:, gates + 32] = r * prob[:, 0] * g * s * passes_u
    d, dprob, dbias = page.cudnn_dglu(a, b, c, ENDS, alpha, beta, prob, name)
    assert_close(d, expected)
    assert_close(dprob[None], (r * g * s * u).sum(1)[None])
    assert_close(dbias, torch.stack([rows.sum(0) for rows in d.double().split(COUNTS)]))


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("pointers", [False, True])
def test_cudnn_wgrad(page, accumulate, pointers):
    a, b, before = integers(N, M).to(BF16), integers(M, K).to(BF16), integers(L, N, K)
    out = before.to(FP32)
    page.cudnn_wgrad(a, b, ENDS, list(out) if pointers else out, accumulate)
    for e, (left, right) in enumerate(
        zip(a.double().split(COUNTS, 1), b.double().split(COUNTS), strict=True)
    ):
        assert_exact(out[e], left @ right + before[e] * accumulate)


@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    "shapes", [[(200, 96)] * 3, [(128, 160), (33, 32), (300, 256)]], ids=["uniform", "varied"]
)
def test_transformer_engine(page, columnwise, compact, shapes):
    plain, tiled = [], []
    for first, last in shapes:
        size_m, size_c = (last, -(-first // 32)) if columnwise else (first, -(-last // 32))
        padded_m, padded_c = -(-size_m // 128) * 128, -(-size_c // 4) * 4
        compact_bytes = size_c * padded_m if columnwise else size_m * padded_c
        plain.append(
            torch.randint(1, 256, (compact_bytes if compact else padded_m * padded_c,), dtype=torch.uint8)
        )
        tiled.append(torch.zeros(padded_m * padded_c, dtype=torch.uint8))
        m, c = torch.arange(size_m)[:, None], torch.arange(size_c)
        place = (m // 128 * (padded_c // 4) + c // 4) * 512 + m % 32 * 16 + m % 128 // 32 * 4 + c % 4
        tiled[-1][place] = plain[-1][c * padded_m + m if columnwise else m * padded_c + c]
    tail = torch.ones(512 * compact, dtype=torch.uint8)  # its compact buffer is rounded up as a whole
    out = poison((sum(map(len, tiled)),), torch.uint8, "cpu")
    page.te_swizzle(torch.cat([*plain, tail]), *torch.tensor(shapes).T, out, columnwise, compact)
    assert torch.equal(out, torch.cat(tiled))
