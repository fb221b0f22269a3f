"""What an audit of a test suite finds. The fields are the keys of `--json`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelmut.errors import InputError
from kernelmut.user_files import read_json

RESULT_FOLDER = Path(".kernelmut-pytest")
RESULT_FILE, WITNESS_FILE = "pytest-audit.json", "witnesses.json"
CLASSES = ("unviable", "equivalent", "unreached", "killed", "witnessed", "unwitnessed", "not-run")
_FORMAT_VERSION = 1


def read_saved(path: Path) -> Any:
    """`RESULT_FILE` or `WITNESS_FILE`. Those of format 1 do not name it."""
    data = read_json(path)
    version = data.get("format_version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > _FORMAT_VERSION:
        raise InputError(f"{path} has format {version}, newer than this kernelmut reads")
    return data


@dataclass(frozen=True)
class Witness:
    call: str
    exposure: str
    """`values`, `gradient` or `crash`."""
    evidence: str
    """`differs from the original`, which proves no fault, or `differs from the reference`."""
    detail: str


@dataclass(frozen=True)
class Verdict:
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
    """Some test runs its line."""
    killed_by: str | None = None
    detail: str | None = None
    """How that test failed, or why the mutant does not compile."""
    probes: int = 0
    """The varied calls that it met."""
    witness: Witness | None = None


@dataclass(frozen=True)
class Rate:
    scored: int
    detected: int


@dataclass(frozen=True)
class Harmless:
    tried: int
    witnessed: int
    edits: list[Verdict]


@dataclass(frozen=True)
class FalseRejection:
    id: str
    test: str


@dataclass(frozen=True)
class Tests:
    collected: int = 0
    used: int = 0
    seconds: float = 0.0
    """Of those that are used, run one after another with their kernels compiled."""
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """By reason."""


@dataclass(frozen=True)
class FastTier:
    """The fastest tests that keep every kill seen. The others may guard what no rule imitates."""

    tests: list[str]
    seconds: float
    optimal: bool


@dataclass(frozen=True)
class SuiteAudit:
    file: str
    pytest: str
    device: str | None
    """None if nothing had to run."""
    versions: dict[str, str]
    seconds: float
    stopped: str | None
    """Why it is incomplete, if it is."""
    mutants: int
    funnel: dict[str, int]
    scored: int
    """The killed mutants, and the survivors that have a witness."""
    detected: int
    detection: float | None
    not_run: int
    """Mutants with no verdict, and survivors that no varied call could reach."""
    bounds: tuple[float, float] | None
    """The detection if all of those are missed, and if all are killed."""
    families: dict[str, Rate]
    harmless: Harmless
    false_rejections: list[FalseRejection]
    original_differs: list[str]
    """Calls on which the unmutated code is far from the reference."""
    tests: Tests
    fast_tier: FastTier
    edits: list[Verdict]
