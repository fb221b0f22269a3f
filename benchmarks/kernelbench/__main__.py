"""Put sampled mutants before KernelBench's own evaluator, and compare its verdicts with our model's.

    python -m benchmarks.kernelbench CHECKOUT OUT.json [--matrix DIR]

CHECKOUT is KernelBench at commit 423217d9, with the packages that its evaluator imports installed. This needs
a GPU. Run it again to resume.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.kernelbench.processes import Job, run_apart
from benchmarks.kernelbench.report import report_lines, runs_lacking
from benchmarks.kernelbench.results import Results
from benchmarks.kernelbench.sample import PROTOCOL, draw_sample, our_margin
from kernelmut.errors import IncompleteError, InputError, KernelmutError
from kernelmut.support.files import write_atomically

_GPU_BYTES_PER_PROCESS = 4 * 2**30
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    # Most of the time goes to drawing inputs on the CPU, and a quarter of that to faults of small pages.
    "THP_MEM_ALLOC_ENABLE": "1",
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.kernelbench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--matrix", type=Path, help="by default the shipped one")
    parser.add_argument("--sample", type=int, default=120, help="faults, half of them detected")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--candidates", type=Path, help="a folder to keep the candidates' files in")
    parser.add_argument("--jobs", type=int, help="by default one per core, as far as the GPU's memory allows")
    parser.add_argument("--time-limit", type=float, default=45, help="seconds for one run of the evaluator")
    return parser.parse_args()


def compare(arguments: argparse.Namespace) -> None:
    started = time.monotonic()
    if arguments.time_limit <= 0 or (arguments.jobs is not None and arguments.jobs < 1):
        raise InputError("--jobs and --time-limit must be above zero")
    os.environ.update(_ENVIRONMENT)
    # Drawing the sample and importing torch each take seconds, so they overlap.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as drawer:
        drawn = drawer.submit(draw_sample, arguments.matrix, arguments.sample, arguments.seed)
        from benchmarks.kernelbench.evaluator import COMMIT, Evaluator, describe_machine

        evaluator = Evaluator(arguments.checkout)
        sample = drawn.result()
    results = Results(arguments.out, sample.candidates)
    if arguments.candidates:
        for candidate in sample.candidates:
            name = candidate.id.replace("/", "_").replace(":", "_")
            write_atomically(arguments.candidates / f"{name}.py", candidate.source.encode())

    records = list(results.records.values())
    at_once = len(os.sched_getaffinity(0))
    results.about |= {
        "protocol": PROTOCOL,
        "commit": COMMIT,
        "seed": arguments.seed,
        "matrix": sample.measured_on,
    }
    if any(map(runs_lacking, records)):
        [asked] = run_apart(deque([Job("machine", describe_machine)]), 1, arguments.time_limit)
        if not asked.answer:
            reason = asked.log.strip().rpartition("\n")[2] or "none was found"
            raise IncompleteError(f"KernelBench's evaluator needs a GPU: {reason}")
        at_once = max(1, min(at_once, asked.answer["free_gpu_bytes"] // _GPU_BYTES_PER_PROCESS))
        results.about.setdefault("machines", []).append(asked.answer)
    results.save()
    margin = functools.partial(our_margin, matrix=arguments.matrix)
    results.measure(evaluator.run, margin, arguments.jobs or at_once, arguments.time_limit)

    machines = (
        "{device}, torch {torch}, Triton {triton}".format(**each) for each in results.about["machines"]
    )
    print(f"KernelBench at {COMMIT} on {' and '.join(dict.fromkeys(machines))}")
    print(f"against {PROTOCOL} on {sample.measured_on}")
    print(*report_lines(records), f"\nThis took {time.monotonic() - started:.0f} s", sep="\n")
    if lacking := sum(len(runs_lacking(record)) for record in records):
        raise IncompleteError(f"{lacking} runs gave no verdict: run this again to retry them")


if __name__ == "__main__":
    try:
        compare(_arguments())
    except KernelmutError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
