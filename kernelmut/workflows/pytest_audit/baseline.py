"""Run the suite on the unmutated code: which tests pass, what each reaches, and what it costs."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelmut.workflows.pytest_audit.journal import Journal
from kernelmut.workflows.pytest_audit.messages import RecordedCall, RunTest, RunTestAnswer
from kernelmut.workflows.pytest_audit.sites import MutantSite, Reach
from kernelmut.workflows.pytest_audit.workers import PytestWorkers, WorkerSlot

FAILING, FLAKY, XFAIL, SKIPPED, ELSEWHERE, NO_MEMORY, NEEDS_GPU = (
    "failing",
    "flaky",
    "xfail",
    "skipped",
    "elsewhere",
    "out-of-memory",
    "needs-gpu",
)
_BASELINE_SECONDS = 1800.0
_UNKNOWN_TESTS_AT_ONCE, _PEAK_MARGIN = 8, 1.5
_RUNS_ALONE = 3
_REASONS = {"xfail": XFAIL, "skipped": SKIPPED, "no-memory": NO_MEMORY}


class WantsCuda(Exception):
    """The suite asks for CUDA where there is none, so the audit must start again with CUDA emulated."""


class WantsInterpreter(Exception):
    """The suite gives its kernels CPU tensors, so the audit must start again on the interpreter."""


@dataclass(frozen=True)
class SuiteTest:
    """A test that passes on the original: its time, its memory, and the code that it reaches."""

    id: str
    seconds: float
    memory: int
    reach: Reach
    spawns: bool
    """Whether the test starts a process that imports the mutated code. Lines run there are not recorded."""
    copies: bool
    """Whether `torch.compile` copies a kernel during the test, so that a mutant needs a fresh worker."""
    calls: Sequence[RecordedCall]
    alone: bool
    """Whether the test depends on state that is not restored, so that each run needs a new worker."""

    @property
    def function(self) -> str:
        """The test's id without its parameters, which all cases of a parametrised test share."""
        return self.id.partition("[")[0]

    def reaches(self, site: MutantSite) -> bool:
        return self.spawns or self.copies or self.reach.holds(site)


def run_baseline(
    workers: PytestWorkers,
    journal: Journal,
    names: Sequence[str],
    advance: Callable[[], None],
    has_time: Callable[[], bool],
    emulates_cuda: bool,
) -> None:
    """Run each test on the original while `has_time()`, and record the results in the journal."""

    def likely_memory() -> int:
        """The GPU memory to reserve for a test that has not been measured.

        Near the mean is enough: first runs mostly wait for the compiler, so their peaks seldom coincide.
        """
        peaks = [each["memory"] for each in journal.all("test").values()]
        if len(peaks) < _UNKNOWN_TESTS_AT_ONCE:
            return workers.memory.budget // _UNKNOWN_TESTS_AT_ONCE
        return int(_PEAK_MARGIN * statistics.fmean(peaks))

    def measure(slot: WorkerSlot, name: str) -> None:
        if has_time():
            _measure(slot, journal, name, likely_memory(), emulates_cuda=emulates_cuda)
            advance()

    # Adjacent tests share binaries. Interleave them, or all workers would compile the same binary at once.
    stride = len(workers.slots)
    step = -(-len(names) // stride)
    workers.map(measure, [name for start in range(step) for name in names[start::step]])


def tests_to_measure(journal: Journal, names: Sequence[str]) -> list[str]:
    """The tests that have yet to run on the original, and those that may fare better than last time."""
    untimed = [name for name in names if not journal.get("test", name)]
    return [name for name in untimed if journal.get("left out", name) in (None, FAILING, NO_MEMORY)]


def is_whole(journal: Journal, names: Sequence[str]) -> bool:
    """Whether every test has run on the original."""
    return all(journal.get("test", name) or journal.get("left out", name) for name in names)


def reached_by(tests: Sequence[SuiteTest], sites: Sequence[MutantSite]) -> list[MutantSite]:
    """The edits that at least one of these tests reaches."""
    if any(test.spawns or test.copies for test in tests):
        return list(sites)
    lines = frozenset[tuple[str, int]]().union(*(test.reach.everything for test in tests))
    return [site for site in sites if site.is_in(lines)]


def usable_tests(journal: Journal, names: Sequence[str]) -> list[SuiteTest]:
    """The tests that the baseline did not leave out."""
    return [
        SuiteTest(
            name,
            each["seconds"],
            each["memory"],
            Reach.of(each),
            each["spawns"],
            each["copies"],
            each["calls"],
            each["alone"],
        )
        for name in names
        if (each := journal.get("test", name)) and not journal.get("left out", name)
    ]


def _measure(slot: WorkerSlot, journal: Journal, name: str, memory: int, *, emulates_cuda: bool) -> None:
    def run(*, record: bool = False) -> RunTestAnswer:
        return slot.ask(RunTest(name, record=record), None, _BASELINE_SECONDS, memory)

    runs = [first := run(record=True)]
    if first.get("wants_cuda"):
        raise WantsCuda(name)
    if emulates_cuda and (first["outcome"] in ("unviable", "crashed") or first.get("needs_gpu")):
        # The test was written for a GPU, and the emulation or the interpreter may be what fails.
        journal.put("failure", name, first["detail"])
        journal.put("left out", name, NEEDS_GPU)
        slot.replace()
        return
    if first["outcome"] != "passed" and first.get("needs_interpreter"):
        journal.put("needs interpreter", name, True)
        journal.put("failure", name, first.get("detail"))
        journal.put("left out", name, _REASONS.get(first["outcome"], FAILING))
        return
    if first["outcome"] == "passed":
        if not _note_reach(journal, name, first):
            return
        # Time a second run, since the first was traced and waited for the compiler.
        memory = first["memory"]
        runs.append(run())
    if runs[-1]["outcome"] in _REASONS:
        journal.put("left out", name, _REASONS[runs[-1]["outcome"]])
        return
    # A test that launches nothing on its second run has cached a result from its first.
    has_kept = first.get("launches") and not runs[-1].get("launches")
    alone = runs[-1]["outcome"] != "passed" or has_kept or first["copies"]
    if alone:
        before, runs = runs, []
        for number in range(_RUNS_ALONE):
            slot.replace()
            runs.append(run(record=not number))
        slot.replace()
        if others := [each for each in runs if each["outcome"] != "passed"]:
            passes = any(each["outcome"] == "passed" for each in (*before, *runs))
            journal.put("failure", name, others[0].get("detail"))
            journal.put("left out", name, _REASONS.get(others[0]["outcome"], FLAKY if passes else FAILING))
            return
        if not _note_reach(journal, name, runs[0]):
            return
    # This test was not used in any earlier audit, and may kill that audit's survivors. So they are run again.
    for mutant, trial in journal.all("trial").items():
        if not (trial["tests"] or trial.get("outdated")):
            journal.put("search", mutant, None)
            journal.put("trial", mutant, trial | {"outdated": True})
    journal.put("test", name, runs[0] | {"seconds": runs[-1]["seconds"], "alone": bool(alone)})
    journal.put("left out", name, None)


def _note_reach(journal: Journal, name: str, recorded: RunTestAnswer) -> bool:
    """Record a passing test's imports, and return whether the test runs any mutated code.

    A test that runs none is marked as left out.
    """
    for module in recorded.pop("imports"):
        if not journal.get("import", module):
            journal.put("import", module, True)
    if recorded["spawns"] or recorded["copies"] or Reach.of(recorded).everything:
        return True
    journal.put("left out", name, ELSEWHERE)
    return False
