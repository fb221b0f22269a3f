"""A blind trial: run `audit --pytest` and then `synth` once on each of some libraries' own operators.

CASES holds the libraries and cases.json, whose `operators` each give a `folder` to run in, its `pythonpath`,
the kernel's `file` and the `pytest` arguments. They are other people's code, so only those facts and the
counts are kept. The record is saved after each operator, and an operator that it holds is not run again.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from benchmarks.check.trial import require_a_gpu
from kernelmut.support.files import write_atomically

_SECONDS, _GRACE = 300, 60


def attempt(case: dict[str, Any], root: Path, log: Path, *arguments: str) -> dict[str, Any]:
    """Run one command in the case's folder, and return its JSON with its exit code and time."""
    folder = root / case["folder"]
    paths = [*(str(folder / each) for each in case["pythonpath"]), os.environ.get("PYTHONPATH", "")]
    command = ["timeout", str(_SECONDS + _GRACE), sys.executable, "-m", "kernelmut", *arguments, "--json"]
    started = time.perf_counter()
    with log.open("a") as errors:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        ended = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=errors)
    result: dict[str, Any] = json.loads(ended.stdout or "{}")
    return result | {"exit_code": ended.returncode, "seconds": round(time.perf_counter() - started, 1)}


def measure(name: str, case: dict[str, Any], root: Path, work: Path, options: list[str]) -> dict[str, Any]:
    log, out = work / f"{name}.log", str(work / name)
    words = [case["file"], "--pytest", case["pytest"], "--out", out, "--time-limit", str(_SECONDS), *options]
    audit = attempt(case, root, log, "audit", *words)
    kept = ("exit_code", "seconds", "device", "stopped", "mutants", "funnel", "false_rejections")
    figures = {key: audit.get(key) for key in kept}
    figures["unsearched"] = len(audit.get("unsearched", ()))
    figures["harmless_witnessed"] = audit.get("harmless", {}).get("witnessed")
    if audit.get("funnel", {}).get("witnessed"):
        file = f"test_survivors_{name}.py"
        added = attempt(case, root, log, "synth", "--format", "pytest", "--matrix", out, "--out", file)
        kept_of_tests = ("exit_code", "seconds", "witnessed", "left_out", "not_killed", "why_not_run")
        figures["synth"] = {key: added.get(key) for key in kept_of_tests}
    return case | figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", type=Path, metavar="CASES")
    parser.add_argument("work", type=Path, metavar="WORK", help="for the audits, their logs and trial.json")
    parser.add_argument("names", nargs="*", help="by default all operators")
    parser.add_argument("--jobs", type=int, default=1, help="audits at once")
    parser.add_argument("--workers", help="of each audit, for audits that share a machine")
    given = parser.parse_args()
    require_a_gpu()
    root, work = given.cases.resolve(), given.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    cases, saved = json.loads((root / "cases.json").read_bytes())["operators"], work / "trial.json"
    record = json.loads(saved.read_bytes()) if saved.exists() else {}
    options = ["--workers", given.workers] if given.workers else []
    with ThreadPoolExecutor(given.jobs) as pool:
        due = (name for name in given.names or cases if name not in record)
        runs = {pool.submit(measure, name, cases[name], root, work, options): name for name in due}
        for done in as_completed(runs):
            record[runs[done]] = done.result() | {"audits_at_once": given.jobs}
            write_atomically(saved, (json.dumps(dict(sorted(record.items())), indent=1) + "\n").encode())
            print(runs[done], {key: done.result()[key] for key in ("exit_code", "seconds", "funnel")})


if __name__ == "__main__":
    main()
