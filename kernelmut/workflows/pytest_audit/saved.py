"""The files that an audit of a test suite leaves in its folder."""

import re
from collections.abc import Sequence
from pathlib import Path

from kernelmut.errors import IncompleteError
from kernelmut.support.stored import FileFormat, Stored
from kernelmut.workflows.pytest_audit.messages import ReferenceImport, SearchRecord
from kernelmut.workflows.pytest_audit.results import PytestAudit

RESULT_FOLDER = Path(".kernelmut-pytest")
RESULT_FILE, WITNESS_FILE = "pytest-audit.json", "witnesses.json"
UNFINISHED_FILE = "unfinished"
"""A marker file. While it exists, the result and witness files come from an audit before the latest."""
LOG_FILE = "audit.log"
EXPECTED_FOLDER, BINARIES_FOLDER = ".kernelmut-expected", ".kernelmut-binaries"
"""The folders that an audit deletes or fills. They lie in one that the user names, and may share."""


class StoredRerun(Stored):
    """What it takes to make the same mutants again, and to run other tests on them."""

    paths: list[str]
    rules: list[str]
    families: list[str]
    python: str
    workers: int | None = None


class StoredWitnesses(Stored):
    """The contents of `WITNESS_FILE`."""

    file: str
    """The first audited file. Only a call that lacks its `folder` needs this."""
    reference: ReferenceImport | None
    witnesses: dict[str, SearchRecord]
    """The witness of each survivor that has one, by its id."""
    journal: str | None = None
    """The name of the journal that the results came from."""
    emulates_cuda: bool = False
    rerun: StoredRerun | None = None
    test_files: Sequence[str] = ()
    """The real paths of the files whose tests the audit used."""


AUDIT_FORMAT = FileFormat("the result of `audit --pytest`", PytestAudit, advice="Run that again")
WITNESS_FORMAT = FileFormat("a file of witnesses", StoredWitnesses, advice="Run `audit --pytest` again")


def is_audits_own(name: str) -> bool:
    """Whether an audit writes the entry of its folder that has this name."""
    is_journal = bool(re.fullmatch(r"[0-9a-f]{16}\.jsonl", name))
    return is_journal or name in (
        RESULT_FILE,
        WITNESS_FILE,
        UNFINISHED_FILE,
        LOG_FILE,
        EXPECTED_FOLDER,
        BINARIES_FOLDER,
    )


def read_audit(path: Path) -> PytestAudit:
    """Read a `RESULT_FILE`, unless a later audit into its folder has not finished."""
    if path.with_name(UNFINISHED_FILE).exists():
        raise IncompleteError(
            f"the last audit into {path.parent} has failed or is still running,"
            " and the results there are older: run `audit --pytest` again"
        )
    return AUDIT_FORMAT.read(path)
