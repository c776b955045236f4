"""The results as Markdown tables and as a chart."""

import os
import platform
from pathlib import Path

import jax
from harness import Results, Target


def markdown(results: Results, data: str) -> str:
    device = jax.devices()[0].device_kind
    lines = [
        f"{data}. Python {platform.python_version()}, JAX {jax.__version__}, device: {device}, "
        f"{os.cpu_count()} cores.",
        "",
        "| target | measured | must | aim | verdict |",
        "|---|---|---|---|---|",
        *map(_target_row, results.targets),
        "",
        "| work | contestant | median time |",
        "|---|---|---|",
    ]
    for work, race in results.races.items():
        for number, (name, seconds) in enumerate(race.medians.items()):
            lines.append(f"| {'' if number else work} | {name} | {1000 * seconds:,.1f} ms |")
    lines += ["", "| measure | value |", "|---|---|"]
    lines += [f"| {name} | {value} |" for name, value in results.facts.items()]
    return "\n".join(lines) + "\n"


def _target_row(target: Target) -> str:
    sign = "≤" if target.at_most else "≥"
    if target.must is None and target.aim is None:
        verdict = "no target"
    elif not target.reaches(target.must):
        verdict = "**missed**"
    elif target.aim is None:
        verdict = "met"
    else:
        verdict = "aim met" if target.reaches(target.aim) else "aim missed"
    must, aim = ("" if x is None else f"{sign} {x:g}x" for x in (target.must, target.aim))
    return f"| {target.name} | {target.value:.2f}x | {must} | {aim} | {verdict} |"


def chart(results: Results, path: Path) -> None:
    """One panel of bars for each race that has a peer in it."""
    from matplotlib.figure import Figure

    races = {work: race.medians for work, race in results.races.items()}
    races = {work: times for work, times in races.items() if "hybrid-loader" in times} or races
    heights = [len(times) + 1.5 for times in races.values()]
    figure = Figure(figsize=(8, 0.3 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(races), height_ratios=heights, squeeze=False)[:, 0]
    for panel, (work, times) in zip(panels, races.items(), strict=True):
        colours = ["#1b6ac9" if "hybrid" in name else "#a0a7b0" for name in times]
        bars = panel.barh(list(times), [1000 * x for x in times.values()], color=colours)
        panel.bar_label(bars, fmt="{:,.0f} ms", padding=3)
        panel.set_title(work, loc="left", fontweight="bold", fontsize=10)
        panel.invert_yaxis()
        panel.margins(x=0.15)
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
