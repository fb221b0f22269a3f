"""A program whose code is in a user's own files: a copy of each file, and for a mutant, one edited copy."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kernelmut.mutation.edit import Edit
from kernelmut.spec.targets.project_code import EntryPoint, ProjectCode
from kernelmut.substrate import Substrate
from kernelmut.support import hashing, syntax
from kernelmut.support.files import write_atomically
from kernelmut.support.user_files import read_cuda

SUFFIX = ".project"


class ProjectProgram(NamedTuple):
    """The files that make up one program of a user's project, and the one that a mutant changes."""

    substrate: Substrate
    launcher: EntryPoint
    reference: EntryPoint | None
    copies: Mapping[Path, Path]
    changed: Mapping[Path, Path]
    """Maps the edited file's original path to its mutated copy. `copies` maps each path to a plain copy."""
    asks_for_cuda: bool
    registers_operators: bool

    @classmethod
    def of(
        cls, code: ProjectCode, substrate: Substrate, edit: Edit | None, scratch: Path
    ) -> "ProjectProgram":
        def copy(source: str) -> Path:
            path = scratch / f"source_{hashing.key(source):015x}.py"
            if not path.exists():
                write_atomically(path, syntax.encode_source(source))
            return path

        copies = {path: copy(source) for path, source in code.sources.items()}
        changed = {}
        if edit and (file := Path(edit.file)) in code.sources:
            changed[file] = copy(edit.apply(code.sources[file]))
        elif edit:
            changed[file] = scratch / f"source_{edit.id}_{hashing.key(edit.file):015x}{file.suffix}"
            write_atomically(changed[file], edit.apply(read_cuda(file)).encode())
        registers = any(word in text for text in code.sources.values() for word in ("custom_op", "triton_op"))
        return cls(substrate, code.launcher, code.reference, copies, changed, code.asks_for_cuda, registers)

    def write(self, scratch: Path, key: int) -> Path:
        path = scratch / f"program_{key:015x}{SUFFIX}"
        write_atomically(path, pickle.dumps(self))
        return path

    @classmethod
    def read(cls, path: Path) -> "ProjectProgram":
        """Unpickle a program. The file must be one that this run wrote to its scratch folder."""
        program: ProjectProgram = pickle.loads(path.read_bytes())
        return program
