"""Judge the gpuemu corpus by the oracle, replay each failure, and run gpuemu's seven strategies on it.

Exits with 1 unless every twin is flagged, every correct entry passes, and every replay has the same bytes.
"""

import argparse
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from benchmarks.gpuemu.corpus import ENTRIES, Entry
from benchmarks.gpuemu.results import Results, as_marks, describe_twin
from benchmarks.gpuemu.trial import CORRECT, FAULTY, REHEARSAL, WHOLE, Extent, Trial
from benchmarks.results_page import published
from kernelmut.errors import KernelmutError
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.probe_jobs import MemoryTier
from kernelmut.runtime.runtime import DEVICES

_CLAIMS = {
    "flagged": "Faulty entries flagged",
    "passed": "Correct entries passed",
    "replayed": "Failures replayed byte for byte",
}


def measure(entries: list[Entry], device: str, extent: Extent, results: Results) -> None:
    # Replays have an executor to themselves, so that none of its workers has seen a failure before.
    with (
        tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch,
        Executor(device) as executor,
        Executor(device) as replayer,
        ThreadPoolExecutor(1) as background,
    ):
        connected = background.submit(replayer.connect)
        trials: list[Trial] = []
        for entry in entries:
            with results.surviving(entry, "setup"):
                trials.append(Trial(entry, Path(scratch), extent))
        results.device = str(executor.connect())

        def replay(trial: Trial) -> None:
            with results.surviving(trial.entry, "replay"):
                connected.result()
                results.add(trial.entry, "replay", trial.replay(replayer))

        def judge(trial: Trial, builds: list[Future]) -> None:
            wait(builds)
            with results.surviving(trial.entry, "oracle"):
                if trial.entry.twin:
                    results.add(trial.entry, "twin", describe_twin(trial.entry))
                results.add(trial.entry, "oracle", trial.meet_oracle(executor))
                if trial.entry.twin:
                    replays.submit(replay, trial)
            with results.surviving(trial.entry, "strategies"):
                results.add(trial.entry, "strategies", as_marks(trial.meet_strategies(executor)))

        builds = [trial.build(executor) for trial in trials]
        # With more threads than workers, entries would keep evicting each other's binaries.
        workers = executor.pools[MemoryTier.SMALL].size
        with ThreadPoolExecutor(workers) as replays, ThreadPoolExecutor(workers) as lanes:
            list(lanes.map(judge, trials, builds))


def report(results: Results) -> bool:
    totals = results.totals()
    print(results.device)
    for key, claim in _CLAIMS.items():
        print("{}: {} of {}".format(claim, *totals[key]))
    for strategy, theirs in published.STRATEGIES.items():
        ours = [totals["strategies"][strategy][side] for side in (FAULTY, CORRECT)]
        failed = "{} of {} faulty cases fail, and {} of {} correct ones".format(*ours[0], *ours[1])
        print(f"{strategy}: {failed} (published: {theirs[0]} and {theirs[1]})")
    for error in results.errors:
        print(error, file=sys.stderr)
    return not results.errors and all(part == whole for part, whole in map(totals.get, _CLAIMS))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpuemu", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT.json")
    parser.add_argument("--device", choices=DEVICES, default="auto")
    parser.add_argument(
        "--entry", action="append", choices=[entry.name for entry in ENTRIES], help="only these"
    )
    parser.add_argument("--rehearse", action="store_true", help="few and small inputs, for the interpreter")
    arguments = parser.parse_args()
    entries = [entry for entry in ENTRIES if not arguments.entry or entry.name in arguments.entry]
    try:
        results = Results(arguments.out, entries, reduced=arguments.rehearse or len(entries) < len(ENTRIES))
        measure(entries, arguments.device, REHEARSAL if arguments.rehearse else WHOLE, results)
    except KernelmutError as error:
        parser.error(str(error))
    return 0 if report(results) else 1


if __name__ == "__main__":
    sys.exit(main())
