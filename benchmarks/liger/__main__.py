"""python -m benchmarks.liger CHECKOUT --work DIR --out benchmarks/results/liger.json

The audits run at the same time, on one GPU. The same command resumes. DIR keeps every log.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from kernelmut.support.files import write_atomically
from kernelmut.workflows.pytest_audit.saved import RESULT_FILE

COMMIT = "ead96b618e5c67bddc6a6e9bcb99bfe6b5ab661c"
DIGEST = "b93d3c5211e39454a7feaef6dbf845d89ab9a18327f23397b962d0a4a2bb6e0d"
"""Of the four operators' files and their tests at that commit."""
ROOT = Path(__file__).resolve().parents[2]
SHARE_FOR_VERIFYING = 0.2
MOST_SECONDS_FOR_VERIFYING = 60


class Share(NamedTuple):
    """Of 16 cores and 80 GB, when all four run. They add up to more cores, so that none idles at the end."""

    workers: int
    gigabytes: int


OPERATORS = {
    "cross_entropy": Share(9, 36),
    "rms_norm": Share(8, 3),
    "swiglu": Share(4, 6),
    "layer_norm": Share(5, 2),
}
ALONE = Share(20, 80)
"""While some workers wait for the GPU, the others compile."""


def files_of(operator: str) -> tuple[str, str]:
    return f"src/liger_kernel/ops/{operator}.py", f"test/transformers/test_{operator}.py"


