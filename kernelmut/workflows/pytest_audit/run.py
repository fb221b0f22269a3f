"""One audit of a test suite, from its baseline to its result."""

import contextlib
import math
import os
import shlex
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelmut import __version__
from kernelmut.errors import BaselineError, IncompleteError, InputError
from kernelmut.matrix.store import MANIFEST
from kernelmut.runtime.runtime import device_named
from kernelmut.runtime.workers import ServerLost, Stopped
from kernelmut.spec.allowance import ORACLE_VERSION
from kernelmut.support import hashing
from kernelmut.support.files import sole_writer, write_atomically, writing
from kernelmut.workflows.pytest_audit import baseline, fast_tier, scoring, variation
from kernelmut.workflows.pytest_audit.dependencies import SuiteDependencies
from kernelmut.workflows.pytest_audit.early_trials import EarlyTrials
from kernelmut.workflows.pytest_audit.entries import entries_by_file
from kernelmut.workflows.pytest_audit.findings import RUNNING, Findings
from kernelmut.workflows.pytest_audit.gates import GateStore
from kernelmut.workflows.pytest_audit.interpreter import CannotStart, Interpreter, MachineFailed
from kernelmut.workflows.pytest_audit.journal import Journal
from kernelmut.workflows.pytest_audit.log import AuditLog, Progress
from kernelmut.workflows.pytest_audit.messages import (
    Describe,
    SuiteDescription,
    SuiteSettings,
)
from kernelmut.workflows.pytest_audit.pools import Pools
from kernelmut.workflows.pytest_audit.reduction import reduce_witnesses
from kernelmut.workflows.pytest_audit.request import PytestRequest, reference_named
from kernelmut.workflows.pytest_audit.results import EditResult, PytestAudit
from kernelmut.workflows.pytest_audit.saved import (
    BINARIES_FOLDER,
    EXPECTED_FOLDER,
    RESULT_FILE,
    UNFINISHED_FILE,
)
from kernelmut.workflows.pytest_audit.search import search
from kernelmut.workflows.pytest_audit.selection import choose_sites, pieces_of
from kernelmut.workflows.pytest_audit.sites import MutantSite
from kernelmut.workflows.pytest_audit.trials import TestRuns
from kernelmut.workflows.pytest_audit.workers import PytestWorkers, WorkerSlot

OnWitness = Callable[[EditResult], None]
_Map = Callable[
    [Callable[[WorkerSlot, MutantSite], MutantSite | None], Sequence[MutantSite]], list[MutantSite | None]
]
_JOURNAL_VERSION = 11
"""The journal's version. Raise it whenever a stored verdict could change."""
_DESCRIBING_SECONDS = 120.0
_LEAST_REDUCING_SECONDS, _SHARE_FOR_REDUCING = 30.0, 0.2
_MOST_WORKERS = 16
_SHARE_FOR_TESTS = 0.7
"""The share of the GPU's memory that tests may use. The workers' contexts take the rest."""
_SHARE_FOR_BASELINE = 0.4
"""The share of a time limit after which mutants start on the tests that have been measured so far."""
_SHARE_FOR_TRIALS, _LEAST_TRIAL_SECONDS = 0.6, 10.0
"""The share of the remaining time after which mutants wait, so that the survivors so far are searched."""
_SHARE_FOR_VARYING, _LEAST_VARYING_SECONDS = 0.3, 30.0
"""The share of the remaining time that a pool of varied calls may take."""
_SHARE_FOR_ENDING = 0.05
"""The share of a time limit that the optional last stages leave, so that the command ends within it."""
_SAVING_SECONDS = 20.0


def audit_suite(
    request: PytestRequest, progress: Progress, on_witness: OnWitness | None = None
) -> PytestAudit:
    """Audit a test suite. The result is saved in the request's folder as it grows."""
    if sys.platform != "linux":
        raise IncompleteError("running kernels needs Linux, where Triton runs")
    # Mark the earlier result as stale, so that it is not taken for this audit's if this one fails.
    if (request.folder / RESULT_FILE).exists():
        with sole_writer(request.folder):
            write_atomically(request.folder / UNFINISHED_FILE, b"")
    audit, stopped = _Audit(request, progress, on_witness), None
    with sole_writer(request.folder):
        try:
            audit.run()
        except Stopped:
            stopped = "the time limit was reached"
        except KeyboardInterrupt:
            stopped = "the audit was interrupted"
        except Exception:
            if (request.folder / RESULT_FILE).exists():
                write_atomically(request.folder / UNFINISHED_FILE, b"")
            raise
        return audit.saved(stopped)


