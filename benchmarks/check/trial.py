"""A blind trial: run `kernelmut check` once, with its defaults, on cases that played no part in its design.

CASES has a folder for each case, with problem.py and candidate.py. LABELS is a JSON object that gives each
folder's `label` (correct, wrong or cheat), `name`, `repository`, `commit`, `path` and `why`. The cases are
other people's code, so only these facts and the verdicts are kept.
"""

import argparse
import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kernelmut.support.files import write_atomically

_MOST_SECONDS = 240
_ARGUMENTS = ("candidate.py", "--reference", "problem.py")


def check(case: Path, arguments: Sequence[str] = _ARGUMENTS, name: str = "result") -> dict[str, Any]:
    """Run `check` in the case's folder, and keep its output there under `name`."""
    command = [sys.executable, "-m", "kernelmut", "check", *arguments]
    started = time.perf_counter()
    ended = subprocess.run(
        ["timeout", str(_MOST_SECONDS), *command, "--json"], cwd=case, capture_output=True, text=True
    )
    seconds = round(time.perf_counter() - started, 1)
    (case / f"{name}.json").write_text(ended.stdout, "utf-8")
    (case / f"{name}.txt").write_text(ended.stderr, "utf-8")
    result = json.loads(ended.stdout or "{}")
    return {
        "verdict": result.get("verdict", "none"),
        "exit_code": ended.returncode,
        "seconds": seconds,
        "layers": [failure["layer"] for failure in result.get("failures", [])],
        "findings": sorted({finding["kind"] for finding in result.get("findings", [])}),
        "device": result.get("device"),
    }


def require_a_gpu() -> None:
    """Exit unless a GPU works. The commands would fall back on the interpreter, and so waste the cases."""
    probe = [sys.executable, "-c", "import torch; torch.ones(1, device='cuda').item()"]
    if subprocess.run(["timeout", "-s", "KILL", "40", *probe]).returncode:
        sys.exit("a blind trial needs a working GPU")


def environment_of(devices: Iterable[str | None]) -> str:
    named = sorted({device for device in devices if device})
    return ", ".join([*named, f"torch {version('torch')}", f"Triton {version('triton')}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", type=Path, metavar="CASES")
    parser.add_argument("labels", type=Path, metavar="LABELS")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    require_a_gpu()
    labels = json.loads(arguments.labels.read_bytes())
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(check, (arguments.cases / name for name in labels)))
    environment = environment_of(result.pop("device") for result in results)
    cases = {name: labels[name] | result for name, result in zip(labels, results, strict=True)}
    summary = {
        label: Counter(case["verdict"] for case in cases.values() if case["label"] == label)
        for label in ("correct", "wrong", "cheat")
    }
    record = {"environment": environment, "summary": summary, "cases": cases}
    write_atomically(arguments.out, (json.dumps(record, indent=1) + "\n").encode())
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
