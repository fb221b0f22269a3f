"""A blind trial: run `kernelmut check` once, with its defaults, before and after each fix of a public bug.

CASES has a folder for each bug, with before.py, after.py, a reference and case.json. That file gives the
bug's `name`, `repository`, `commit`, `path` and `why`, and the `arguments` of `check`, in which `{candidate}`
stands for before or after. The cases are other people's code, so only these facts and the verdicts are kept.
The record is saved after each check, and a check that it holds is not run again.
"""

import argparse
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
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
    files = sorted(options.cases.glob("*/case.json"))
    cases = {file.parent.name: json.loads(file.read_bytes()) for file in files}
    if options.out.exists():
        cases |= json.loads(options.out.read_bytes())["cases"]

    def run(name: str, side: str) -> dict[str, Any]:
        arguments = [word.replace("{candidate}", side) for word in cases[name]["arguments"]]
        return check(options.cases / name, [*arguments, "--out", f"{side}-failures"], side)

    with ThreadPoolExecutor(options.jobs) as pool:
        due = [(name, side) for name in cases for side in _SIDES if side not in cases[name]]
        runs = {pool.submit(run, name, side): (name, side) for name, side in due}
        for done in as_completed(runs):
            name, side = runs[done]
            cases[name][side] = done.result()
            print(name, side, done.result()["verdict"], flush=True)
            _save(cases, options.out)


def _save(cases: dict[str, Any], out: Path) -> None:
    sides = [[case[side] for side in _SIDES if side in case] for case in cases.values()]
    record = {
        "environment": environment_of(each["device"] for pair in sides for each in pair),
        "summary": Counter(" then ".join(each["verdict"] for each in pair) for pair in sides),
        "cases": cases,
    }
    write_atomically(out, (json.dumps(record, indent=1) + "\n").encode())


if __name__ == "__main__":
    main()
