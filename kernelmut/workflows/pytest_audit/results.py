"""What an audit of a test suite finds. The fields are the keys of `--json`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from kernelmut.errors import InputError, match_name
from kernelmut.support.words import some_of

CLASSES = ("unviable", "equivalent", "unreached", "killed", "witnessed", "unwitnessed", "not-run")


@dataclass(frozen=True)
class CallWitness:
    """A varied call on which a surviving mutant is wrong."""

    call: str
    exposure: str
    """`values`, `gradient` or `crash`."""
    evidence: str
    """`differs from the original`, which proves no fault, or `differs from the reference`."""
    detail: str
    error: float | None = None
    """The L2 error of the wrong tensor, relative to the expected one and capped at 1. A crash has 1."""
    wrong_share: float | None = None
    """The share of that tensor's elements that are wrong."""


@dataclass(frozen=True)
class EditResult:
    """One mutant of an audited suite: its diff, its class, and the test or the call that exposes it."""

    id: str
    rule: str
    family: str
    file: str
    function: str
    line: int
    before: str
    after: str
    status: str
    reached: bool
    """Whether some test may run the edited line.

    A test counts as running every line if it imports the code in a subprocess, or if `torch.compile` copies a
    kernel during it.
    """
    killed_by: str | None = None
    detail: str | None = None
    """How the killing test failed, or why the mutant does not compile."""
    probes: int = 0
    """How many varied calls the mutant ran with all of their results compared."""
    witness: CallWitness | None = None

    @property
    def is_unsearched(self) -> bool:
        """Whether the mutant survives, and no varied call could tell if it is a fault."""
        return self.status == "unreached" or (self.status == "unwitnessed" and not self.probes)

    @property
    def is_unjudged(self) -> bool:
        """Whether the mutant may yet count for or against the tests, and so widens the score's range."""
        return self.status == "not-run" or self.is_unsearched


@dataclass(frozen=True)
class FamilyRate:
    """How many of one family's or one file's scored mutants the tests kill."""

    scored: int
    detected: int


@dataclass(frozen=True)
class FairSample:
    """The score of a stopped audit on the mutants up to the last that it started.

    Their order is random within the files that are audited together. A kill is finished sooner than a
    survivor, so `detected / scored` is too high while `not_run` is above 0. Use `bounds`.
    """

    mutants: int
    scored: int
    detected: int
    not_run: int = 0
    """Its mutants that have no verdict yet, and its survivors that were not searched."""
    bounds: tuple[float, float] | None = None
    """Its detection if all of those are missed, and if all are killed."""


@dataclass(frozen=True)
class HarmlessResults:
    """How the harmless rewrites fared in the tests and in the search."""

    tried: int
    witnessed: int
    edits: list[EditResult]


@dataclass(frozen=True)
class RejectedRewrite:
    """A harmless rewrite, and the test that wrongly fails on it."""

    id: str
    test: str


@dataclass(frozen=True)
class TestCounts:
    """How many tests were collected and used, and which were left out."""

    collected: int = 0
    used: int = 0
    seconds: float = 0.0
    """The time of the used tests, run one after another with their kernels compiled."""
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """The tests that were left out, by reason."""


@dataclass(frozen=True)
class FastTier:
    """The fastest subset of tests that keeps every kill. Other tests may catch bugs that no rule imitates."""

    tests: list[str]
    seconds: float
    optimal: bool


@dataclass(frozen=True)
class PytestAudit:
    """The result of `audit --pytest`."""

    file: str
    """The audited files and folders as they were named, with spaces between them."""
    pytest: str
    device: str | None
    """The device's name. None if nothing had to run."""
    versions: dict[str, str]
    seconds: float
    stopped: str | None
    """Why the audit is incomplete, if it is."""
    mutants: int
    funnel: dict[str, int]
    scored: int
    """The killed mutants, and the survivors that have a witness."""
    detected: int
    detection: float | None
    """`detected / scored`. It overstates a stopped audit, whose survivors finish last, so use `bounds`."""
    not_run: int
    """Mutants with no verdict, and survivors that were not searched."""
    unsearched: list[str] = field(default_factory=list, kw_only=True)
    """The ids of the survivors that were not searched."""
    bounds: tuple[float, float] | None
    """The detection if every mutant counted in `not_run` is missed, and if every one is killed."""
    families: dict[str, FamilyRate]
    harmless: HarmlessResults
    false_rejections: list[RejectedRewrite]
    original_differs: list[str]
    """Calls on which the unmutated code is far from the reference."""
    tests: TestCounts
    fast_tier: FastTier
    edits: list[EditResult]
    files: dict[str, FamilyRate] = field(default_factory=dict)
    """The score of each file that has mutants."""
    emulates_cuda: bool = False
    """Whether the suite asks for CUDA, and ran on the interpreter with that emulated."""
    held_fixed: list[str] = field(default_factory=list)
    """The integer tensors of unknown role, which varied calls kept as they were, with the sizes they fix."""
    reused: int = 0
    """How many mutants' test results were taken from an earlier audit."""
    why_not_reused: str | None = None
    """Why the results of an earlier audit with these arguments were dropped, if they were."""
    passes_cpu_tensors: bool = False
    """Whether the suite gives its kernels CPU tensors, and so ran on the interpreter instead of the GPU."""
    fair_sample: FairSample | None = None
    """Set if the audit is incomplete."""

    def edit_named(self, name: str) -> EditResult:
        """The mutant or harmless rewrite with this id, or with an id that starts so."""
        edits = {each.id: each for each in (*self.edits, *self.harmless.edits)}
        matches = [known for known in edits if known.startswith(name.casefold())]
        if len(matches) > 1:
            raise InputError(f"'{name}' names {len(matches)} mutants: {some_of(matches)}")
        return edits[matches[0] if matches else match_name("mutant", name, edits)]


def bounds_of(edits: Iterable[EditResult]) -> tuple[float, float] | None:
    """The detection of these mutants if every unjudged one is missed, and if every one is killed."""
    counts = Counter("unjudged" if each.is_unjudged else each.status for each in edits)
    killed, unjudged = counts["killed"], counts["unjudged"]
    most = killed + unjudged + counts["witnessed"]
    return (killed / most, (killed + unjudged) / most) if most else None


def by_line(survivors: Iterable[EditResult]) -> list[list[EditResult]]:
    """Group survivors by line. The most wrong come first, among the lines and within each."""

    def rank(edit: EditResult) -> tuple[object, ...]:
        error, share = (edit.witness.error, edit.witness.wrong_share) if edit.witness else (0, 0)
        return -(error or 0), -(share or 0), not edit.reached, edit.file, edit.line

    lines = defaultdict(list)
    for each in sorted(survivors, key=rank):
        lines[each.file, each.line].append(each)
    return list(lines.values())
