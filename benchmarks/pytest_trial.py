"""A blind trial: run `audit --pytest`, `synth` and the tests that it writes once on libraries' own operators.

CASES holds the libraries and cases.json, whose `operators` each give a `folder` to run in, its `pythonpath`,
the kernel's `file` and the `pytest` arguments. They are other people's code, so the record keeps only those
facts and the counts. A zip file beside it has the logs, the audits' results and the written tests.

Both are saved after each step, and are all that a later call needs, given the same CASES and WORK. A finished
step is never run again. An audit that was cut off starts again with nothing compiled, so that its time is
that of one whole run.
"""

import argparse
import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import threading
import time
import zipfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import kernelmut
from benchmarks.check.trial import require_a_gpu
from kernelmut.runtime.descendants import end_with_parent
from kernelmut.support.files import write_atomically

Figures = dict[str, Any]
_SECONDS, _GRACE = 300, 30
_SURVIVORS = ("witnessed", "unwitnessed", "unreached")
_EVIDENCE = ("*.log", "*.py", "audit/audit.log", "audit/pytest-audit.json", "audit/witnesses.json")


class Operator:
    """Runs the steps of one case. Each returns its figures."""

    def __init__(self, name: str, case: Figures, root: Path, work: Path, device: str) -> None:
        self._case, self._folder, self._own, self._device = case, root / case["folder"], work / name, device
        self._tests = self._folder / f"test_survivors_{''.join(c if c.isalnum() else '_' for c in name)}.py"

    def audit(self, options: Sequence[str]) -> Figures:
        shutil.rmtree(self._own, ignore_errors=True)
        words = [self._case["file"], "--pytest", self._case["pytest"], "--out", str(self._own / "audit")]
        limits = ["--time-limit", str(_SECONDS), "--device", self._device]
        figures, audit = self._kernelmut("audit", *words, *limits, *options)
        if audit:
            kept = ("device", "versions", "stopped", "mutants", "funnel", "bounds", "false_rejections")
            figures |= {key: audit[key] for key in kept}
            figures["survivors"] = sum(audit["funnel"][each] for each in _SURVIVORS)
            figures["unsearched"] = len(audit["unsearched"])
            untested = {edit["id"] for edit in audit["edits"] if not edit["reached"]}
            figures["unsearched_and_untested"] = len(untested.intersection(audit["unsearched"]))
            figures["harmless"] = {key: audit["harmless"][key] for key in ("tried", "witnessed")}
            left_out = {why: len(names) for why, names in audit["tests"]["left_out"].items()}
            figures["tests"] = audit["tests"] | {"left_out": left_out}
        return {"options": list(options)} | figures

    def synth(self) -> Figures:
        """Write the tests, which `synth` runs on the survivors. Then run them with nothing of kernelmut's."""
        words = ["--format", "pytest", "--matrix", str(self._own / "audit"), "--out", str(self._tests)]
        figures, added = self._kernelmut("synth", *words)
        if added:
            figures |= {key: added[key] for key in ("witnessed", "left_out", "not_killed", "why_not_run")}
            figures["tests"] = len(added["tests"])
            figures["pytest"], output = self._run("pytest", "-q", "-p", "no:cacheprovider", str(self._tests))
            figures["pytest"]["summary"] = output.strip().rpartition("\n")[2]
        if self._tests.exists():
            shutil.copy(self._tests, self._own)
        return figures

    def _kernelmut(self, *arguments: str) -> tuple[Figures, Figures]:
        figures, output = self._run("kernelmut", *arguments, "--json")
        try:
            return figures, json.loads(output)
        except ValueError:
            return figures, {}

    def _run(self, module: str, *arguments: str) -> tuple[Figures, str]:
        """Run a module in the case's folder. This returns how it ended, and its standard output."""
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        own = [self._folder / each for each in self._case["pythonpath"]]
        paths = [*own, *map(os.path.abspath, inherited), Path(kernelmut.__file__).parents[1]]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "TRITON_CACHE_DIR": str(self._own / "triton"),
        }
        if self._device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        self._own.mkdir(exist_ok=True)
        log, started = self._own / f"{module}.log", time.perf_counter()
        with log.open("a") as errors:
            process = subprocess.Popen(
                [sys.executable, "-m", module, *arguments],
                cwd=self._folder,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=errors,
                encoding="utf-8",
                errors="replace",
                preexec_fn=end_with_parent,
            )
            output = _output_of(process)
            figures: Figures = {"exit_code": process.returncode}
            figures["seconds"] = round(time.perf_counter() - started, 1)
            errors.write(output * (module == "pytest"))
        if process.returncode:
            figures["error"] = log.read_text("utf-8", "replace").strip().rpartition("\n")[2][:500]
        return figures, output


def _output_of(process: "subprocess.Popen[str]") -> str:
    """A process's output. One that overruns is interrupted, so that it prints what it has, then killed."""
    for seconds, end in ((_SECONDS + _GRACE, process.terminate), (_GRACE, process.kill)):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=seconds)[0]
        end()
    process.wait()
    return ""


