"""The results as Markdown tables."""

from harness import Target
from parts import Part, failures


def markdown(parts: dict[str, Part]) -> str:
    targets, times, facts = [], [], []
    for part in parts.values():
        targets += [_target_row(x, judged=not part.results.smoke) for x in part.results.targets]
        for work, race in part.results.races.items():
            for number, (name, seconds) in enumerate(race.medians.items()):
                rounds = len(race.seconds[name])
                times.append(("" if number else work, name, f"{1000 * seconds:,.1f} ms", rounds))
        facts += part.results.facts.items()
    durations = [(name, f"{part.seconds:.0f} s") for name, part in parts.items()]
    sections = [
        _setups(parts),
        "\n".join(f"- **Failed:** {line}" for line in failures(parts)),
        _table(("target", "measured", "must", "aim", "verdict"), targets),
        _table(("work", "contestant", "median time", "rounds"), times),
        _table(("measure", "value"), facts),
        _table(("part", "took"), durations),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def _setups(parts: dict[str, Part]) -> str:
    """If a folder holds runs on different data or machines, this says which part had which."""
    names: dict[str, list[str]] = {}
    for name, part in parts.items():
        names.setdefault(part.setup, []).append(name)
    if len(names) == 1:
        return next(iter(names))
    return "\n".join(f"- {', '.join(which)}: {setup}" for setup, which in names.items())


def _table(header: tuple[str, ...], rows: list) -> str:
    lines = ("| " + " | ".join(map(str, row)) + " |" for row in rows)
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) * bool(rows)


def _target_row(target: Target, judged: bool) -> tuple[str, ...]:
    if not judged or (target.must is None and target.aim is None):
        verdict = "not judged"
    elif not target.reaches(target.must):
        verdict = "**missed**"
    elif target.aim is None:
        verdict = "met"
    else:
        verdict = "aim met" if target.reaches(target.aim) else "aim missed"
    bounds = map(target.describe, (target.must, target.aim))
    return target.name, f"{target.value:.2f}x", *bounds, verdict
