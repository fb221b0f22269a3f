"""What an audit's results depend on outside its own arguments, and whether any of that has changed.

The suite's processes log the files that Python reads. Reads by native code cannot be logged, so the data
files in the project's folder count as dependencies too. So do the environment variables.
"""

import contextlib
import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelmut.runtime.triton_settings import compile_cache
from kernelmut.support import hashing
from kernelmut.support.files import write_atomically
from kernelmut.support.user_files import read_json
from kernelmut.workflows.pytest_audit.journal import Entry, Journal
from kernelmut.workflows.pytest_audit.messages import READS
from kernelmut.workflows.pytest_audit.saved import WITNESS_FILE, is_audits_own

_LARGEST_HASHED = 2**20
"""The largest file whose contents are hashed. A larger one is compared by size and modification time."""
_MOST_NEARBY = 20_000
_NO_DATA = (".py", ".pyc", ".md", ".rst", ".log", ".html", ".xml", ".sarif")
"""The suffixes of files that native code is assumed not to read. If Python reads one, that is logged."""
_VOLATILE = re.compile(r"^/(proc|sys|dev)(/|$)|/__pycache__(/|$)|/torchinductor_")
_OF_THE_SHELL = ("_", "OLDPWD", "PWD", "SHLVL", "PYTEST_CURRENT_TEST")
_OF_THE_JOB = re.compile(r"(SSH|SLURM|GITHUB|RUNNER|ACTIONS|CI|TMUX)_.*|.*SESSION_ID|TMUX|HOSTNAME")
"""The variables that differ in every login or job. They count only if the project's code names them."""
_ABSENT, _UNSETTLED = "absent", "it changed while the audit ran"


class SuiteDependencies:
    """The files and environment variables that one audit's suite reads.

    Create this before the suite's first process starts.
    """

    def __init__(self, scratch: Path, folder: Path) -> None:
        self._log, self._read_bytes, self._start = scratch / READS, 0, time.time_ns()
        self._ours = {os.path.realpath(each) for each in (scratch, compile_cache())}
        self._ours |= {str(scratch), str(compile_cache())}
        self._inside = os.path.realpath(folder).rstrip("/") + "/"
        write_atomically(self._log, b"")
        self._waiting: list[tuple[str, str]] = []
        self._known: set[tuple[str, str]] = set()
        self._written: set[str] = set()

    def attach(self, journal: Journal, project: Iterable[str], import_path: Iterable[str]) -> str | None:
        """Empty the journal if its results may be stale, and from now on record the suite's reads in it.

        Returns why the journal was emptied, or None if it was kept.
        """
        if reason := _why_stale(journal):
            journal.clear()
        journal.put("environment", "", _environment())
        self._known = {(kind, name) for kind, name, _ in _recorded(journal)}
        self._waiting += [("modules", os.path.abspath(each)) for each in import_path]  # noqa: PTH100
        self._waiting += self._nearby(project)
        journal.precede_with(self._new_entries)
        return reason

    def _new_entries(self) -> Iterator[Entry]:
        uses, self._waiting = [*self._waiting, *self._newly_logged()], []
        self._written |= {name for kind, name in uses if kind == "written"}
        self._ours |= {name for kind, name in uses if kind == "temporary"}
        if not self._read_bytes:
            uses.append(("unseen", "has a Python that skips `sitecustomize`"))
        found = []
        for kind, name in uses:
            if (kind, name) in self._known or (kind != "unseen" and self._is_own(name)):
                continue
            self._known.add((kind, name))
            is_settled = kind not in ("file", "present") or name in self._written or not self._is_recent(name)
            state = _ABSENT if kind == "absent" else _state(kind, name) if is_settled else _UNSETTLED
            found.append((kind, name, state))
        if found:
            yield "dependencies", hashing.digest(found)[:16], found

    def _newly_logged(self) -> Iterator[tuple[str, str]]:
        with self._log.open("rb") as log:
            log.seek(self._read_bytes)
            whole_lines = b"".join(log.read().rpartition(b"\n")[:2])
        self._read_bytes += len(whole_lines)
        for line in whole_lines.splitlines():
            kind, name = json.loads(line)
            # The suite imports our package through a link in the temporary folder.
            yield kind, os.path.realpath(name) if name.startswith(str(self._log.parent)) else name

    def _is_own(self, name: str) -> bool:
        """Whether the audit, the system or the suite itself decides what is at this path."""
        places, inside = {name, *map(str, Path(name).parents)}, self._inside
        # The audit's folder may also hold the project, as with `--out .`.
        is_result = name.startswith(inside) and is_audits_own(name.removeprefix(inside).partition("/")[0])
        return bool(is_result or _VOLATILE.search(name) or places & self._ours)

    def _is_recent(self, name: str) -> bool:
        """Whether a file has changed since the audit began, and so perhaps since it was read."""
        with contextlib.suppress(OSError):
            status = Path(name).stat()
            return stat.S_ISREG(status.st_mode) and status.st_ctime_ns > self._start
        return False

    def _nearby(self, folders: Iterable[str]) -> list[tuple[str, str]]:
        """The files that native code may read, but not this command's own output."""
        outputs = {os.path.realpath(f"/proc/self/fd/{stream}") for stream in (1, 2)}
        found, seen = list[tuple[str, str]](), 0
        for top in set(folders):
            for folder, below, files in os.walk(top):
                if "pyvenv.cfg" in files or "conda-meta" in below or self._is_own(folder):
                    below.clear()
                    continue
                if (seen := seen + len(files) + 1) > _MOST_NEARBY:
                    return [*found, ("unseen", f"lies in {top}, which has too many files to compare")]
                below[:] = [each for each in below if not each.startswith(".")]
                for path in (Path(folder, each) for each in files if not each.startswith(".")):
                    # An empty file is probably one that a shell or `tee` has just made for our output.
                    with contextlib.suppress(OSError):
                        if path.suffix not in _NO_DATA and path.stat().st_size and str(path) not in outputs:
                            found.append(("present", str(path)))
        return found


