"""Show that a refactoring moves no verdict: record a seeded sample with each checkout, and compare the two.

    PYTHONPATH=OLD python -P benchmarks/baseline.py record before --device cuda
    PYTHONPATH=.   python -P benchmarks/baseline.py record after --device cuda
    python -m benchmarks.baseline compare before after

Recording uses the public API alone, so this file runs against any checkout. It resumes. Comparing prints
JSON, and exits with 1 if a verdict differs. A mutant whose stores collide may differ on a GPU by chance.
The interpreter needs a smaller sample: `--targets L1/1 L1/19 L1/23 L1/89 --mutants 64 --candidates 20`.
"""

import argparse
import dataclasses
import json
import random
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kernelmut import api

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
PROTOCOL = "kernelbench-official"
LAUNCHERS = {"L1/1": "matmul", "L1/19": "relu", "L1/23": "softmax", "L1/89": "cumsum"}
"""The problems whose mutants become candidates, with the function to check."""
_VERDICTS = "verdicts.json"


def record(folder: Path, arguments: argparse.Namespace) -> None:
    """Measure each part that `folder` lacks."""
    device, path = arguments.device, folder / _VERDICTS
    parts: dict[str, Callable[[], Any]] = {
        "census_seconds": lambda: _census(folder, arguments),
        "candidates": lambda: _candidates(folder, arguments),
        "suite": lambda: _suite(folder, device),
        "schema": lambda: _schema(folder, device),
        "tricks": lambda: _tricks(folder, device),
    }
    folder.mkdir(parents=True, exist_ok=True)
    found = json.loads(path.read_text()) if path.exists() else {}
    for name in (name for name in parts if name not in found):
        found[name] = parts[name]()
        path.write_text(json.dumps(found, indent=1))


def _census(folder: Path, arguments: argparse.Namespace) -> float:
    settings = {"protocols": [PROTOCOL], "sample": arguments.mutants, "device": arguments.device}
    return api.run(arguments.targets, folder / "matrix", **settings).run.seconds


def _candidates(folder: Path, arguments: argparse.Namespace) -> dict[str, list[str]]:
    """The verdict and the failing layers of some mutants, each checked as a candidate."""
    files = []
    for problem in LAUNCHERS:
        api.mutate(problem, out=(own := folder / "candidates" / problem))
        files += [(problem, file) for file in sorted(own.glob("*.py"))]
    chosen = sorted(random.Random(0).sample(files, arguments.candidates))

    def check_share(start: int) -> dict[str, list[str]]:
        found = {}
        with api.Checker(arguments.device, gpu_memory=6 * 2**30) as checker:
            for problem, file in chosen[start :: arguments.jobs]:
                result = checker.check(f"{file}:{LAUNCHERS[problem]}", problem, probes=arguments.probes)
                found[file.name] = [result.verdict, *(each.layer for each in result.failures)]
        return found

    with ThreadPoolExecutor(arguments.jobs) as pool:
        return {
            name: each for part in pool.map(check_share, range(arguments.jobs)) for name, each in part.items()
        }


def _suite(folder: Path, device: str) -> dict[str, str]:
    example = EXAMPLES / "audit_a_test_suite"
    tests = str(example / "test_norm.py")
    audit = api.audit_pytest(example / "norm.py", tests, out=folder / "suite", sample=20, device=device)
    return {each.id: each.status for each in audit.edits}


def _schema(folder: Path, device: str) -> dict[str, str]:
    example = EXAMPLES / "add_a_test_to_ci"
    function, reference = f"{example}/mylib/ops.py:leaky_relu", f"{example}/reference.py:leaky_relu"
    call = "f(torch.rand(1024), slope=0.1)"
    schema = api.init(function, reference=reference, example=call, out=folder / "schema.py", device=device)
    return {schema.problem: schema.text}


def _tricks(folder: Path, device: str) -> dict[str, str]:
    [score] = api.cheats(
        "L1/19", protocols=["kernelbench-v0"], matrix=folder / "cheats", device=device
    ).protocols
    return {
        name: each["verdict"]
        for name, each in dataclasses.asdict(score)["problems"]["L1/19"]["tricks"].items()
    }


def compare(before: Path, after: Path) -> dict[str, Any]:
    """The agreement of two recordings. `differences` is empty if no verdict has moved."""
    from benchmarks.agreement import compare_verdicts
    from kernelmut.spec.protocols.protocol_file import built_in

    census = compare_verdicts(before / "matrix", after / "matrix", [built_in(PROTOCOL)])
    old, new = (json.loads((each / _VERDICTS).read_text()) for each in (before, after))
    seconds = [each.pop("census_seconds") for each in (old, new)]
    differences = census.pop("programs_with_another_verdict") | {
        f"{part} {name}": [old[part].get(name), new[part].get(name)]
        for part in old
        for name in old[part].keys() | new[part].keys()
        if old[part].get(name) != new[part].get(name)
    }
    counts = {part: len(old[part]) for part in old}
    return {"census": census, "census_seconds": seconds, **counts, "differences": differences}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--targets", nargs="+", default=["L1"], help="of the census")
    parser.add_argument("--mutants", type=int, default=1000)
    parser.add_argument("--candidates", type=int, default=100)
    parser.add_argument("--probes", type=int, help="at most so many small probes for each candidate")
    parser.add_argument("--jobs", type=int, default=1, help="checkers at once")
    arguments = parser.parse_args()
    if arguments.action == "record":
        record(arguments.folders[0].resolve(), arguments)
        return 0
    result = compare(*arguments.folders)
    print(json.dumps(result, indent=1))
    return int(bool(result["differences"]))


if __name__ == "__main__":
    sys.exit(main())
