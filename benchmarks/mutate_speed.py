"""Does `mutate` take at most 3 s on 3,000 lines of kernels?

Usage: python -m benchmarks.mutate_speed [--repeats N]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import CORES, median_cost
from benchmarks.synthetic import kernel_file
from kernelmut import api

LINES = 3000
MOST_SECONDS = 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    source = kernel_file(LINES)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.py")
        path.write_text(source, encoding="utf-8")
        print(f"{len(source.splitlines()):,} lines, {len(api.mutate(path)):,} edits")
        print(f"Medians of {repeats} runs on {CORES} cores (target: {MOST_SECONDS} s)")
        as_text, as_json = (median_cost(["mutate", str(path), *flags], repeats) for flags in ([], ["--json"]))
    print(f"As text: {as_text}\nAs JSON: {as_json}")
    return max(as_text.seconds, as_json.seconds) > MOST_SECONDS


if __name__ == "__main__":
    sys.exit(main())
