"""Comparisons whose failures say where a result is wrong."""

import bisect
import re

import pytest
import torch

STRIP = 16  # columns: the narrowest part of a tile that one warp owns
FP32_ERROR = 2e-5  # of the sums and of the GPU's approximate exponential, relative to a row
SHOWN = 6


def runs(flags):
    """The true places of a vector, such as "3-7, 12 (6 of 40)"."""
    places = flags.nonzero().flatten().tolist()
    spans = []
    for place in places:
        if spans and spans[-1][1] == place - 1:
            spans[-1][1] = place
        else:
            spans.append([place, place])
    shown = [f"{first}-{last}" if last > first else str(first) for first, last in spans[:SHOWN]]
    return ", ".join(shown + ["..."] * (len(spans) > SHOWN)) + f" ({len(places)} of {len(flags)})"


def groups(wrong_rows, offsets):
    """A line for each of the first wrong groups, with rows counted from the group's start."""
    wrong_rows, edges = wrong_rows.cpu(), [0, *offsets.tolist(), len(wrong_rows)]
    wrong = sorted({bisect.bisect_right(edges, row) - 1 for row in wrong_rows.nonzero().flatten().tolist()})
    sizes = sorted({edges[e + 1] - edges[e] for e in wrong})
    yield f"{len(wrong)} wrong groups, of sizes {sizes[:40]}"
    for e in wrong[:SHOWN]:
        name = f"group {e}" if e < len(offsets) else "past the last offset"
        yield f"{name}, from row {edges[e]}: its rows {runs(wrong_rows[edges[e] : edges[e + 1]])}"


def failure(headline, actual, wrong_rows, wrong_columns, offsets):
    lines = [headline, f"rows {runs(wrong_rows)}", f"columns {runs(wrong_columns)}"]
    if unwritten := int(actual.isnan().sum()):
        lines.append(f"{unwritten} NaN: never written, or computed from poison")
    if offsets is not None:
        lines += groups(wrong_rows, offsets)
    return AssertionError("\n  ".join(lines))


def assert_exact(actual, expected, offsets=None):
    """`actual` is `expected`, rounded once to its dtype."""
    assert actual.shape == expected.shape
    actual, expected = torch.atleast_2d(actual, expected.to(actual.device, actual.dtype))
    wrong = actual != expected
    if wrong.any():
        row = int(wrong.any(1).nonzero()[0])
        column = int(wrong[row].nonzero()[0])
        headline = f"[{row}, {column}] is {actual[row, column].item()}, not {expected[row, column].item()}"
        raise failure(headline, actual, wrong.any(1), wrong.any(0), offsets)


def assert_close(actual, expected, offsets=None, roundings=1):
    """Every row and every strip of columns is within `roundings` worst-case roundings, in relative L2.

    A row or strip that should be 0 must be exactly 0.
    """
    assert actual.shape == expected.shape
    limit = roundings * torch.finfo(actual.dtype).eps / 2 + FP32_ERROR
    expected = expected.to(actual.device)
    error, size = (actual.double() - expected).square(), expected.square()

    def by_strip(squares):
        columns = squares.sum(0)
        return torch.nn.functional.pad(columns, (0, -len(columns) % STRIP)).view(-1, STRIP).sum(1)

    wrong_rows = ~(error.sum(1) <= limit**2 * size.sum(1))
    wrong_strips = ~(by_strip(error) <= limit**2 * by_strip(size))
    if wrong_rows.any() or wrong_strips.any():
        worst_row = (error.sum(1) / size.sum(1)).sqrt().nan_to_num(0).max()
        worst_strip = (by_strip(error) / by_strip(size)).sqrt().nan_to_num(0).max()
        headline = (
            f"relative error over {limit:.2g}: worst row {worst_row:.2g}, worst strip {worst_strip:.2g}"
        )
        raise failure(
            headline, actual, wrong_rows, wrong_strips.repeat_interleave(STRIP)[: actual.shape[1]], offsets
        )


def assert_layer_close(actual, expected):
    """A layer rounds three times, but independently, so its error stays well under two worst cases."""
    assert_close(actual, expected, roundings=2)


def relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def assert_rows_are(actual, values):
    """Each row holds one value, given to four digits, in all its columns."""
    limits = torch.finfo(actual.dtype)
    expected = torch.tensor(values, dtype=torch.float64)[:, None].expand(-1, actual.shape[1])
    least = limits.smallest_normal * limits.eps
    torch.testing.assert_close(actual.double().cpu(), expected, rtol=limits.eps + 1e-4, atol=least)


def raises(error, words):
    """The message has the pieces between the bars, in order."""
    return pytest.raises(error, match=".*".join(map(re.escape, words.split("|"))))
