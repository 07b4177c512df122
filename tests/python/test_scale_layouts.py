"""`swizzle_scales`, `unswizzle_scales` and `quantize_mxfp8`."""

import pytest
import torch
from support import oracle
from support.arrays import BF16, FP16, FP32, POISON, Guarded, offsets_of, place
from support.backends import every_device
from support.compare import assert_close, raises
from support.formats import (
    E8M0,
    blocks_in,
    e8m0_values,
    mxfp8_of_rows,
    plain,
    random_bytes,
    same_bits,
    spread,
    swizzled,
)

import moiety

GROUPS = {
    "uniform": [(256, 512)] * 3,
    "varying": [(130, 160), (0, 96), (1, 1), (128, 2880), (77, 0), (300, 33), (700, 1100)],
    # Rows of whole vectors, with and without padding, and after a tensor that leaves them unaligned.
    "wide": [(256, 1024), (300, 480), (1100, 1536), (3, 40), (130, 512)],
    "many": [(index % 7 * 9, index % 5 * 40) for index in range(1100)],
    "many-uniform": [(3, 40)] * 500,
    "none": [],
}
both_ways = pytest.mark.parametrize("columnwise", [False, True], ids=["rowwise", "columnwise"])


def joined(parts):
    return torch.cat([*parts, torch.zeros(0, dtype=torch.uint8)])


def random_scales(shapes, columnwise, block=32):
    turned = [shape[::-1] if columnwise else shape for shape in shapes]
    return [random_bytes(rows, blocks_in(columns, block), low=1, high=255) for rows, columns in turned]


def guarded(operation, scales, shapes, length, order="row", **options):
    out = Guarded((1, length), torch.uint8, scales.device, order)
    result = operation(scales, shapes, out=out.array[0], **options)
    out.assert_intact("out")
    return result.cpu()


@pytest.mark.parametrize("compact", [False, True], ids=["padded", "compact"])
@pytest.mark.parametrize("group", GROUPS)
@both_ways
@every_device
def test_both_directions_with_shapes_on_the_host_or_the_device(backend, columnwise, group, compact):
    shapes, options = GROUPS[group], {"columnwise": columnwise, "compact": compact}
    scales = random_scales(shapes, columnwise)
    dirty, clean = (joined(plain(s, columnwise, compact, padding) for s in scales) for padding in (POISON, 0))
    tiled = joined(map(swizzled, scales))
    dirty_tiled = tiled.masked_fill(tiled == 0, POISON)
    on_device = torch.tensor(shapes, dtype=torch.int32).view(-1, 2).to(backend.device)
    for operation, source, expected in [
        (moiety.swizzle_scales, dirty, tiled),
        (moiety.unswizzle_scales, dirty_tiled, clean),
    ]:
        source = source.to(backend.device)
        assert torch.equal(operation(source, shapes, **options).cpu(), expected)
        longer = torch.nn.functional.pad(expected, (0, 1000 + -len(expected) % 16 + 3))
        unaligned = torch.nn.functional.pad(source, (1, 0))[1:]
        assert torch.equal(guarded(operation, unaligned, shapes, len(longer), "odd", **options), longer)
        assert torch.equal(
            operation(source, on_device, out=torch.full_like(longer, 9).to(backend.device), **options).cpu(),
            longer,
        )
        default = operation(source, on_device.long(), **options)
        assert torch.equal(default[: len(expected)].cpu(), expected) and not default[len(expected) :].any()


@pytest.mark.gpu
@pytest.mark.parametrize("operation", [moiety.swizzle_scales, moiety.unswizzle_scales])
@both_ways
def test_a_gpu_whose_warps_take_many_tiles_agrees_with_the_cpu(operation, columnwise):
    shapes = [(4100, 8192), (33, 7), (9000, 2880)] * 16
    source = random_bytes(40 * 2**20)
    expected = operation(source, shapes, columnwise=columnwise)
    assert torch.equal(operation(source.cuda(), shapes, columnwise=columnwise).cpu(), expected)