def edited_since(folder: Path) -> str | None:
    """A project file that has been edited since the last audit into `folder` read it, or None."""
    witnesses = folder / WITNESS_FILE
    name = read_json(witnesses).get("journal") if witnesses.is_file() else None
    recorded = list(_recorded(Journal(folder / Path(name).name))) if name else []
    written = {file for kind, file, _ in recorded if kind == "written"}
    project = ((file, state) for kind, file, state in recorded if kind == "file" and _is_of_project(file))
    changed = (file for file, state in project if _state("file", file) not in (state, _ABSENT))
    return next((file for file in changed if file not in written), None)


def _is_of_project(file: str) -> bool:
    return "/lib/python" not in file


def _why_stale(journal: Journal) -> str | None:
    recorded = list(_recorded(journal))
    if not recorded:
        return None
    written = {name for kind, name, _ in recorded if kind == "written"}
    for kind, name, state in recorded:
        # An unfinished audit is resumed anyway. Otherwise one with a time limit could never finish.
        if kind == "unseen" and journal.get("finished", ""):
            return f"the suite {name}, so not all that it reads is known"
        # A file that the suite writes, such as a cache of tuning results, changes in every run.
        is_own = name in written and (kind == "present" or not journal.get("finished", ""))
        if not is_own and _state(kind, name) != state:
            return f"{name} has changed"
    before, now = journal.get("environment", "") or {}, _environment()
    project = [name for kind, name, _ in recorded if kind == "file" and _is_of_project(name)]
    for variable in sorted(name for name in before | now if before.get(name) != now.get(name)):
        if not _OF_THE_JOB.fullmatch(variable) or any(_names(file, variable) for file in project):
            return f"the environment variable {variable} has changed"
    return None


def _recorded(journal: Journal) -> Iterator[tuple[str, str, str | None]]:
    return (tuple(each) for batch in journal.all("dependencies").values() for each in batch)


def _environment() -> dict[str, str]:
    """The environment variables, with their values hashed because those may be secrets."""
    return {
        name: hashing.digest(name, value)[:16]
        for name, value in os.environ.items()
        if name not in _OF_THE_SHELL
    }


def _names(file: str, variable: str) -> bool:
    with contextlib.suppress(OSError):
        return file.endswith(".py") and variable.encode() in Path(file).read_bytes()
    return False


def _state(kind: str, name: str) -> str | None:
    """The current state of a logged file or folder, such as its hash.

    `worker/read_log.py` lists the kinds.
    """
    if kind in ("written", "unseen"):
        return None
    path = Path(name)
    try:
        if kind in ("listing", "modules"):
            entries = (each for each in path.iterdir() if kind == "listing" or _is_importable(each))
            return hashing.digest(sorted(each.name for each in entries))[:16]
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            return "no regular file"
        if status.st_size > _LARGEST_HASHED:
            return f"{status.st_size} bytes at {status.st_mtime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    except OSError:
        return _ABSENT


def _is_importable(path: Path) -> bool:
    """Whether a path is a module, a folder of modules, or the record of an installed package."""
    if path.suffix in (".py", ".so", ".pth", ".dist-info", ".egg-info"):
        return True
    return path.name.isidentifier() and path.is_dir() and any(path.glob("*.py"))
