"""Run the suite on the unmutated code: which tests pass, what each reaches, and what it costs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelmut.suite_audit.crew import Bench, Crew
from kernelmut.suite_audit.inside import Message
from kernelmut.suite_audit.journal import Journal
from kernelmut.suite_audit.sites import Reach, Site

FAILING, FLAKY, XFAIL, SKIPPED, ELSEWHERE, NO_MEMORY = (
    "failing",
    "flaky",
    "xfail",
    "skipped",
    "elsewhere",
    "out-of-memory",
)
_BASELINE_SECONDS = 1800.0
_UNKNOWN_TESTS_AT_ONCE = 6
_REASONS = {"xfail": XFAIL, "skipped": SKIPPED, "no-memory": NO_MEMORY}


@dataclass(frozen=True)
class SuiteTest:
    id: str
    seconds: float
    memory: int
    reach: Reach
    spawns: bool
    """A process that it starts imports the mutated code, and what runs there is not known."""
    calls: Sequence[Message]

    @property
    def function(self) -> str:
        """The cases of one parametrised test share it."""
        return self.id.partition("[")[0]

    def reaches(self, site: Site) -> bool:
        return self.spawns or self.reach.holds(site)


def run_baseline(crew: Crew, journal: Journal, names: Sequence[str], advance: Callable[[], None]) -> None:
    def measure(bench: Bench, name: str) -> None:
        if not journal.get("test", name) and journal.get("left out", name) in (None, FAILING, NO_MEMORY):
            _measure(bench, journal, name, crew.memory.budget // _UNKNOWN_TESTS_AT_ONCE)
        advance()

    # Neighbours share binaries, so workers that took them in order would all compile the same one.
    stride = len(crew.benches)
    step = -(-len(names) // stride)
    crew.map(measure, [name for start in range(step) for name in names[start::step]])


def usable_tests(journal: Journal, names: Sequence[str]) -> list[SuiteTest]:
    return [
        SuiteTest(name, each["seconds"], each["memory"], Reach.of(each), each["spawns"], each["calls"])
        for name in names
        if (each := journal.get("test", name)) and not journal.get("left out", name)
    ]


def _measure(bench: Bench, journal: Journal, name: str, memory: int) -> None:
    first = last = bench.ask("test", None, _BASELINE_SECONDS, memory, test=name, record=True)
    if first["outcome"] == "passed":
        journal.depend_on(first.pop("project"))
        for module in first.pop("imports"):
            if not journal.get("import", module):
                journal.put("import", module, True)
        if not (first["spawns"] or Reach.of(first).everything):
            journal.put("left out", name, ELSEWHERE)
            return
        # The first run was traced, and waited for the compiler.
        last = bench.ask("test", None, _BASELINE_SECONDS, first["memory"], test=name)
        if last["outcome"] == "passed":
            journal.put("test", name, first | {"seconds": last["seconds"]})
            journal.put("left out", name, None)
            return
    if last["outcome"] in _REASONS:
        journal.put("left out", name, _REASONS[last["outcome"]])
        return
    journal.put("failure", name, last["detail"])
    bench.replace()
    passes = first["outcome"] == "passed" or any(
        bench.ask("test", None, _BASELINE_SECONDS, memory, test=name)["outcome"] == "passed" for _ in range(2)
    )
    bench.replace()
    journal.put("left out", name, FLAKY if passes else FAILING)
