"""Does the HTML report of the whole census open in 2 s?

Usage: python -m benchmarks.report_speed [--page FILE] [--repeats N]

Each opening gets a new browser, so nothing is cached. It ends when the survivors are shown.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.browser import chromium, open_report
from kernelmut import api

MOST_SECONDS = 2
_SETTLING_SECONDS = 3
_FIRST_PAINT = """
const report = (entries) => arguments[0](entries.getEntries()[0].startTime / 1000);
new PerformanceObserver(report).observe({type: "paint", buffered: true});
"""


def opening(page: Path) -> tuple[float, float]:
    """The seconds until there is text to read, and until all of it works."""
    with chromium() as browser:
        # A browser that has only just started keeps both cores busy with its own affairs.
        time.sleep(_SETTLING_SECONDS)
        ready = open_report(browser, page)
        return browser.execute_async_script(_FIRST_PAINT), ready


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=Path, help="a report to open, in place of a new one of the census")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        page = options.page or Path(folder, "census.html")
        if not options.page:
            started, report = time.perf_counter(), api.report(page)
            print(f"Wrote {report.matrix.mutants:,} mutants in {time.perf_counter() - started:.0f} s")
        print(f"{page.stat().st_size / 1e6:.1f} MB; {os.cpu_count()} cores at load {os.getloadavg()[0]:.1f}")
        painted, ready = zip(*(opening(page) for _ in range(options.repeats)), strict=True)
    print(f"Median of {options.repeats}: text after {statistics.median(painted):.2f} s")
    print(f"Ready after {statistics.median(ready):.2f} s, at worst {max(ready):.2f} (target: {MOST_SECONDS})")
    return statistics.median(ready) > MOST_SECONDS


if __name__ == "__main__":
    sys.exit(main())
