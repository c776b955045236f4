"""Running the parts of the benchmark, and keeping their results in a folder."""

import dataclasses
import gc
import json
import os
import platform
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from harness import Race, Results, Target

Benchmark = Callable[[Results, Any], None]
"""A part. It gets the images and their labels, which it may ignore."""


@dataclasses.dataclass
class Part:
    """One run of one part. If it raised, `results` holds what it had measured until then."""

    results: Results
    setup: str
    seconds: float
    error: str | None


def describe_setup(data: str, smoke: bool) -> str:
    return (
        f"{data}. Python {platform.python_version()}, JAX {jax.__version__}, "
        f"device: {jax.devices()[0].device_kind}, {os.cpu_count()} cores."
        + " The work is tiny, so the figures mean nothing."
        * smoke
    )


def run(benchmark: Benchmark, data: Any, setup: str, smoke: bool) -> Part:
    results, error, started = Results(smoke), None, time.perf_counter()
    gc.freeze()  # So that what earlier parts imported does not slow this part's collections.
    try:
        benchmark(results, data)
    except Exception as raised:
        traceback.print_exc()
        error = " ".join(f"{type(raised).__name__}: {raised}".split())
    gc.collect()  # Ends the threads and workers of its loaders.
    gc.unfreeze()
    return Part(results, setup, time.perf_counter() - started, error)


def failures(parts: dict[str, Part]) -> list[str]:
    """A line for each part that raised, and for each must that was missed on real work."""
    lines = []
    for name, part in parts.items():
        if part.error:
            lines.append(f"{name} raised {part.error}")
        lines += [
            f"{name} missed a must: {x.name} is {x.value:.3f}x, and must be {x.describe(x.must)}"
            for x in part.results.targets
            if not (part.results.smoke or x.reaches(x.must))
        ]
    return lines


def save(parts: dict[str, Part], path: Path) -> None:
    """Replaces the file at once, so that a run which is killed loses no earlier results."""
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps({k: dataclasses.asdict(x) for k, x in parts.items()}, indent=1))
    draft.replace(path)


def load(path: Path) -> dict[str, Part]:
    parts = {}
    for name, part in (json.loads(path.read_text()) if path.exists() else {}).items():
        found = part["results"]
        found["races"] = {work: Race(**race) for work, race in found["races"].items()}
        found["targets"] = [Target(**target) for target in found["targets"]]
        parts[name] = Part(**part | {"results": Results(**found)})
    return parts