@every_device
def test_padding_of_the_input_is_not_copied(backend):
    scales = torch.full((256, 8), POISON, dtype=torch.uint8)
    scales[:130, :5] = 127
    out = moiety.swizzle_scales(scales.flatten().to(backend.device), [(130, 160)])
    assert (len(out), int(out.eq(127).sum()), int(out.eq(0).sum())) == (2048, 650, 2048 - 650)
    for mark, place_of in enumerate([(1, 0), (32, 0), (0, 4), (129, 4)]):
        scales[place_of] = mark + 1
    out = moiety.swizzle_scales(scales.flatten().to(backend.device), [(130, 160)])
    assert out[[16, 4, 512, 1552]].tolist() == [1, 2, 3, 4]


@every_device
def test_blocks_of_16_and_typed_scales(backend):
    [scales] = random_scales([(130, 170)], False, 16)
    source = plain(scales, False, True).to(backend.device).view(E8M0)
    out = moiety.swizzle_scales(source, [(130, 170)], compact=True, block=16)
    assert same_bits(out, swizzled(scales).view(E8M0))


@pytest.mark.gpu
@pytest.mark.sanitizer
@both_ways
def test_shapes_on_the_gpu_cannot_reach_outside_either_buffer(columnwise):
    [scales] = random_scales([(128, 128)], columnwise)
    source = torch.cat([plain(scales, columnwise, False), random_bytes(600)]).cuda()
    for bad in [(-5, 128), (2**40, 2**40), (4096, 4096)]:
        shapes = torch.tensor([(128, 128), bad, (2**31, 2**31)]).cuda()
        assert [kernel.step for kernel in moiety.explain(moiety.swizzle_scales, source, shapes).kernels] == [
            "swizzle"
        ]
        out = guarded(moiety.swizzle_scales, source, shapes, 3000, columnwise=columnwise)
        assert torch.equal(out[:512], swizzled(scales)) and not out[512:].any()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"scales": random_bytes(2047)}, ValueError, "scales has shape [2047]|at least 2048 bytes|padded"),
        ({"scales": random_bytes(1039), "compact": True}, ValueError, "at least 1040 bytes|compact"),
        (
            {"scales": random_bytes(256, 8)},
            ValueError,
            "[256, 8], but shapes[0] is [130, 160]|5 columns|flat",
        ),
        ({"scales": random_bytes(129, 5)}, ValueError, "scales has shape [129, 5]|at least 130 rows"),
        ({"scales": random_bytes(130, 8)[:, :5]}, ValueError, "scales|dense"),
        ({"scales": random_bytes(130, 5), "columnwise": True}, ValueError, "shape [130, 5]|[bytes]"),
        ({"scales": random_bytes(4096)[::2]}, ValueError, "scales|dense"),
        ({"scales": torch.ones(2048)}, TypeError, "scales has dtype float32|uint8"),
        ({"out": random_bytes(2000)}, ValueError, "out has shape [2000]|at least 2048 bytes|swizzled"),
        ({"shapes": [(130, -1)]}, ValueError, "shapes[0] is [130, -1]"),
        ({"shapes": [(2**30, 2**30)]}, ValueError, "would take over"),
        ({"shapes": (130, 160)}, TypeError, "shapes|list of pairs"),
        ({"shapes": torch.ones(1, 3).int()}, ValueError, "shapes has shape [1, 3]|[G, 2]"),
        ({"block": 0}, ValueError, "block|positive"),
    ],
)
def test_a_bad_swizzle_is_refused(change, error, words):
    with raises(error, f"swizzle_scales: |{words}"):
        moiety.swizzle_scales(**{"scales": random_bytes(2048), "shapes": [(130, 160)]} | change)


def test_a_swizzle_in_place_is_refused():
    scales = random_bytes(512)
    with raises(ValueError, "out overlaps scales"):
        moiety.swizzle_scales(scales, [(128, 128)], out=scales)


COUNTS = [130, 0, 1, 256, 45] + [0, 3] * 20
TAIL = 140


