"""The rows of the README's Speed table. `--quick` runs their parts, and the chart shows them."""

from pathlib import Path
from typing import NamedTuple

from parts import Part


class Headline(NamedTuple):
    part: str
    target: str
    """The name of the part's target, whose value is our speed over the peer's."""
    work: str
    peer: str


HEADLINES = (
    Headline(
        "scan_beside_peers", "scan, speed over jax-sgmc", "Images in memory, in scan", "jax-sgmc"
    ),
    Headline(
        "small_records",
        "small records, speed over Grain's best",
        "Small ArrayRecord records",
        "Grain at its best",
    ),
    Headline(
        "parquet",
        "Parquet, speed over Hugging Face's streaming in batches",
        "Parquet",
        "Hugging Face's streaming",
    ),
    Headline(
        "tar_shards",
        "Tar shards, shuffle=True, speed over WebDataset",
        "Tar shards, once indexed",
        "WebDataset",
    ),
    Headline(
        "packed_rows",
        '"fit", plan included, speed over Grain\'s best',
        "Documents packed into rows",
        "Grain's first fit",
    ),
    Headline(
        "photos", "photos, speed over PyTorch", "Photos, cropped at random", "PyTorch with Pillow"
    ),
    Headline(
        "padded_texts", "padded texts, speed over PyTorch", "Texts padded by a collate", "PyTorch"
    ),
)


def measured(parts: dict[str, Part]) -> dict[Headline, float]:
    """The headline rows that these parts have a figure for."""
    values = {(k, x.name): x.value for k, part in parts.items() for x in part.results.targets}
    return {row: values[row[:2]] for row in HEADLINES if row[:2] in values}


def missing(parts: dict[str, Part]) -> list[str]:
    """A line for each headline row whose part has finished without it, as after a renaming."""
    finished, found = {name for name, part in parts.items() if not part.error}, measured(parts)
    rows = (row for row in HEADLINES if row.part in finished and row not in found)
    return [f"{row.part} gave no figure for {row.target!r}, a headline row" for row in rows]


def chart(speeds: dict[Headline, float], path: Path) -> None:
    """Bars that start at the peer's speed. On a log axis, twice and half as fast look alike."""
    from matplotlib.figure import Figure

    rows = sorted(speeds, key=speeds.__getitem__)
    values = [speeds[row] for row in rows]
    figure = Figure(figsize=(8, 1.1 + 0.55 * len(rows)), layout="constrained")
    figure.suptitle("hybrid-loader's speed over other loaders, in a shuffled epoch", weight="bold")
    axes = figure.subplots()
    bars = axes.barh(
        [f"{row.work}\nagainst {row.peer}" for row in rows],
        [value - 1 for value in values],
        left=1,
        height=0.6,
        color=["#1b6ac9" if value >= 1 else "#d9822b" for value in values],
    )
    axes.bar_label(bars, [f"{x:.{1 if x >= 1.5 else 2}f}x" for x in values], padding=4)
    axes.set_xscale("log")
    low, high = min(*values, 1) / 1.6, max(*values, 2) * 1.5
    ticks = [x for x in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if low <= x <= high]
    axes.set_xticks(ticks, [f"{x:g}x" for x in ticks])
    axes.set_xlim(low, high)
    axes.minorticks_off()
    axes.set_xlabel("Right of the black line, hybrid-loader is faster (log scale)")
    axes.axvline(1, color="black", linewidth=1)
    axes.grid(axis="x", color="#e3e6ea")
    axes.set_axisbelow(True)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.savefig(path, dpi=120)
