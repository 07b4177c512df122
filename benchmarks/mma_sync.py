"""One dense BF16 product by mma.sync: Triton's at several tiles, and the mma family's."""

import os
from functools import partial

import torch
import triton
import triton.language as tl
from contenders import mma_tactics
from run import rested_us
from torch import Tensor
from work import empty, error, normal

import moiety

os.environ["DISABLE_MMA_V3"] = "1"  # Triton would take wgmma on Hopper

SIDE = 8192
BAND = tl.constexpr(16)  # row tiles that sweep the columns together
TILES = [  # rows, columns, depth, warps, stages
    (128, 256, 64, 8, 3),
    (128, 256, 64, 8, 4),
    (256, 128, 64, 8, 3),
    (256, 128, 64, 8, 4),
    (128, 256, 32, 8, 4),
    (128, 128, 64, 4, 3),
    (128, 128, 64, 4, 4),
    (128, 128, 32, 4, 4),
]


@triton.jit
def _product(
    x: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    side: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    tile, band_tiles = tl.program_id(0), BAND * (side // columns)
    row = (tile // band_tiles * BAND + tile % BAND) * rows + tl.arange(0, rows)
    column = tile % band_tiles // BAND * columns + tl.arange(0, columns)
    x += row[:, None] * side + tl.arange(0, depth)[None, :]
    w += column[None, :] * side + tl.arange(0, depth)[:, None]
    sums = tl.zeros([rows, columns], tl.float32)
    for k in range(0, side, depth):
        sums = tl.dot(tl.load(x + k), tl.load(w + k), sums)
    tl.store(out + row[:, None] * side + column[None, :], sums.to(tl.bfloat16))


def triton_product(x: Tensor, w: Tensor, tile: tuple[int, ...]) -> Tensor:
    rows, columns, depth, warps, stages = tile
    out, grid = empty(SIDE, SIDE), (SIDE // rows * (SIDE // columns),)
    kernel = _product[grid](x, w, out, SIDE, rows, columns, depth, num_warps=warps, num_stages=stages)
    if "mma.sync" not in kernel.asm["ptx"]:
        raise RuntimeError("Triton did not use mma.sync")
    return out


def main() -> None:
    x, w = normal(SIDE, SIDE), normal(SIDE, SIDE)
    grouped = x, w[None], torch.tensor([SIDE], device="cuda")
    (tactic,) = mma_tactics(moiety.grouped_gemm, *grouped)
    calls = {f"Moiety's {tactic}": partial(moiety.grouped_gemm, *grouped, tactic=tactic)}
    for tile in TILES:
        calls["Triton {}x{}x{}, {} warps, {} stages".format(*tile)] = partial(triton_product, x, w, tile)

    expected = (x @ w.T).float()
    print(f"{torch.cuda.get_device_name()}: {SIDE} cubed\n\n| kernel | TFLOP/s | error |\n|---|--:|--:|")
    for name, call in calls.items():
        try:
            print(f"| {name} | {2 * SIDE**3 / rested_us([call]) / 1e6:.0f} | {error(call(), expected):.1e} |")
        except triton.OutOfResources:
            print(f"| {name} | does not fit | |")


if __name__ == "__main__":
    main()
