"""The command line: which parts run, where their results go, and the exit status."""

import argparse
import sys
from collections.abc import Mapping
from pathlib import Path

import headlines
import numpy as np
import parts
import report

import hybrid_loader as hl


def main(benchmarks: Mapping[str, parts.Benchmark], description: str) -> None:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", help="an MNIST-format folder (default: random images)")
    parser.add_argument("--out", type=Path, help="a folder to add the results to")
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--only", nargs="+", choices=benchmarks, metavar="PART", help="run only these: %(choices)s"
    )
    which.add_argument("--quick", action="store_true", help="run only the README's headline rows")
    parser.add_argument("--smoke", action="store_true", help="use tiny work, and judge no figure")
    args = parser.parse_args()

    names = [row.part for row in headlines.HEADLINES] if args.quick else args.only or benchmarks
    data = load_images(args.data, 1000 if args.smoke else None)
    kind = "Images from an MNIST folder" if args.data else "Random images"
    setup, done = parts.describe_setup(kind, args.smoke), {}
    for name in dict.fromkeys(names):
        print(name, flush=True)
        done[name] = parts.run(benchmarks[name], data, setup, args.smoke)
        print(f"  took {done[name].seconds:.1f} s", flush=True)
        if args.out:
            add_to_folder(args.out, name, done[name])

    print(f"\n{report.markdown(done)}", flush=True)
    if failures := parts.failures(done) + headlines.missing(done):
        sys.exit("\n- ".join(["The benchmark failed:", *failures]))


def load_images(folder: str | None, count: int | None) -> dict[str, np.ndarray]:
    if folder:
        return {name: x[:count] for name, x in hl.datasets.mnist(folder, "train").items()}
    rng, count = np.random.default_rng(0), count or 60_000
    images = rng.integers(0, 256, (count, 28, 28, 1), np.uint8)
    return {"image": images, "label": rng.integers(0, 10, count, np.int32)}


def add_to_folder(folder: Path, name: str, part: parts.Part) -> None:
    """Replaces this part's earlier results there, and keeps those of the other parts."""
    folder.mkdir(parents=True, exist_ok=True)
    kept = parts.load(folder / "results.json") | {name: part}
    parts.save(kept, folder / "results.json")
    (folder / "results.md").write_text(report.markdown(kept), encoding="utf-8")
    if any(row.part == name for row in headlines.HEADLINES):
        (folder / "results.png").unlink(missing_ok=True)
        if speeds := headlines.measured(kept):
            headlines.chart(speeds, folder / "results.png")
