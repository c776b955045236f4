"""Runs hybrid-loader and its peers in turn, and writes a table and a chart.

pip install ".[benchmarks]"
python examples/benchmarks --data FASHION_MNIST_FOLDER --out results
"""

import argparse
import gc
from pathlib import Path

import accelerator
import chunks
import decoding
import defaults
import drop_in
import files
import footprint
import in_memory
import numpy as np
import on_storage
import packing
import report
import tables
from harness import Results

import hybrid_loader as hl


def main() -> None:
    modules = in_memory, on_storage, decoding, tables, files, chunks, packing, drop_in
    modules += accelerator, defaults, footprint
    benchmarks = {run.__name__: run for module in modules for run in module.BENCHMARKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="an MNIST-format folder (default: random images)")
    parser.add_argument("--out", type=Path, help="a folder for results.md and results.png")
    parser.add_argument("--only", nargs="+", choices=benchmarks, default=list(benchmarks))
    parser.add_argument("--quick", action="store_true", help="check that it runs, on tiny work")
    args = parser.parse_args()

    if args.data:
        data = hl.datasets.mnist(args.data, "train")
    else:
        rng = np.random.default_rng(0)
        images = rng.integers(0, 256, (60_000, 28, 28, 1), np.uint8)
        data = {"image": images, "label": rng.integers(0, 10, 60_000, np.int32)}
    if args.quick:
        data = {name: column[:1000] for name, column in data.items()}

    results = Results(args.quick)
    for name in args.only:
        benchmarks[name](results, data)
        gc.collect()
    text = report.markdown(results, "Images from an MNIST folder" if args.data else "Random images")
    print(text)
    if args.out:
        args.out.mkdir(parents=True, exist_ok=True)
        (args.out / "results.md").write_text(text)
        if results.races:
            report.chart(results, args.out / "results.png")


if __name__ == "__main__":
    main()
