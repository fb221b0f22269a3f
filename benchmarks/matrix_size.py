"""Does a matrix of 3 million cells fit in 20 MB, with every file under 15 MiB?

Usage: python -m benchmarks.matrix_size [--matrix DIR]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.synthetic import grow_matrix
from kernelmut.matrix.rows import TABLES, CellRow
from kernelmut.matrix.store import read_table, shipped_matrix

CELLS = 3_000_000
MOST_BYTES = 20_000_000
MOST_FILE_BYTES = 15 * 2**20


def cell_entropy(folder: Path) -> float:
    """Bits in what a cell says, with its key left out."""
    results = list(CellRow._fields[TABLES[CellRow].key_columns :])
    counts = read_table(folder, CellRow).group_by(results).aggregate([([], "count_all")])["count_all"]
    shares = counts.to_numpy() / counts.to_numpy().sum()
    return float(-(shares * np.log2(shares)).sum())


def file_sizes(folder: Path) -> list[int]:
    return [path.stat().st_size for path in folder.rglob("*.parquet")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrix", type=Path, default=shipped_matrix(), help="the real matrix to resample")
    real = parser.parse_args().matrix
    with tempfile.TemporaryDirectory() as scratch:
        grown = Path(scratch)
        grow_matrix(real, grown, CELLS)
        print(f"{'table':<10}{'rows':>11}{'MB':>7}{'bytes a row':>13}{'in the real one':>17}")
        for record, (name, _) in TABLES.items():
            rows, size = len(read_table(grown, record)), sum(file_sizes(grown / name))
            real_rate = sum(file_sizes(real / name)) / max(1, len(read_table(real, record)))
            print(f"{name:<10}{rows:>11,}{size / 1e6:>7.2f}{size / max(1, rows):>13.2f}{real_rate:>17.2f}")
        sizes, entropy, real_entropy = file_sizes(grown), cell_entropy(grown), cell_entropy(real)
    print(f"Entropy of a cell: {entropy:.2f} bits, against {real_entropy:.2f} in the real matrix")
    print(f"In all: {sum(sizes) / 1e6:.1f} MB (target: {MOST_BYTES / 1e6:g})")
    print(f"Largest file: {max(sizes) / 2**20:.1f} MiB (target: {MOST_FILE_BYTES / 2**20:g})")
    return not (sum(sizes) <= MOST_BYTES and max(sizes) < MOST_FILE_BYTES and entropy >= real_entropy)


if __name__ == "__main__":
    sys.exit(main())
