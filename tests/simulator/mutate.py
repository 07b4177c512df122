"""Breaks the simulator in one place at a time, and fails unless its tests notice.

Run it after `make test-simulated`, with the Python of build/newest: some witnesses need its Triton.
It edits the sources in place, and puts each back. Arguments choose the files.
"""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build/make"

# A file, what it says, what the mutant says, and the tests that must notice.
MUTANTS = [
    ("base/numbers.cpp", "code - 127", "code - 126", "mxfp8"),
    ("machine/grid.cpp", "timing.products_are_late() ?", "timing.copies_are_late() && false ?", "mutant_of"),
    (
        "machine/shared_memory.cpp",
        "!reader.fenced.covers(write)",
        "!reader.seen.covers(write)",
        "fence",
    ),
    (
        "machine/tensor_map.cpp",
        "coordinate < map.extents[axis]",
        "coordinate <= map.extents[axis]",
        "themselves",
    ),
    ("instructions/bulk_copy.cpp", "kVectorBytes, map_.swizzle_bytes);", "kVectorBytes, 16);", "tma"),
    ("machine/shared_memory.cpp", "Milestone::committed", "Milestone::issued", "tcgen05 and written"),
    ("machine/shared_loads.cpp", "(is_used[result] && !in_all_lanes)", "is_used[result]", "found and unused"),
    ("machine/grid.cpp", "fence->second > time", "fence->second > time + 1", "global"),
    (
        "instructions/tcgen05.cpp",
        "reach(milestone);",
        "reach(milestone), warp.tensor_order.fence_before_sync();",
        "found and before",
    ),
    ("instructions/tcgen05.cpp", "{index % 2 * 8 + lane / 4,", "{index % 2 + lane / 4 * 2,", "fragments"),
    (
        "instructions/bulk_copy.cpp",
        "write(places[i], filled)",
        "write(places[i] + 16 - filled, filled)",
        "pair_mxfp4_by",
    ),
    ("machine/tensor_order.cpp", "if (followed_[due]", "if (clocks_.offered[due]", "found and after"),
    ("machine/tensor_order.cpp", "rules_ == Rules::tritons && (", "(", "wait and mma"),
    ("instructions/barrier.cpp", "warp.seat - warp.index;", "kMostWarps;", "found and fence"),
    ("instructions/conversion.cpp", "rounding == 2", "rounding == 1", "conversions"),
    ("instructions/bulk_copy.cpp", "given[1 + row]", "given[4 - row]", "gathering"),
    ("instructions/tiles.cpp", "{16, 128, 64, 32}", "{16, 128, 32, 64}", "depth"),
    (
        "instructions/tiles.cpp",
        "? stride_bytes : leading_bytes",
        "? stride_bytes : stride_bytes",
        "transposed",
    ),
    ("instructions/tiles.cpp", ">> bit % 8", ">> (bit + format.bits()) % 8", "mxfp4_by_mxfp8"),
    ("instructions/mma.cpp", "a_lane + row / 8]", "a_lane]", "nvfp4_120"),
    ("instructions/wgmma.cpp", "warp.index % 4 * kStripRows", "warp.index % 2 * kStripRows", "themselves"),
    ("instructions/tcgen05.cpp", "index / 2 % 2 * 8 + lane / 4", "index / 2 % 2 + lane / 4 * 2", "fragments"),
    ("instructions/tcgen05.cpp", "from + 4 * word", "from + 4 * (3 - word)", "swizzled_scales"),
    ("instructions/tcgen05_mma.cpp", "factor.first_scale_byte + index", "index", "mxfp8"),
    ("instructions/tcgen05_mma.cpp", "first_row * (TensorMemory::kRows / m_)", "first_row", "m_64"),
    (
        "instructions/tcgen05_mma.cpp",
        "read_shared(*block, b,",
        "read_shared(*(block = blocks_[0]), b,",
        "pair",
    ),
]
TESTS_FAILED = 1  # pytest's status


def build() -> None:
    subprocess.run(
        ["cmake", "--build", BUILD, "--target", "moiety_simulator"], check=True, capture_output=True
    )


def is_noticed(tests: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-x", "--simulate", "H100", "-k", tests]
    environment = os.environ | {"PYTHONPATH": str(BUILD / "python")}
    done = subprocess.run([*command, HERE.parent / "python/simulated"], env=environment, capture_output=True)
    return done.returncode == TESTS_FAILED


def main(files: list[str]) -> int:
    survivors = 0
    for file, old, new, tests in MUTANTS:
        if files and file not in files:
            continue
        source = (HERE / file).read_text()
        assert source.count(old) == 1, f"{file} must say `{old}` once"
        try:
            (HERE / file).write_text(source.replace(old, new))
            build()
            noticed = is_noticed(tests)
        finally:
            (HERE / file).write_text(source)
        survivors += not noticed
        print("noticed " if noticed else "SURVIVED", file, new, flush=True)
    build()
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
