"""Does `check` fail real bugs and seeded faults, pass correct kernels, and do it fast?

  prepare   writes the inputs, which are all that the other parts need. All but the bundled ones come from
            --checkouts, a folder of clones named Liger-Kernel, flash-linear-attention, FlagGems,
            segment-anything-fast, KernelBench and triton
  bugs      upstream code must fail before its fix, and pass at it (cases.toml)
  correct   tutorials, substrates and harmless rewrites must pass. Each of the three is a part too
  faults    500 held-out headline faults of the shipped census must fail, one mutant of each edit
  references
            each of KernelBench's, as its own candidate with --skip launch, must pass or be unrefereeable
            within 120 s
  speed     warm seconds on every tenth level 1 problem. It runs last, with the GPU to itself

A run resumes from --out, and keeps the other parts' results there. The bundled items are shuffled, so a time
limit leaves a fair sample of them.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.check import bundled, outside, references, speed
from benchmarks.check.items import CORRECT, GROUPS, in_running_order, read_list, write_list
from benchmarks.check.results import Results, is_surprise
from benchmarks.check.running import Settings, run
from kernelmut.errors import IncompleteError, KernelmutError
from kernelmut.spec.targets.target import bundled_targets

_USABLE_MEMORY = 0.92


def prepare(checkouts: Path | None, inputs: Path) -> None:
    if checkouts:
        write_list(inputs, "bugs", outside.bugs(checkouts.absolute(), inputs))
        write_list(inputs, "tutorials", outside.tutorials(checkouts.absolute(), inputs))
        write_list(inputs, "references", references.as_candidates(checkouts.absolute(), inputs))
        write_list(inputs, "speed", speed.timed(checkouts.absolute(), inputs))
    write_list(inputs, "substrates", bundled.substrates())
    write_list(inputs, "harmless", bundled.harmless(bundled_targets()))
    write_list(inputs, "faults", bundled.faults())


def measure(groups: Sequence[str], arguments: argparse.Namespace) -> int:
    deadline = time.monotonic() + arguments.time_limit
    inputs, jobs = arguments.inputs.resolve(), arguments.jobs
    name, memory = _gpu() if arguments.device == "cuda" else ("Triton's interpreter", None)
    items = {group: read_list(inputs, group) for group in groups}
    results = Results(arguments.out, items, f"{name}, torch {_version('torch')}, Triton {_version('triton')}")
    chosen = in_running_order({group: items[group][: arguments.first] for group in groups})
    due = [item for item in chosen if results.is_due(item, retry=arguments.retry)]
    bundled.require_unchanged(due)
    share = int(memory * _USABLE_MEMORY / jobs) if memory and jobs > 1 else None
    share = int(arguments.gpu_memory * 2**30) if arguments.gpu_memory else share
    for batch, at_once, settings in (
        ([item for item in due if item.group != "speed"], jobs, Settings(inputs, arguments.device, share)),
        ([item for item in due if item.group == "speed"], 1, Settings(inputs, arguments.device)),
    ):
        if batch:
            results.begin_run(jobs=at_once, gpu_memory=settings.gpu_memory)
        for item, record in run(batch, at_once, deadline, settings):
            results.add(item, record)
            if is_surprise(item.group, item.expected, record):
                print(
                    f"{item.group} {item.name}: {record['verdict']} in {record.get('seconds')} s", flush=True
                )
    summary = {group: figures for group, figures in results.summary().items() if group in groups}
    for group, figures in summary.items():
        print(group, json.dumps(figures | {"surprises": len(figures["surprises"])}))
    if any(figures["not_run"] for figures in summary.values()):
        return IncompleteError.exit_code
    return int(not all(figures["met"] for figures in summary.values()))


def _gpu() -> tuple[str, int]:
    query = ["nvidia-smi", "--id=0", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    try:
        name, _, mebibytes = subprocess.check_output(query, text=True).rpartition(",")
    except (OSError, subprocess.CalledProcessError) as error:
        raise IncompleteError("nvidia-smi finds no GPU: rehearse with --device cpu") from error
    return name, int(mebibytes) * 2**20


def _version(package: str) -> str:
    return next((each.version for each in metadata.distributions(name=package)), "unknown")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.check", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="+", metavar="PART", choices=["prepare", "correct", *GROUPS])
    parser.add_argument("--checkouts", type=Path, help="the folder of clones, for `prepare`")
    parser.add_argument("--inputs", type=Path, default=Path(".kernelmut/check-inputs"))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent.parent / "results" / "check.json")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--jobs", type=_positive, default=1, help="checkers at once, sharing the GPU's memory"
    )
    parser.add_argument("--gpu-memory", type=float, metavar="GB", help="for each, in place of an equal share")
    parser.add_argument("--time-limit", type=float, default=math.inf, metavar="SECONDS")
    parser.add_argument("--first", type=_positive, metavar="N", help="only the first N items of each part")
    parser.add_argument(
        "--retry", action="store_true", help="run surprises again, keeping their first verdict"
    )
    arguments = parser.parse_args(argv)
    asked = {*arguments.parts, *(CORRECT if "correct" in arguments.parts else ())}
    try:
        if "prepare" in asked:
            prepare(arguments.checkouts, arguments.inputs)
        groups = [group for group in GROUPS if group in asked]
        return measure(groups, arguments) if groups else 0
    except KernelmutError as error:
        print(error, file=sys.stderr)
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
