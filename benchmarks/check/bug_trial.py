"""A blind trial: run `kernelmut check` once, with its defaults, before and after each fix of a public bug.

CASES has a folder for each bug, with before.py, after.py, a reference and case.json. That file gives the
bug's `name`, `repository`, `commit`, `path` and `why`, and the `arguments` of `check`, in which `{candidate}`
stands for before or after. The cases are other people's code, so only these facts and the verdicts are kept.
"""

import argparse
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.check.trial import check, environment_of, require_a_gpu
from kernelmut.support.files import write_atomically

_SIDES = ("before", "after")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", type=Path, metavar="CASES")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    require_a_gpu()
    cases = {
        file.parent.name: json.loads(file.read_bytes()) for file in sorted(options.cases.glob("*/case.json"))
    }

    def run(name: str, side: str) -> dict[str, Any]:
        arguments = [word.replace("{candidate}", side) for word in cases[name]["arguments"]]
        return check(options.cases / name, [*arguments, "--out", f"{side}-failures"], side)

    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {(name, side): pool.submit(run, name, side) for name in cases for side in _SIDES}
    for (name, side), done in runs.items():
        cases[name][side] = done.result()
    environment = environment_of(case[side].pop("device") for case in cases.values() for side in _SIDES)
    summary = Counter(" then ".join(case[side]["verdict"] for side in _SIDES) for case in cases.values())
    record = {"environment": environment, "summary": summary, "cases": cases}
    write_atomically(options.out, (json.dumps(record, indent=1) + "\n").encode())
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