@pytest.mark.parametrize(
    ("columns", "dtype"), [(160, BF16), (141, FP32), (288, FP32), (256, FP16), (136, BF16)]
)
@both_ways
@every_device
def test_grouped_rows_to_mxfp8_in_both_layouts(backend, columnwise, columns, dtype):
    used = sum(COUNTS)
    x = (torch.randn(used + TAIL, columns) * torch.rand(used + TAIL, 1) ** 8).to(dtype)
    x[5], x[used:] = 0, torch.nan
    parts = [mxfp8_of_rows(part.T if columnwise else part) for part in x[:used].split(COUNTS) if len(part)]
    values = torch.cat(
        [codes.view(torch.uint8).T if columnwise else codes.view(torch.uint8) for codes, _ in parts]
    )
    for is_swizzled in (False, True):
        out = moiety.quantize_mxfp8(
            place(x, dtype, backend.device),
            offsets_of(COUNTS, backend.device),
            columnwise=columnwise,
            swizzled=is_swizzled,
        )
        assert same_bits(out.values.view(torch.uint8), torch.nn.functional.pad(values, (0, 0, 0, TAIL)))
        if is_swizzled or columnwise:
            expected = joined(swizzled(s) if is_swizzled else plain(s, True, False) for _, s in parts)
        else:
            expected = torch.cat([scales for _, scales in parts])
        assert (
            torch.equal(out.scales[: len(expected)].cpu(), expected) and not out.scales[len(expected) :].any()
        )


@pytest.mark.parametrize("columns", [20, 160, 256, 512, 2880])
@every_device
def test_a_matrix_of_scales_is_swizzled_by_group(backend, columns):
    x = (torch.randn(sum(COUNTS) + TAIL, columns) * torch.rand(sum(COUNTS) + TAIL, 1) ** 8).to(backend.device)
    expected = moiety.quantize_mxfp8(x, offsets_of(COUNTS, backend.device), swizzled=True).scales
    scales, shapes = moiety.quantize_mxfp8(x).scales, [(rows, columns) for rows in COUNTS]
    for given in (shapes, torch.tensor(shapes).to(backend.device)):
        for source in (scales, scales[: sum(COUNTS)].clone()):
            out = moiety.swizzle_scales(source, given)
            assert torch.equal(out, expected[: len(out)]) and not expected[len(out) :].any()


@every_device
def test_mxfp8_rows_feed_a_grouped_gemm(backend):
    x, offsets = torch.randn(200, 96).to(backend.device, BF16), offsets_of([131, 0, 60], backend.device)
    w = moiety.quantize(torch.randn(3, 40, 96).to(backend.device), "mxfp8")
    values, scales = moiety.quantize_mxfp8(x)
    exact = values.float() * spread(e8m0_values(scales.cpu()), (1, 32), x.shape).to(backend.device)
    rows = moiety.quantize_mxfp8(x, offsets, swizzled=True)
    out = moiety.grouped_gemm(rows.values, w, offsets, x_scale=rows.scales)
    assert_close(out, oracle.grouped_gemm(exact, w.dequantize(), offsets), offsets)


@every_device
def test_nan_and_infinity_spoil_only_their_own_block(backend):
    x = torch.ones(2, 64, dtype=BF16)
    x[0, 3], x[1, 40] = torch.nan, -torch.inf
    values, scales = moiety.quantize_mxfp8(x.to(backend.device))
    assert scales.tolist() == [[255, 119], [119, 255]]
    assert values.float().isnan().sum(1).tolist() == [32, 32]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@both_ways
def test_a_gpu_rounds_every_16_bit_value_as_the_cpu_does(columnwise, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    # Neighbours 128 apart span many binades, so some of each block become subnormal or zero.
    x = torch.cat([values.view(-1, 128), values.view(-1, 128).T.reshape(-1, 128)])
    on_cpu, on_gpu = (
        moiety.quantize_mxfp8(x.to(device), columnwise=columnwise) for device in ("cpu", "cuda")
    )
    assert all(map(same_bits, on_gpu, on_cpu))


@every_device
def test_nothing_to_quantize(backend):
    for shape in [(0, 64), (5, 0)]:
        values, scales = moiety.quantize_mxfp8(
            torch.ones(shape, dtype=BF16).to(backend.device), swizzled=True
        )
        assert (values.shape, scales.shape) == (shape, (0,))


def test_bad_offsets_are_refused_on_the_cpu():
    with raises(ValueError, "quantize_mxfp8: offsets[1] is 2|never decrease"):
        moiety.quantize_mxfp8(torch.ones(5, 32), torch.tensor([3, 2]))