def digest(checkout: Path) -> str:
    files = [checkout / file for operator in OPERATORS for file in files_of(operator)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class Operator:
    def __init__(self, name: str, options: argparse.Namespace, deadline: float) -> None:
        self.name, self.options, self.deadline = name, options, deadline
        self.folder = options.work / name
        self.folder.mkdir(parents=True, exist_ok=True)
        self.tests = self.folder / f"test_{name}_survivors.py"
        self.sample = options.sample if name in options.sampled else None
        cores = len(os.sched_getaffinity(0))
        share = OPERATORS[name] if len(options.operators) > 1 else ALONE
        self.share = share._replace(workers=max(1, share.workers * cores // 16))

    def measure(self) -> dict[str, Any]:
        record: dict[str, Any] = {"sample": self.sample}
        try:
            record |= self.audit()
            record["generated"] = self.verify() if record["funnel"]["witnessed"] else None
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            record["error"] = f"{type(error).__name__}: {error}"
        print(self.name, json.dumps({key: record.get(key) for key in SHOWN}), flush=True)
        return record

    def audit(self) -> dict[str, Any]:
        file, tests = files_of(self.name)
        reserve = min(MOST_SECONDS_FOR_VERIFYING, SHARE_FOR_VERIFYING * self.options.time_limit)
        command = ["-m", "kernelmut", "audit", file, "--pytest", f"{tests} {self.options.pytest}".strip()]
        command += ["--out", self.folder / "audit", "--skip-failing", "--json"]
        command += ["--workers", self.share.workers, "--gpu-memory", f"{self.share.gigabytes}GB"]
        command += ["--time-limit", max(0, self.left - reserve)]
        command += ["--sample", self.sample] if self.sample else []
        start = time.monotonic()
        done = self.run("audit", *command)
        history = self.folder / "seconds.json"
        runs = [
            *(json.loads(history.read_bytes()) if history.exists() else []),
            round(time.monotonic() - start, 1),
        ]
        write_atomically(history, json.dumps(runs).encode())
        audit = self.result_of("audit", done)
        kept = "device versions stopped mutants funnel scored detected detection not_run bounds families"
        witnesses = [edit["witness"] for edit in audit["edits"] if edit["witness"]]
        return {key: audit[key] for key in kept.split()} | {
            "exit_code": done.returncode,
            "workers": self.share.workers,
            "seconds": round(sum(runs), 1),
            "seconds_by_run": runs,
            "tests": audit["tests"]
            | {"left_out": {k: len(v) for k, v in audit["tests"]["left_out"].items()}},
            "harmless": {key: audit["harmless"][key] for key in ("tried", "witnessed")},
            "false_rejections": audit["false_rejections"],
            "fast_tier": audit["fast_tier"] | {"tests": len(audit["fast_tier"]["tests"])},
            "witnessed_on_lines_no_test_runs": sum(not e["reached"] for e in audit["edits"] if e["witness"]),
            "exposures": {
                kind: sum(each["exposure"] == kind for each in witnesses)
                for kind in ("values", "gradient", "crash")
            },
        }

    def verify(self) -> dict[str, Any]:
        """By plain pytest on the original, and by an audit with the generated file on the survivors."""
        audit = self.folder / "audit"
        synth = [
            "-m",
            "kernelmut",
            "synth",
            "--format",
            "pytest",
            "--matrix",
            audit,
            "--out",
            self.tests,
            "--json",
        ]
        written = self.result_of("synth", self.run("synth", *synth))
        with ThreadPoolExecutor() as threads:
            plain = threads.submit(
                self.run, "original", "-m", "pytest", "-q", "-p", "no:cacheprovider", self.tests
            )
            arguments = (
                audit / RESULT_FILE,
                self.tests,
                self.folder / "verify",
                self.share.workers,
                self.left - 4,
            )
            done = self.run("verify", "-m", "benchmarks.liger.verify", *arguments)
        edits = self.result_of("verify", done)["edits"]
        return {
            "tests": len(written["tests"]),
            "lines": len(self.tests.read_text(encoding="utf-8").splitlines()),
            "pass_on_original": plain.result().returncode == 0,
            "survivors": written["witnessed"],
            "killed": sum(edit["status"] == "killed" for edit in edits),
            "not_run": sum(edit["status"] == "not-run" for edit in edits),
            "not_killed": [edit["id"] for edit in edits if edit["status"] not in ("killed", "not-run")],
        }

    @property
    def left(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, step: str, *arguments: object) -> "subprocess.CompletedProcess[str]":
        command = [sys.executable, *map(str, arguments)]
        inherited = [
            str(Path(each).resolve()) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each
        ]
        # Plain pytest then finds the binaries that the audit has compiled.
        shared = {"TRITON_CACHE_DIR": str(self.options.work / "triton"), "TRITON_DISABLE_LINE_INFO": "1"}
        environment = shared | dict(os.environ) | {"PYTHONPATH": os.pathsep.join([str(ROOT), *inherited])}
        with (self.folder / f"{step}.log").open("a", encoding="utf-8") as log:
            print(f"$ {shlex.join(command)}", file=log, flush=True)
            done = subprocess.run(
                command,
                cwd=self.options.checkout,
                env=environment,
                stdout=subprocess.PIPE if step != "original" else log,
                stderr=log,
                text=True,
                timeout=max(0, self.left) + 10,
            )
            print(f"exit code {done.returncode}", file=log)
        return done

    def result_of(self, step: str, done: "subprocess.CompletedProcess[str]") -> Any:
        if not done.stdout:
            last_lines = (self.folder / f"{step}.log").read_text(encoding="utf-8").splitlines()[-4:]
            raise ValueError(f"{step} gave no result: {' | '.join(last_lines)}")
        return json.loads(done.stdout)


SHOWN = ("error", "seconds", "stopped", "funnel", "harmless", "generated")


def holds(record: dict[str, Any]) -> bool:
    """All its mutants were judged within ten minutes, and the generated tests do their job."""
    if "error" in record or record["sample"] or record["exit_code"] or record["seconds"] > 600:
        return False
    generated = record["generated"]
    return not generated or (generated["pass_on_original"] and generated["killed"] == generated["survivors"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkout", type=lambda path: Path(path).resolve(), help=f"Liger-Kernel at {COMMIT[:8]}"
    )
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--out", type=Path, required=True, help="Other operators' records in it are kept.")
    parser.add_argument("--operators", nargs="+", choices=OPERATORS, default=list(OPERATORS))
    parser.add_argument("--time-limit", type=float, default=660, help="In seconds, for everything.")
    parser.add_argument("--sample", type=int, help="Only so many mutants of each.")
    parser.add_argument(
        "--sampled", nargs="+", choices=OPERATORS, default=list(OPERATORS), help="Those that --sample limits."
    )
    parser.add_argument("--pytest", default="", help="Further arguments, to rehearse on fewer tests.")
    options = parser.parse_args()
    if not (options.checkout / "src/liger_kernel").is_dir() or digest(options.checkout) != DIGEST:
        parser.error(f"{options.checkout} is not Liger-Kernel at {COMMIT}")
    deadline = time.monotonic() + options.time_limit
    records = json.loads(options.out.read_bytes())["operators"] if options.out.exists() else {}
    conditions = {"run_with": options.operators, "pytest": options.pytest}
    conditions["cores"] = len(os.sched_getaffinity(0))
    with ThreadPoolExecutor(len(OPERATORS)) as threads:
        measured = threads.map(lambda name: Operator(name, options, deadline).measure(), options.operators)
        records |= {
            name: conditions | record | {"holds": holds(record)}
            for name, record in zip(options.operators, measured, strict=True)
        }
    result = {"commit": COMMIT, "files_unchanged": digest(options.checkout) == DIGEST, "operators": records}
    write_atomically(options.out, (json.dumps(result, indent=1) + "\n").encode())
    sys.exit(not (result["files_unchanged"] and all(records[name]["holds"] for name in options.operators)))


if __name__ == "__main__":
    main()
