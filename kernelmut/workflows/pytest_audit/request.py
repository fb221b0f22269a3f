"""What an audit of a test suite is asked to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.support import syntax
from kernelmut.workflows.pytest_audit.messages import ReferenceImport
from kernelmut.workflows.pytest_audit.selection import EditSelection


@dataclass(frozen=True)
class PytestRequest:
    """What an audit of a test suite is asked to do."""

    paths: Sequence[Path]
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
    likely_killers: Mapping[str, str] = field(default_factory=dict)
    """The name of the test function to try first, by a mutant's id."""

    @property
    def title(self) -> str:
        """The audited files and folders as they were named."""
        return " ".join(map(str, self.paths))


def reference_named(named: str | None) -> ReferenceImport | None:
    """Where to import the reference `file.py:function` from."""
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
