"""A code or a scale that is not finite makes its own row's products so, in every kernel."""

import pytest
import torch
from support.arrays import BF16, FP16, FP32, name_of, offsets_of
from support.backends import every_device, first_of_each_family, on, tactics_of
from support.card import half
from support.formats import E4M3, E5M2, E8M0, random_bytes

import moiety
from moiety import QuantizedWeights

E, N, K = 2, 128, 512
ROW = 77  # of expert 1


def fp8(device, scale, dtype=E4M3, code=0x7F, **options):
    weight = torch.randn(E, N, K).to(dtype)
    weight.view(torch.uint8)[1, ROW, 301] = code
    return QuantizedWeights.from_fp8(weight.to(device), scale.to(device), **options)


def spoiled(scales, value):
    scales[1, ROW, 1] = value
    return scales


def e8m0(blocks=K // 32):
    return torch.full((E, N, blocks), 120, dtype=torch.uint8)


def fp4(device):
    return random_bytes(E, N, K // 2).to(device)


CASES = {
    "block": lambda device: fp8(device, torch.ones(E, 1, 4) / 64),
    "block-in-place": lambda device: fp8(device, torch.ones(E, 1, 4, dtype=BF16) / 64, code=0xFF, copy=False),
    "small-blocks": lambda device: fp8(device, torch.ones(E, 2, 8) / 64, block=(64, 64)),
    "channel-e5m2": lambda device: fp8(device, torch.ones(E, N) / 64, E5M2, 0x7D),
    "infinity": lambda device: fp8(device, e8m0(), E5M2, 0xFC),
    "mxfp8-code": lambda device: fp8(device, e8m0()),
    "mxfp8-scale": lambda device: fp8(device, spoiled(e8m0(), 255).view(E8M0), code=0),
    "mxfp4-scale": lambda device: QuantizedWeights.from_mxfp4(fp4(device), spoiled(e8m0(), 255).to(device)),
    "nvfp4-scale": lambda device: QuantizedWeights.from_nvfp4(
        fp4(device), spoiled(torch.ones(E, N, K // 16), torch.nan).to(device, E4M3), 1 / 64
    ),
    "int4-scale": lambda device: QuantizedWeights.from_integers(
        torch.ones(E, N, K, device=device).char(), spoiled(torch.ones(E, N, 4), torch.nan).to(device), bits=4
    ),
}


def check_gemm(backend, w, dtype, rows):
    x = torch.randn(2 * rows, K).to(backend.device, dtype)
    out = backend.grouped_gemm(x=x, w=w, offsets=offsets_of([rows, rows], backend.device), out_dtype=FP32)
    expected = torch.ones(2 * rows, N, dtype=torch.bool)
    expected[rows:, ROW] = False
    assert torch.equal(out.isfinite().cpu(), expected)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name_of)
@pytest.mark.parametrize("case", CASES)
@every_device
def test_in_a_gemm(backend, case, dtype):
    for rows in (1, 70):
        check_gemm(backend, CASES[case](backend.device), dtype, rows)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["small-blocks", "mxfp8-code", "mxfp4-scale", "nvfp4-scale"])
@on(first_of_each_family(tactics_of("cuda", "packed")))
def test_in_each_family(backend, case):
    check_gemm(backend, CASES[case]("cuda"), half("cuda"), 70)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name_of)
@pytest.mark.parametrize("case", CASES)
@every_device
def test_in_a_layer_of_two_tokens(backend, case, dtype):
    """The weights are its down projection, and only the second token goes to expert 1."""
    w2 = CASES[case](backend.device)
    w1 = moiety.quantize(torch.randn(E, 2 * K, N, device=backend.device) / 16, w2.format)
    x, ids = torch.randn(2, N).to(backend.device, dtype), torch.tensor([[0], [1]], device=backend.device)
    out = moiety.fused_moe(x, w1, w2, ids, torch.ones(2, 1, device=backend.device))
    assert (~out.isfinite()).nonzero().tolist() == [[1, ROW]]
