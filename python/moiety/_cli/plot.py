"""The figure of `moiety bench`."""

from pathlib import Path
from typing import Any

from moiety._extras import require

_FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {"memory": "#3b7dbf", "arithmetic": "#d9822b"}


def _new_figure() -> Any:
    # Not through pyplot, which would look for a display.
    return require("matplotlib.figure", "--plot", "plot").Figure(figsize=(11, 4.4), layout="constrained")


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ValueError(f"--plot must end in {' or '.join(_FORMATS)}, got {path}")
    _new_figure()


def draw(path: Path, title: str, rows: list[dict[str, Any]]) -> None:
    figure = _new_figure()
    figure.suptitle(title, fontsize=11)
    times, shares = figure.subplots(1, 2)
    tokens = [row["tokens"] for row in rows]
    labels = [f"{count:,}" for count in tokens]

    times.loglog(tokens, [row["us"] for row in rows], "o-", color="black", label="Moiety")
    times.loglog(tokens, [row["floor_us"] for row in rows], ".--", color="grey", label="roofline")
    times.set_xticks(tokens, labels)
    times.set_xticks([], minor=True)
    times.set(xlabel="tokens", ylabel="time of the layer (µs)")
    times.grid(alpha=0.3)
    times.legend(frameon=False)

    for bound, colour in _COLOURS.items():
        percent = {at: 100 * row["roofline_share"] for at, row in enumerate(rows) if row["bound"] == bound}
        if percent:
            bars = shares.bar(list(percent), list(percent.values()), color=colour, label=f"bound by {bound}")
            shares.bar_label(bars, fmt="%.0f%%")
    shares.axhline(100, color="grey", linestyle="--", zorder=0)
    shares.set_xticks(range(len(rows)), labels)
    top = 125 * max(1, *(row["roofline_share"] for row in rows))
    shares.set(xlabel="tokens", ylabel="share of the roofline (%)", ylim=(0, top))
    shares.legend(frameon=False, ncols=2, loc="upper center")
    figure.savefig(path, dpi=150)
