"""One audit of a test suite, from its baseline to its result."""

import contextlib
import functools
import itertools
import json
import os
import shlex
import shutil
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelmut import __version__
from kernelmut.errors import BaselineError, IncompleteError, InputError
from kernelmut.matrix.store import MANIFEST
from kernelmut.runtime.runtime import device_named
from kernelmut.runtime.workers import ServerLost, Stopped
from kernelmut.spec.allowance import ORACLE_VERSION
from kernelmut.support import hashing, syntax
from kernelmut.support.as_json import to_json
from kernelmut.support.files import sole_writer, write_atomically, writing
from kernelmut.workflows.pytest_audit import baseline, fast_tier, scoring, variation
from kernelmut.workflows.pytest_audit.dependencies import SuiteDependencies
from kernelmut.workflows.pytest_audit.interpreter import CannotStart, Interpreter, MachineFailed
from kernelmut.workflows.pytest_audit.journal import Journal
from kernelmut.workflows.pytest_audit.messages import (
    Describe,
    ReferenceImport,
    SearchRecord,
    SuiteDescription,
    SuiteSettings,
    TrialRecord,
)
from kernelmut.workflows.pytest_audit.probes import Pool, build_pool
from kernelmut.workflows.pytest_audit.results import PytestAudit, TestCounts
from kernelmut.workflows.pytest_audit.saved import RESULT_FILE, UNFINISHED_FILE, WITNESS_FILE
from kernelmut.workflows.pytest_audit.search import search
from kernelmut.workflows.pytest_audit.sites import EditSelection, MutantSite, choose_sites, entries_of
from kernelmut.workflows.pytest_audit.thresholds import thresholds
from kernelmut.workflows.pytest_audit.trials import TestRuns
from kernelmut.workflows.pytest_audit.workers import PytestWorkers, WorkerSlot

Progress = Callable[[str, str, int, int], None]
_JOURNAL_VERSION = 5
"""The journal's version. Raise it whenever a stored verdict could change."""
_DESCRIBING_SECONDS = 120.0
_MOST_WORKERS = 16
_SHARE_FOR_TESTS = 0.7
"""The share of the GPU's memory that tests may use. The workers' contexts take the rest."""


@dataclass(frozen=True)
class PytestRequest:
    """What an audit of a test suite is asked to do."""

    file: Path
    pytest: str
    folder: Path
    selection: EditSelection = field(default_factory=EditSelection)
    reference: str | None = None
    python: str | None = None
    device: str = "auto"
    workers: int | None = None
    gpu_memory: int | None = None
    time_limit: float | None = None
    skip_failing: bool = False
    searches: bool = True
    """Whether to search survivors for witnesses."""
    reuse_workers: bool | None = None
    """Whether one worker runs many mutants. By default, workers are reused only on a GPU."""


def audit_suite(request: PytestRequest, progress: Progress) -> PytestAudit:
    """Audit a test suite, and save the result in the request's folder."""
    if sys.platform != "linux":
        raise IncompleteError("running kernels needs Linux, where Triton runs")
    # Mark the earlier result as stale, so that it is not taken for this audit's if this one fails.
    if (request.folder / RESULT_FILE).exists():
        with sole_writer(request.folder):
            write_atomically(request.folder / UNFINISHED_FILE, b"")
    audit, stopped = _Audit(request, progress), None
    with sole_writer(request.folder):
        try:
            audit.run()
        except Stopped:
            stopped = "the time limit was reached"
        except KeyboardInterrupt:
            stopped = "the audit was interrupted"
        return audit.saved(stopped)


