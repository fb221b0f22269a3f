"""Does `audit` take at most 2 s and 1 GB on a million cells, and at most 12 times that on ten million?

Usage: python -m benchmarks.audit_speed [--matrix DIR] [--repeats N]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import CORES, Cost, median_cost
from benchmarks.synthetic import grow_matrix
from kernelmut.matrix.store import shipped_matrix

CELLS = 1_000_000
MOST_SECONDS = 2
MOST_BYTES = 1e9
MOST_GROWTH = 12


def audit_cost(real: Path, cells: int, repeats: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        grow_matrix(real, Path(folder), cells)
        cost = median_cost(["audit", "--protocol", "kernelbench-official", "--matrix", folder], repeats)
    print(f"{cells:>10,} cells: {cost}", flush=True)
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrix", type=Path, default=shipped_matrix(), help="the real matrix to resample")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(f"Medians of {options.repeats} runs on {CORES} cores (targets: {MOST_SECONDS} s and 1 GB)")
    small, large = (audit_cost(options.matrix, cells, options.repeats) for cells in (CELLS, 10 * CELLS))
    time, memory = large.seconds / small.seconds, large.peak_bytes / small.peak_bytes
    print(f"Ten times the cells: {time:.1f} times the time, {memory:.1f} the memory (target: {MOST_GROWTH})")
    return small.seconds > MOST_SECONDS or small.peak_bytes > MOST_BYTES or max(time, memory) > MOST_GROWTH


if __name__ == "__main__":
    sys.exit(main())