def summary_of(operators: Mapping[str, Figures]) -> Figures:
    """The totals of a trial. Survivors count in every audit that gave a result, finished or not."""
    audits = {name: each["audit"] for name, each in operators.items() if "audit" in each}
    results = [each for each in audits.values() if "funnel" in each]
    synths = {name: each.get("synth", {}) for name, each in operators.items() if _has_witnesses(each)}
    confirmed = [each for each in synths.values() if "pytest" in each and not each["why_not_run"]]
    finished = [
        each for each in results if not (each["exit_code"] or each["stopped"] or each["funnel"]["not-run"])
    ]
    return {
        "operators": len(operators),
        "audited": len(audits),
        "finished_in_time": sum(each["seconds"] <= _SECONDS for each in finished),
        "survivors": sum(each["survivors"] for each in results),
        "survivors_searched": sum(each["survivors"] - each["unsearched"] for each in results),
        "unsearched_on_lines_that_no_test_runs": sum(each["unsearched_and_untested"] for each in results),
        "harmless_tried": sum(each["harmless"]["tried"] for each in results),
        "harmless_witnessed": sum(each["harmless"]["witnessed"] for each in results),
        "harmless_rejected_by_a_test": sum(len(each["false_rejections"]) for each in results),
        "originals_rejected": sum(
            each["exit_code"] == 3 and "funnel" not in each for each in audits.values()
        ),
        "witnessed": sum(each["funnel"]["witnessed"] for each in results),
        "witnessed_and_killed": sum(each["witnessed"] - len(each["not_killed"]) for each in confirmed),
        "test_files_due": len(synths),
        "test_files_that_pass": sum(not (e["left_out"] or e["pytest"]["exit_code"]) for e in confirmed),
    }


def _has_witnesses(operator: Figures) -> bool:
    return bool(operator.get("audit", {}).get("funnel", {}).get("witnessed"))


class Record:
    """The trial's figures and its evidence, each in one file."""

    def __init__(self, path: Path, work: Path, cases: Mapping[str, Figures]) -> None:
        self._path, self._evidence, self._work = path, path.with_suffix(".zip"), work
        self._lock = threading.Lock()
        self.operators = {**cases, **(json.loads(path.read_bytes())["operators"] if path.exists() else {})}
        if self._evidence.exists():
            with zipfile.ZipFile(self._evidence) as saved:
                saved.extractall(work, [name for name in saved.namelist() if not (work / name).exists()])

    def update(self, name: str, **figures: object) -> None:
        with self._lock:
            self.operators[name] = self.operators[name] | figures
            with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as evidence:
                for own in (own for own, each in self.operators.items() if "audit" in each):
                    for file in (file for kind in _EVIDENCE for file in (self._work / own).glob(kind)):
                        evidence.write(file, file.relative_to(self._work))
            write_atomically(self._evidence, packed.getvalue())
            record = {"summary": summary_of(self.operators), "operators": self.operators}
            write_atomically(self._path, (json.dumps(record, indent=1) + "\n").encode())


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", type=Path, metavar="CASES")
    parser.add_argument("work", type=Path, metavar="WORK", help="for the audits and what they compile")
    parser.add_argument("names", nargs="*", help="by default all operators")
    parser.add_argument("--out", type=Path, help="the record, by default WORK/trial.json")
    parser.add_argument("--jobs", type=int, default=1, help="audits at once")
    parser.add_argument("--workers", type=int, help="of each audit, by default its share of the cores")
    parser.add_argument("--sample", type=int, help="audit so many of each operator's mutants")
    parser.add_argument("--skip-failing", action="store_true", help="leave out tests that fail unmutated")
    parser.add_argument("--within", type=float, metavar="SECONDS", help="start no audit that may end later")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is for a rehearsal")
    return parser.parse_intermixed_args()


def main() -> None:
    given, started = _arguments(), time.monotonic()
    root, work = given.cases.resolve(), given.work.resolve()
    cases = json.loads((root / "cases.json").read_bytes())["operators"]
    if unknown := set(given.names) - cases.keys():
        sys.exit(f"cases.json has no operator {min(unknown)}")
    for name in given.names or cases:
        if not (file := root / cases[name]["folder"] / cases[name]["file"]).exists():
            sys.exit(f"{name} needs {file}, which does not exist")
    if given.device == "cuda":
        require_a_gpu()
    work.mkdir(parents=True, exist_ok=True)
    record = Record(given.out or work / "trial.json", work, cases)
    options = ["--workers", str(given.workers or max(1, len(os.sched_getaffinity(0)) // given.jobs))]
    options += ["--sample", str(given.sample)] * bool(given.sample) + ["--skip-failing"] * given.skip_failing

    def measure(name: str) -> None:
        operator = Operator(name, cases[name], root, work, given.device)
        if "audit" not in record.operators[name]:
            if given.within and time.monotonic() - started + _SECONDS > given.within:
                return
            starts = record.operators[name].get("starts", 0) + 1
            record.update(name, starts=starts, sample=given.sample, audits_at_once=given.jobs)
            record.update(name, audit=(figures := operator.audit(options)))
            print(name, {key: figures.get(key) for key in ("seconds", "funnel", "error")}, flush=True)
        if _has_witnesses(record.operators[name]) and "synth" not in record.operators[name]:
            record.update(name, synth=(figures := operator.synth()))
            print(name, figures, flush=True)

    with ThreadPoolExecutor(given.jobs) as pool:
        runs = [pool.submit(measure, name) for name in dict.fromkeys(given.names or cases)]
    print(json.dumps(summary_of(record.operators)))
    for run in runs:
        run.result()


if __name__ == "__main__":
    main()
