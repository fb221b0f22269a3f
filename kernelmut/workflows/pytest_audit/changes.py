"""The lines of a file that differ from a git revision."""

import difflib
import subprocess
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.support import syntax


def changed_lines(file: Path, revision: str) -> frozenset[int]:
    """The lines changed since this branch diverged from `revision`, and the lines beside each deletion."""
    file = file.resolve()
    commit = _git(file, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    if commit is None:
        known = _git(file, "rev-parse", "--git-dir") is not None
        raise InputError(
            f"git knows no revision '{revision}'" if known else f"{file} is in no git repository"
        )
    # A shallow clone may not hold the common ancestor.
    base = _git(file, "merge-base", commit.strip(), "HEAD") or commit
    before = (_git(file, "show", f"{base.strip()}:./{file.name}") or "").split("\n")
    after = syntax.read_source(file).split("\n")
    lines: set[int] = set()
    for change, _, _, start, end in difflib.SequenceMatcher(
        None, before, after, autojunk=False
    ).get_opcodes():
        if change != "equal":
            lines.update(range(start + 1, end + 1) if end > start else (start, start + 1))
    return frozenset(lines)


def _git(file: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=file.parent, capture_output=True, encoding="utf-8-sig", errors="replace"
        )
    except OSError as error:
        raise InputError(f"--changed-since needs git: {error.strerror}") from error
    return None if done.returncode else done.stdout
