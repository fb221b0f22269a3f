"""Does every exported file load in KernelBench-Verified, and does each reference pass its own tests?

    python -m benchmarks.hidden_tests --verified CHECKOUT --tests DIR

Results are saved after each problem, and the same command resumes.
"""

import argparse
import gc
import hashlib
import json
import math
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.hidden_tests.harness import (
    EMPTY,
    OUT_OF_MEMORY,
    PASSED,
    Problem,
    Record,
    failure,
    import_evaluator,
)
from kernelmut.errors import IncompleteError, InputError, KernelmutError
from kernelmut.spec.targets.model_files import ModelFile, checkout_problems
from kernelmut.support.files import write_atomically

RESULTS = Path(__file__).parents[1] / "results/hidden_tests.json"
FOLDERS = ("hidden_tests", "hidden_tests_resized")
_INTERRUPTED = "interrupted"


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--verified", type=Path, required=True, help="a checkout of KernelBench-Verified")
    parser.add_argument("--tests", type=Path, required=True, help="the --out of synth --format kernelbench")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--time-limit", type=float, default=math.inf, help="seconds; then stop, to resume")
    options = parser.parse_args(arguments)
    deadline = time.monotonic() + options.time_limit
    if options.device == "cuda" and not torch.cuda.is_available():
        raise IncompleteError("there is no GPU. Small problems can run with --device cpu")
    evaluator, device = import_evaluator(options.verified), torch.device(options.device)
    problems = [each for each in checkout_problems(options.verified) if _files(options.tests, each)]
    if not problems:
        raise InputError(f"{options.tests} has no file like hidden_tests/level1/1_hidden.py")
    setting = {
        "device": torch.cuda.get_device_name() if options.device == "cuda" else "cpu",
        "torch": torch.__version__,
        "tolerance": evaluator.get_tolerance_for_precision(torch.float32),
        "evaluator": _digest([options.verified / "src/eval.py"]),
    }
    digests = {each.id: _digest([each.path, *_files(options.tests, each).values()]) for each in problems}
    stored = _stored(options.results, setting)
    records = {name: stored[name] for name in digests if stored.get(name, {}).get("digest") == digests[name]}

    def save() -> None:
        ordered = {name: records[name] for name in digests if name in records}
        results = setting | {"summary": _summary(ordered), "problems": ordered}
        write_atomically(options.results, (json.dumps(results, indent=1) + "\n").encode())

    # One that was interrupted goes last, in case it was what ended the process.
    due = [each for each in problems if each.id not in records]
    due += [each for each in problems if records.get(each.id, {}).get(_INTERRUPTED)]
    for problem in due:
        if (started := time.monotonic()) > deadline:
            break
        records[problem.id] = {"digest": digests[problem.id], _INTERRUPTED: True}
        save()
        checked = _check(evaluator, problem, _files(options.tests, problem), device)
        seconds = round(time.monotonic() - started, 2)
        records[problem.id] = {"digest": digests[problem.id], "seconds": seconds, **checked}
        save()
        if any(each["outcome"] not in (PASSED, EMPTY) for each in checked.values()):
            print(problem.id, json.dumps(checked), flush=True)
            if not _recovers(device):
                left = ["--time-limit", str(max(0, deadline - time.monotonic()))]
                os.execv(sys.executable, [sys.executable, "-m", __package__, *arguments, *left])
    return _report(records, len(problems))


def _files(tests: Path, problem: ModelFile) -> dict[str, Path]:
    level, number = problem.id.removeprefix("L").split("/")
    paths = {folder: tests / folder / f"level{level}" / f"{number}_hidden.py" for folder in FOLDERS}
    return {folder: path for folder, path in paths.items() if path.is_file()}


def _digest(files: Sequence[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def _stored(path: Path, setting: Record) -> dict[str, Record]:
    if not path.exists():
        return {}
    try:
        results = json.loads(path.read_bytes())
        differing, problems = [key for key in setting if results[key] != setting[key]], results["problems"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} does not hold this benchmark's results, so it is left as it is") from error
    if differing:
        raise InputError(f"{path} was measured with another {differing[0]}: name other --results")
    return problems


def _check(evaluator, problem: ModelFile, files: dict[str, Path], device: torch.device) -> dict[str, Record]:
    """The files run from a folder laid out as a checkout, so the real one stays untouched."""
    records = {}
    with tempfile.TemporaryDirectory() as root:
        Path(root, "KernelBench").symlink_to(problem.path.parents[1])
        try:
            models = Problem(evaluator, problem.path, device)
            for folder, file in files.items():
                copy = Path(root, *file.parts[-3:])
                copy.parent.mkdir(parents=True)
                copy.write_bytes(file.read_bytes())
                records[folder] = models.check(copy)
        except Exception as error:
            return dict.fromkeys(files, failure(error, "problem-fails")) | records
    return records


def _recovers(device: torch.device) -> bool:
    """Free what a failure left behind. After an illegal access, only a new process can use the GPU."""
    gc.collect()
    try:
        if device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def _summary(records: dict[str, Record]) -> dict[str, dict[str, int]]:
    return {folder: {key: len(ids) for key, ids in _grouped(records, folder).items()} for folder in FOLDERS}


def _grouped(records: dict[str, Record], folder: str) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name, record in records.items():
        if own := record.get(folder):
            anyway = own.get("ordinary_draw") == own["outcome"]
            groups[own["outcome"] + " on any input" * anyway].append(name)
    return groups


def _report(records: dict[str, Record], problems: int) -> int:
    """Exits with 1 if a file is at fault, and with 4 if some were not checked."""
    outcomes = set()
    for folder in FOLDERS:
        for outcome, ids in _grouped(records, folder).items():
            outcomes.add(outcome)
            print(f"{folder}: {len(ids)} {outcome}", *(ids if outcome != PASSED else ()))
    done = sum(_INTERRUPTED not in record for record in records.values())
    print(f"Checked {done} of {problems} problems")
    if any(not each.endswith("on any input") for each in outcomes - {PASSED, EMPTY, OUT_OF_MEMORY}):
        return 1
    return IncompleteError.exit_code if done < problems or OUT_OF_MEMORY in outcomes else 0


if __name__ == "__main__":
    gc.freeze()
    try:
        sys.exit(main(sys.argv[1:]))
    except KernelmutError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