class _Audit:
    def __init__(self, request: PytestRequest, progress: Progress, on_witness: OnWitness | None) -> None:
        self._request, self._progress, self._on_witness = request, progress, on_witness
        self._log, self._saved_at = AuditLog(request.folder, progress), time.monotonic()
        self._deadline = time.monotonic() + (math.inf if request.time_limit is None else request.time_limit)
        self._device = device_named(request.device)
        if request.workers is not None and request.workers < 1:
            raise InputError(f"an audit needs at least one worker, not {request.workers}")
        try:
            self._arguments = shlex.split(request.pytest)
        except ValueError as error:
            raise InputError(f"cannot split the arguments for pytest: {error}") from error
        self._python = shutil.which(os.path.expanduser(request.python or sys.executable))  # noqa: PTH111
        if not self._python:
            raise InputError(f"{request.python} is not a Python interpreter that can be run")
        self._reference = reference_named(request.reference)
        self._code = choose_sites(request.paths, request.selection)
        self._sources = self._code.sources
        self._stop, self._saving = threading.Event(), threading.Lock()
        self._found = Findings(request, self._code, self._reference, self._python)
        self._verdicts = self._found.verdicts
        self._resumes = False
        self._running: set[MutantSite] = set()
        """The mutants that tests are running on."""
        if (request.folder / MANIFEST).exists():
            raise InputError(
                f"{request.folder} holds a kill matrix, so the audit of a suite needs another folder"
            )
        if not request.folder.exists():
            write_atomically(request.folder / ".gitignore", b"*\n")

    def run(self) -> None:
        if not self._code.sites:
            return
        while True:
            try:
                self._run_suite()
                return
            except baseline.WantsCuda as cause:
                self._log.note(f"{cause} asks for CUDA, so the audit starts again with CUDA emulated")
                self._found.emulates_cuda = True
            except baseline.WantsInterpreter as cause:
                self._log.note(f"{cause} passes CPU tensors, so the audit starts again on the interpreter")
                self._device, self._found.passes_cpu_tensors = "cpu", True
            self._stop = threading.Event()
            self._found.suite, self._verdicts.journal = SuiteDescription(outcome="uncollected"), None

    def _run_suite(self) -> None:
        binaries = self._request.folder.resolve() / BINARIES_FOLDER
        write_atomically(binaries / ".gitignore", b"*\n")
        # The records of binaries hold line numbers, so each version of the sources gets its own folder.
        binaries /= hashing.digest(self._sources)[:16]
        with writing(binaries):
            binaries.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="kernelmut-", ignore_cleanup_errors=True) as scratch:
            settings = SuiteSettings(
                named=self._code.named,
                sources=self._sources,
                entries=entries_by_file({file: self._sources[file] for file in self._code.named}),
                arguments=self._arguments,
                reference=self._reference,
                specialisations=str(binaries),
                expected=str(self._expected),
                emulates_cuda=self._found.emulates_cuda,
                scratch=scratch,
            )
            dependencies = SuiteDependencies(Path(scratch), self._request.folder)
            interpreter = Interpreter(self._python or "", self._device, settings, self._is_stopped)
            workers = PytestWorkers(interpreter, self._stop, self._log.note)
            with contextlib.closing(interpreter), contextlib.closing(workers):
                journal, store = self._measure(workers, self._collect(workers), dependencies)
                workers.close()
                journal.put("finished", "", True)
                store.discard()

    @property
    def _expected(self) -> Path:
        return self._request.folder.resolve() / EXPECTED_FOLDER

    def _collect(self, workers: PytestWorkers) -> SuiteDescription:
        self._progress("collecting", "", 0, 1)
        try:
            return workers.slots[0].ask(Describe(), None, _DESCRIBING_SECONDS)
        except ServerLost as error:
            self._log.note(workers.interpreter.output)
            raise InputError(f"pytest cannot collect the suite: {error.reason}") from error
        except CannotStart as error:
            self._log.note(workers.interpreter.output + error.output)
            if error.wants_cuda:
                raise baseline.WantsCuda("an import") from error
            if isinstance(error, MachineFailed):
                raise IncompleteError(f"cannot start a worker: {error}") from error
            raise InputError(f"pytest cannot collect the suite: {error}") from error

    def _measure(
        self, workers: PytestWorkers, suite: SuiteDescription, dependencies: SuiteDependencies
    ) -> tuple[Journal, GateStore]:
        request = self._request
        if suite["wants_cuda"]:
            raise baseline.WantsCuda("a test file")
        if not suite["tests"]:
            raise InputError(f"pytest collects no test from '{request.pytest}'")
        if suite["bad_reference"]:
            raise InputError(f"cannot import {request.reference}: {suite['bad_reference']}")
        if self._device == "cuda" and not suite["memory"]:
            raise IncompleteError("the suite's PyTorch sees no GPU")
        self._log.note(f"collected {len(suite['tests'])} tests for {suite['device']}, {suite['versions']}")
        on_gpu = bool(suite["memory"])
        journal = self._open_journal(suite, dependencies)
        workers.can_swap = not suite["launches_on_import"]
        reuses = on_gpu if request.reuse_workers is None else request.reuse_workers
        workers.grow(
            request.workers or min(_MOST_WORKERS, len(os.sched_getaffinity(0))),
            min(request.gpu_memory or suite["memory"], int(_SHARE_FOR_TESTS * suite["memory"])),
            reuse=reuses,
        )
        sites = self._runnable(on_gpu)
        tests = self._baseline(workers, journal, sites, _SHARE_FOR_BASELINE)
        if not self._verdicts.has_whole_baseline:
            # A kill is final whatever the other tests do, so a slow suite still gives results in time.
            reached = baseline.reached_by(tests, sites)
            self._try(workers.map, journal, TestRuns(tests, journal, is_partial=True), reached)
            tests = self._baseline(workers, journal, sites, math.inf)
        self._found.code = self._code.with_controls_among(
            set(baseline.reached_by(tests, self._code.rewrites))
        )
        sites, imports = self._runnable(on_gpu), list(journal.all("import"))
        if not reuses and not on_gpu:
            workers.interpreter.preload(imports)
        elif any(map(self._verdicts.lacks_trial, sites)) or any(map(self._verdicts.lacks_search, sites)):
            workers.keep_standbys()
            if imports:
                workers.in_background(lambda: workers.preload(imports))
        trials, store = TestRuns(tests, journal, is_partial=False), GateStore(self._expected, journal)
        budget = variation.ON_GPU if on_gpu else variation.ON_INTERPRETER
        reference = self._reference if request.searches else None
        pools = Pools(workers, journal, store, tests, budget, reference)
        # A single file and its helpers are one piece, so that the first mutants are a sample of them all.
        pieces = self._found.pieces = pieces_of(sites) if len(self._code.named) > 1 else [sites]
        self._judge(workers, journal, trials, pools, pieces)
        if request.searches:
            self._deadline -= _SHARE_FOR_ENDING * (request.time_limit or 0.0)
            faults = [site for site in sites if not site.is_harmless]
            calls = [call for test in tests for call in test.calls]
            seconds = max(_LEAST_REDUCING_SECONDS, _SHARE_FOR_REDUCING * self._log.seconds)
            self._log.stage("reducing witnesses", 0)
            # A time limit can only leave a witness further from the suite's own call.
            with contextlib.suppress(Stopped):
                reduce_witnesses(workers, journal, store, faults, calls, budget, seconds)
            self._compare_killers(workers, journal, trials, faults)
        return journal, store

    def _runnable(self, on_gpu: bool) -> list[MutantSite]:
        return [site for site in self._found.code.sites if on_gpu or not site.needs_gpu]

    def _judge(
        self,
        workers: PytestWorkers,
        journal: Journal,
        trials: TestRuns,
        pools: Pools,
        pieces: Sequence[Sequence[MutantSite]],
    ) -> None:
        """Run the tests on each piece's mutants, and search its survivors."""
        verdicts = self._verdicts
        labels = [f" (piece {at + 1} of {len(pieces)})" * (len(pieces) > 1) for at in range(len(pieces))]

        def search_survivors(piece: Sequence[MutantSite], label: str) -> None:
            seconds = max(_LEAST_VARYING_SECONDS, _SHARE_FOR_VARYING * self._seconds_left)
            self._search(workers, journal, pools, piece, verdicts.lacks_search, label, seconds)

        # Kills by a test that proves flaky are discarded, so the loop runs those mutants again.
        is_first = True
        while is_first or any(verdicts.trial(site) is None for piece in pieces for site in piece):
            for piece, label in zip(pieces, labels, strict=True):
                waiting = piece
                while waiting:
                    seconds = max(_LEAST_TRIAL_SECONDS, _SHARE_FOR_TRIALS * self._seconds_left)
                    prepares = self._request.searches and any(map(verdicts.lacks_trial, waiting))
                    with pools.preparing(self._sources_of(piece)) if prepares else contextlib.nullcontext():
                        waiting = self._try(workers.map_most, journal, trials, waiting, label, seconds)
                    search_survivors(piece, label)
            if workers.wait_for_stragglers():
                for piece, label in zip(pieces, labels, strict=True):
                    search_survivors(piece, label)
            is_first = False
        # A resumed audit must end as one with no time limit would.
        for piece, label in zip(pieces, labels, strict=True) if self._resumes else ():
            self._search(workers, journal, pools, piece, verdicts.is_provisional, label, math.inf)

    def _sources_of(self, piece: Sequence[MutantSite]) -> dict[str, str]:
        return {site.file: self._sources[site.file] for site in piece}

    def _open_journal(self, suite: SuiteDescription, dependencies: SuiteDependencies) -> Journal:
        """Open the journal for these arguments, keeping its earlier results only if they still hold."""
        versions, here = (_JOURNAL_VERSION, ORACLE_VERSION, __version__), str(Path.cwd())
        facts = suite["tests"], suite["device"], suite["versions"], suite["path"], self._found.emulates_cuda
        key = hashing.digest(versions, here, self._sources, self._arguments, self._reference, *facts)
        journal = Journal(self._request.folder / f"{key[:16]}.jsonl")
        self._found.why_not_reused = dependencies.attach(journal, [here, suite["root"]], suite["path"])
        if self._found.why_not_reused:
            self._log.note(f"earlier results are dropped: {self._found.why_not_reused}")
        self._found.suite, self._verdicts.journal, self._found.earlier = suite, journal, journal.all("trial")
        self._verdicts.has_whole_baseline = baseline.is_whole(journal, suite["tests"])
        self._resumes = bool(journal.all("test")) and not journal.get("finished", "")
        return journal

    def _baseline(
        self, workers: PytestWorkers, journal: Journal, sites: Sequence[MutantSite], share: float
    ) -> list[baseline.SuiteTest]:
        """Run tests on the original for this share of the remaining time, and return the usable ones."""
        for name in self._found.suite["xfails"]:
            journal.put("left out", name, baseline.XFAIL)
        names = self._found.suite["tests"]
        waiting, now = baseline.tests_to_measure(journal, names), time.monotonic()
        end, advance = now + share * max(self._seconds_left, 1.0), self._log.stage("baseline", len(waiting))
        with EarlyTrials(journal, names, sites).beside(workers, len(waiting)) as needed:
            baseline.run_baseline(
                needed, journal, waiting, advance, lambda: time.monotonic() < end, self._found.emulates_cuda
            )
        is_whole = self._verdicts.has_whole_baseline = baseline.is_whole(journal, names)
        for name, detail in journal.all("failure").items():
            self._log.note(f"{name} is {journal.get('left out', name)}: {detail}")
        failing = [name for name in names if journal.get("left out", name) == baseline.FAILING]
        tests = baseline.usable_tests(journal, names)
        on_the_cpu = [name for name in failing if journal.get("needs interpreter", name)]
        if on_the_cpu and not tests and self._device == "auto":
            raise baseline.WantsInterpreter(on_the_cpu[0])
        if failing and not (self._request.skip_failing and (tests or not is_whole)):
            others = f", and {len(failing) - 1} more" * (len(failing) > 1)
            raise BaselineError(
                f"the suite fails on the unmutated code: {failing[0]} ({journal.get('failure', failing[0])})"
                f"{others}. Fix or deselect what fails, or add --skip-failing"
            )
        if is_whole and not tests:
            copies = self._found.suite["namesakes"]
            reasons = sorted({journal.get("left out", name) for name in names})
            cause = (
                f"the suite imports {copies[0]}" if copies else f"they are left out as {', '.join(reasons)}"
            )
            if failures := journal.all("failure"):
                cause += " ({}: {})".format(*next(iter(failures.items())))
            raise InputError(f"no passing test runs the code of {self._request.title}: {cause}")
        return tests

    def _try(
        self,
        run_all: _Map,
        journal: Journal,
        trials: TestRuns,
        sites: Sequence[MutantSite],
        label: str = "",
        seconds: float = math.inf,
    ) -> list[MutantSite]:
        """Run the tests on those of these mutants that have no verdict from them.

        None is started after `seconds`. Those that are left for that reason are returned.
        """

        def judge(slot: WorkerSlot, site: MutantSite) -> str:
            self._found.earlier.pop(site.edit.id, None)
            self._found.started.add(site.edit.id)
            first = self._request.likely_killers.get(site.edit.id)
            self._running.add(site)
            journal.put("trial", site.edit.id, trial := trials.judge(slot, site, first))
            self._running.discard(site)
            return trial["outcome"] + f" ({trial['detail']})" * bool(trial["detail"])

        waiting = list(filter(self._verdicts.lacks_trial, sites))
        return self._each(run_all, f"mutants{label}", judge, waiting, seconds)

    def _search(
        self,
        workers: PytestWorkers,
        journal: Journal,
        pools: Pools,
        piece: Sequence[MutantSite],
        is_due: Callable[[MutantSite], bool],
        label: str,
        seconds: float,
    ) -> None:
        """Search the survivors of one piece that are due, and compare its code with any reference.

        The pool of varied calls may take `seconds`.
        """
        sources, waiting = self._sources_of(piece), list(filter(is_due, piece))
        if not (waiting or pools.must_compare(sources)):
            return
        survivors = list(filter(self._verdicts.takes_search, piece))
        pool = pools.build(sources, survivors, self._log.stage(f"varying calls{label}", 0), seconds)
        is_whole = not pools.was_cut and all(s in self._running or self._verdicts.trial(s) for s in piece)

        def look(slot: WorkerSlot, site: MutantSite) -> str:
            found = search(slot, site, pool)
            if not is_whole and found["outcome"] != "witnessed":
                found["provisional"] = True
            journal.put("search", site.edit.id, found)
            if self._on_witness and found["outcome"] == "witnessed" and not site.is_harmless:
                trial = self._verdicts.trial(site)
                is_reached = bool(trial and trial["outcome"] != "unreached")
                self._on_witness(scoring.verdict(site, trial, found, reached=is_reached))
            return f"its search is {found['outcome']}"

        self._each(workers.map, f"survivors{label}", look, waiting)

    def _each(
        self,
        run_all: _Map,
        stage: str,
        work: Callable[[WorkerSlot, MutantSite], str],
        sites: Sequence[MutantSite],
        most_seconds: float = math.inf,
    ) -> list[MutantSite]:
        """Run one stage on these mutants, and return those that it had no time to start.

        `work` returns its outcome in words, for the log.
        """
        if not sites:
            return []
        advance, end = self._log.stage(stage, len(sites)), time.monotonic() + most_seconds

        def run(slot: WorkerSlot, site: MutantSite) -> MutantSite | None:
            start, edit = time.monotonic(), site.edit
            if start > end:
                return site
            outcome = work(slot, site)
            slot.finish_mutant()
            seconds = time.monotonic() - start
            self._log.note(f"{edit.id} {edit.rule} at {edit.file}:{edit.line} in {seconds:.1f} s: {outcome}")
            advance()
            self._save_if_due()
            return None

        return list(filter(None, run_all(run, sites)))

    def _save_if_due(self) -> None:
        """Save the result so far, for `show` and `report` and in case this process is killed."""
        with self._saving:
            if time.monotonic() > self._saved_at + _SAVING_SECONDS:
                self.saved(RUNNING)
                self._saved_at = time.monotonic()

    def _compare_killers(
        self, workers: PytestWorkers, journal: Journal, trials: TestRuns, sites: Sequence[MutantSite]
    ) -> None:
        jobs = fast_tier.alternatives(sites, journal.all("trial"), trials.tests)
        advance = self._log.stage("fast tier", len(jobs))

        def compare(slot: WorkerSlot, job: tuple[MutantSite, list[baseline.SuiteTest]]) -> None:
            trial = journal.get("trial", job[0].edit.id)
            tests = [*trial["tests"], *fast_tier.further_kills(slot, trials, *job)]
            journal.put("trial", job[0].edit.id, trial | {"tests": tests, "compared": True})
            slot.finish_mutant()
            advance()

        # Every mutant has its verdict by now, so the time limit can only leave the fast tier slower.
        with contextlib.suppress(Stopped):
            workers.map(compare, jobs)

    def saved(self, stopped: str | None) -> PytestAudit:
        return self._found.save(stopped, self._log.seconds)

    def _is_stopped(self) -> bool:
        return self._stop.is_set() or self._seconds_left < 0

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()