class _Audit:
    def __init__(self, request: PytestRequest, progress: Progress) -> None:
        self._request, self._progress, self._start = request, progress, time.monotonic()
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
        self._reference = _reference(request.reference)
        self._sites, self._sources = choose_sites(request.file, request.selection)
        self._file = os.path.realpath(request.file)
        self._stop, self._log_lock = threading.Event(), threading.Lock()
        self._suite = SuiteDescription(outcome="uncollected")
        self._journal: Journal | None = None
        self._earlier: dict[str, TrialRecord] = {}
        self._why_not_reused: str | None = None
        if (request.folder / MANIFEST).exists():
            raise InputError(
                f"{request.folder} holds a kill matrix, so the audit of a suite needs another folder"
            )
        if not request.folder.exists():
            write_atomically(request.folder / ".gitignore", b"*\n")

    def run(self) -> None:
        if not self._sites:
            return
        binaries = self._request.folder.resolve() / "binaries"
        write_atomically(binaries / ".gitignore", b"*\n")
        # The records of binaries hold line numbers, so each version of the sources gets its own folder.
        binaries /= hashing.digest(self._sources)[:16]
        with writing(binaries):
            binaries.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="kernelmut-", ignore_cleanup_errors=True) as scratch:
            settings = SuiteSettings(
                file=self._file,
                sources=self._sources,
                entries=entries_of(self._sources[self._file]),
                arguments=self._arguments,
                reference=self._reference,
                specialisations=str(binaries),
                scratch=scratch,
            )
            dependencies = SuiteDependencies(Path(scratch), self._request.folder)
            interpreter = Interpreter(self._python or "", self._device, settings, self._is_stopped)
            with contextlib.closing(interpreter):
                workers = PytestWorkers(interpreter, self._stop, self._note)
                try:
                    self._measure(workers, self._collect(workers), dependencies)
                finally:
                    self._stop.set()
                    for slot in workers.slots:
                        slot.replace()

    def _collect(self, workers: PytestWorkers) -> SuiteDescription:
        self._progress("collecting", "", 0, 1)
        try:
            return workers.slots[0].ask(Describe(), None, _DESCRIBING_SECONDS)
        except ServerLost as error:
            self._note(workers.interpreter.output)
            raise InputError(f"pytest cannot collect the suite: {error.reason}") from error
        except CannotStart as error:
            self._note(workers.interpreter.output + error.output)
            if isinstance(error, MachineFailed):
                raise IncompleteError(f"cannot start a worker: {error}") from error
            raise InputError(f"pytest cannot collect the suite: {error}") from error

    def _measure(
        self, workers: PytestWorkers, suite: SuiteDescription, dependencies: SuiteDependencies
    ) -> None:
        request = self._request
        if not suite["tests"]:
            raise InputError(f"pytest collects no test from '{request.pytest}'")
        if suite["bad_reference"]:
            raise InputError(f"cannot import {request.reference}: {suite['bad_reference']}")
        if self._device == "cuda" and not suite["memory"]:
            raise IncompleteError("the suite's PyTorch sees no GPU")
        self._note(f"collected {len(suite['tests'])} tests for {suite['device']}, {suite['versions']}")
        on_gpu = bool(suite["memory"])
        journal = self._open_journal(suite, dependencies)
        workers.can_swap = not suite["launches_on_import"]
        workers.grow(
            request.workers or min(_MOST_WORKERS, len(os.sched_getaffinity(0))),
            min(request.gpu_memory or suite["memory"], int(_SHARE_FOR_TESTS * suite["memory"])),
            reuse=on_gpu if request.reuse_workers is None else request.reuse_workers,
        )
        trials = TestRuns(self._baseline(workers, journal), journal)
        if not on_gpu:
            workers.interpreter.preload(list(journal.all("import")))
        sites = [site for site in self._sites if on_gpu or not site.needs_gpu]
        pool: Pool = []
        if request.searches and any(self._lacks_trial(site) or self._lacks_search(site) for site in sites):
            pool = self._pool(workers, journal, trials.tests, on_gpu=on_gpu)
        # Kills by a test that proves flaky are discarded, so the loop runs those mutants again.
        waiting = [site for site in sites if self._lacks_trial(site) or self._lacks_search(site)]
        while waiting:
            advance = self._stage("mutants", len(waiting))
            workers.map(functools.partial(self._judge, trials=trials, pool=pool, advance=advance), waiting)
            waiting = [site for site in sites if self._trial(site) is None]
        if request.searches:
            self._compare_killers(workers, journal, trials, [site for site in sites if not site.is_harmless])
        journal.put("finished", "", True)

    def _open_journal(self, suite: SuiteDescription, dependencies: SuiteDependencies) -> Journal:
        """Open the journal for these arguments, keeping its earlier results only if they still hold."""
        versions, here = (_JOURNAL_VERSION, ORACLE_VERSION, __version__), str(Path.cwd())
        facts = suite["tests"], suite["device"], suite["versions"], suite["path"]
        key = hashing.digest(versions, here, self._sources, self._arguments, self._reference, *facts)
        journal = Journal(self._request.folder / f"{key[:16]}.jsonl")
        self._why_not_reused = dependencies.attach(journal, [here, suite["root"]], suite["path"])
        if self._why_not_reused:
            self._note(f"earlier results are dropped: {self._why_not_reused}")
        self._suite, self._journal, self._earlier = suite, journal, journal.all("trial")
        return journal

    def _baseline(self, workers: PytestWorkers, journal: Journal) -> list[baseline.SuiteTest]:
        for name in self._suite["xfails"]:
            journal.put("left out", name, baseline.XFAIL)
        names = self._suite["tests"]
        baseline.run_baseline(workers, journal, names, self._stage("baseline", len(names)))
        for name, detail in journal.all("failure").items():
            self._note(f"{name} is {journal.get('left out', name)}: {detail}")
        failing = [name for name in names if journal.get("left out", name) == baseline.FAILING]
        tests = baseline.usable_tests(journal, names)
        if failing and not (self._request.skip_failing and tests):
            others = f", and {len(failing) - 1} more" * (len(failing) > 1)
            raise BaselineError(
                f"the suite fails on the unmutated code: {failing[0]} ({journal.get('failure', failing[0])})"
                f"{others}. Fix or deselect what fails, or add --skip-failing"
            )
        if not tests:
            copies = self._suite["namesakes"]
            reasons = sorted({journal.get("left out", name) for name in names})
            cause = (
                f"the suite imports {copies[0]}" if copies else f"they are left out as {', '.join(reasons)}"
            )
            raise InputError(f"no passing test runs the code of {self._request.file}: {cause}")
        return tests

    def _pool(
        self, workers: PytestWorkers, journal: Journal, tests: Sequence[baseline.SuiteTest], *, on_gpu: bool
    ) -> Pool:
        budget = variation.ON_GPU if on_gpu else variation.ON_INTERPRETER
        entries = variation.entries([call for test in tests for call in test.calls], budget)
        if self._reference and not entries:
            raise InputError(
                f"{self._request.reference} has no call to be compared on. The tests must reach a kernel"
                " through a public function or an autograd function that takes tensors and plain values:"
                " a method, such as a module's forward, is not varied"
            )
        reference = self._reference["name"] if self._reference else None
        advance = self._stage("varying calls", 0)
        pool = build_pool(workers, entries, thresholds(self._sources[self._file]), reference, advance)
        probes = [probe for probes in pool for probe in probes]
        for probe in probes:
            if probe.gate["disagrees"]:
                journal.put("disagreement", probe.call["key"], scoring.described(probe.call))
        if self._reference and not any(probe.gate["by_reference"] for probe in probes):
            calls = " or ".join(dict.fromkeys(entry.name for entry in entries))
            raise InputError(
                f"{self._request.reference} must take the arguments of {calls},"
                " and return tensors of the same shapes"
            )
        return pool

    def _judge(
        self, slot: WorkerSlot, site: MutantSite, trials: TestRuns, pool: Pool, advance: Callable[[], None]
    ) -> None:
        assert self._journal
        times = [time.monotonic()]
        if self._lacks_trial(site):
            self._earlier.pop(site.edit.id, None)
            self._journal.put("trial", site.edit.id, trials.judge(slot, site))
        times.append(time.monotonic())
        if self._lacks_search(site):
            self._journal.put("search", site.edit.id, search(slot, site, pool))
        slot.finish_mutant()
        trial, found = self._journal.get("trial", site.edit.id), self._journal.get("search", site.edit.id)
        self._note(
            f"{site.edit.id} {site.edit.rule} at {site.edit.line}:"
            f" {trial['outcome']} in {times[1] - times[0]:.1f} s"
            + (f", {found['outcome']} in {time.monotonic() - times[1]:.1f} s" if found else "")
            + (f" ({trial['detail']})" if trial["detail"] else "")
        )
        advance()

    def _compare_killers(
        self, workers: PytestWorkers, journal: Journal, trials: TestRuns, sites: Sequence[MutantSite]
    ) -> None:
        jobs = fast_tier.alternatives(sites, journal.all("trial"), trials.tests)
        advance = self._stage("fast tier", len(jobs))

        def compare(slot: WorkerSlot, job: tuple[MutantSite, list[baseline.SuiteTest]]) -> None:
            trial = journal.get("trial", job[0].edit.id)
            tests = [*trial["tests"], *fast_tier.further_kills(slot, trials, *job)]
            journal.put("trial", job[0].edit.id, trial | {"tests": tests, "compared": True})
            slot.finish_mutant()
            advance()

        # Every mutant has its verdict by now, so the time limit can only leave the fast tier slower.
        with contextlib.suppress(Stopped):
            workers.map(compare, jobs)

    def _trial(self, site: MutantSite) -> TrialRecord | None:
        journal = self._journal
        trial: TrialRecord | None = journal.get("trial", site.edit.id) if journal else None
        if not (journal and trial):
            return None
        trusted = [test for test in trial["tests"] if not journal.get("left out", test)]
        return trial | {"tests": trusted} if trusted or not trial["tests"] else None

    def _search(self, site: MutantSite) -> SearchRecord | None:
        if not self._request.searches:
            return {"outcome": "unreached", "tried": 0}
        return self._journal.get("search", site.edit.id) if self._journal else None

    def _lacks_trial(self, site: MutantSite) -> bool:
        return _is_open(self._trial(site))

    def _lacks_search(self, site: MutantSite) -> bool:
        """Whether an edit still needs a search.

        Harmless rewrites are searched even if a test rejects them.
        """
        outcome = trial["outcome"] if (trial := self._trial(site)) else None
        is_settled = outcome in ("unviable", "no-memory") or (outcome == "killed" and not site.is_harmless)
        return not is_settled and _is_open(self._search(site))

    def saved(self, stopped: str | None) -> PytestAudit:
        journal, names = self._journal, self._suite.get("tests", [])
        tests = baseline.usable_tests(journal, names) if journal else []
        left_out = defaultdict(list)
        for name in names:
            if journal and (reason := journal.get("left out", name)):
                left_out[reason].append(name)
        verdicts = {
            site: scoring.verdict(
                site, self._trial(site), self._search(site), reached=any(test.reaches(site) for test in tests)
            )
            for site in self._sites
        }
        faults = [site for site in self._sites if not site.is_harmless]
        result = PytestAudit(
            file=str(self._request.file),
            pytest=self._request.pytest,
            device=self._suite.get("device"),
            versions=self._suite.get("versions", {}),
            stopped=stopped,
            **scoring.scores(
                [verdicts[site] for site in faults], [v for s, v in verdicts.items() if s.is_harmless]
            ),
            original_differs=sorted(journal.all("disagreement").values()) if journal else [],
            tests=TestCounts(
                len(names), len(tests), round(sum(test.seconds for test in tests), 3), dict(left_out)
            ),
            fast_tier=fast_tier.fastest_tests(
                [t["tests"] for site in faults if (t := self._trial(site)) and t["tests"]], tests
            ),
            seconds=round(time.monotonic() - self._start, 1),
            reused=sum(map(self._is_reused, faults)),
            why_not_reused=self._why_not_reused,
        )
        witnessed = {
            site.edit.id: self._search(site) for site in faults if verdicts[site].status == "witnessed"
        }
        witnesses = {"file": self._file, "reference": self._reference, "witnesses": witnessed}
        witnesses["journal"] = self._journal.path.name if self._journal else None
        write_atomically(self._request.folder / WITNESS_FILE, json.dumps(witnesses).encode())
        write_atomically(self._request.folder / RESULT_FILE, f"{to_json(result)}\n".encode())
        with writing(marker := self._request.folder / UNFINISHED_FILE):
            marker.unlink(missing_ok=True)
        return result

    def _is_reused(self, site: MutantSite) -> bool:
        return site.edit.id in self._earlier and not self._lacks_trial(site)

    def _is_stopped(self) -> bool:
        limit = self._request.time_limit
        return self._stop.is_set() or (limit is not None and time.monotonic() - self._start > limit)

    def _stage(self, name: str, total: int) -> Callable[[], None]:
        """Report the start of a stage, and return a function to call as each of its jobs ends."""
        counter = itertools.count(1)
        self._note(f"{name}: {total} to do" if total else name)
        self._progress(name, "", 0, total)

        def advance() -> None:
            done = next(counter)
            self._progress(name, "", done, total)

        return advance

    def _note(self, line: str) -> None:
        log = self._request.folder / "audit.log"
        with self._log_lock, contextlib.suppress(OSError), log.open("a", encoding="utf-8") as file:
            file.write(f"{time.monotonic() - self._start:7.1f} {line}\n")


def _is_open(record: TrialRecord | SearchRecord | None) -> bool:
    return record is None or record["outcome"] == "no-memory"


def _reference(named: str | None) -> ReferenceImport | None:
    if named is None:
        return None
    file, _, function = named.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise InputError(f"a reference is written file.py:function, not '{named}'")
    path = Path(file).resolve()
    module = syntax.parse(syntax.read_source(Path(file)), file)
    if function not in {name for statement in module.body for name in syntax.bound_names(statement)}:
        raise InputError(f"{file} defines no {function}")
    parts = [path.stem]
    while (path := path.parent).joinpath("__init__.py").is_file():
        parts.insert(0, path.name)
    return {"module": ".".join(parts), "name": function, "folder": str(path)}
