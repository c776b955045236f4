"""Runs hybrid-loader and its peers in turn, and writes a table and a chart.

pip install ".[benchmarks]"
python examples/benchmarks --data FASHION_MNIST_FOLDER --out results

After each part, the folder gets results.md, the raw times in results.json, and a chart of the
headline rows in results.png. Runs of separate parts into one folder add up. The exit status is 1
if a part raises or misses a must.
"""

import accelerator
import buckets
import chunks
import command
import decoding
import defaults
import drop_in
import files
import footprint
import in_memory
import keyed_packing
import on_storage
import packing
import preparing
import sequences
import tables


def main() -> None:
    modules = in_memory, on_storage, decoding, tables, files, chunks, packing, drop_in
    modules += keyed_packing, accelerator, defaults, footprint
    modules += buckets, sequences, preparing
    benchmarks = {run.__name__: run for module in modules for run in module.BENCHMARKS}
    command.main(benchmarks, __doc__)


if __name__ == "__main__":
    main()
