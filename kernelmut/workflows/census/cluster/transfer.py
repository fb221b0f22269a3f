"""Sources and matrices as bytes, since nodes share no file system."""

import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from kernelmut.matrix.rows import TABLES, Origin, ProbeRow, ProblemRow
from kernelmut.matrix.store import open_for_writing, read_environment, read_table
from kernelmut.spec.targets.dependencies import Dependencies
from kernelmut.spec.targets.target import BUNDLED_PREFIX, Target
from kernelmut.support import syntax

Files = Mapping[str, bytes]
"""Contents by relative path."""


class SourceBundle(NamedTuple):
    """The targets of a run, in a form that any node can resolve."""

    bundled: list[str]
    substrate_files: list[str]
    files: Files

    def unpack(self, folder: Path) -> list[str]:
        """Write the files under `folder`, and return the targets' names, with files by their new paths."""
        write_files(self.files, folder)
        return [*self.bundled, *(str(folder / name) for name in self.substrate_files)]


def pack_sources(targets: Sequence[Target]) -> SourceBundle:
    """Bundle the targets' files for other nodes, with the modules beside them that they import."""
    bundled = [target.id for target in targets if target.location.startswith(BUNDLED_PREFIX)]
    sources = {target.path: target.source for target in targets if target.id not in bundled}
    substrate_files, files = [], {}
    for number, (path, source) in enumerate(sources.items()):
        for module in syntax.local_imports(syntax.parse(source, str(path)).body, path):
            files[f"{number}/{module.relative_to(path.parent)}"] = module.read_bytes()
        substrate_files.append(f"{number}/{path.name}")
        # Send the source that the plan was made from, even if the file has been edited since.
        files[substrate_files[-1]] = syntax.encode_source(source)
    return SourceBundle(bundled, substrate_files, files)


def pack_problems(folder: Path, problems: Collection[str]) -> Files:
    """The files of a matrix that holds only the current rows of these problems."""
    latest = {row["id"]: ProblemRow(**row) for row in read_table(folder, ProblemRow).to_pylist()}
    rows = [latest[problem] for problem in problems]
    probes = read_table(folder, ProbeRow)
    own = pc.is_in(probes["problem"], value_set=pa.array([row.key for row in rows], pa.int64()))
    directed = probes.filter(pc.and_(own, pc.equal(probes["origin"], Origin.DIRECTED.value)))["key"]
    keys = [key for row in rows for key in (*row.mutants, *row.probes)]
    current = pa.array(keys + directed.to_pylist(), pa.int64())
    with tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch:
        with open_for_writing(Path(scratch), read_environment(folder)) as writer:
            for record in TABLES:
                owner = next((name for name in ("mutant", "probe", "key") if name in record._fields), None)
                if owner and record is not ProblemRow:
                    table = read_table(folder, record)
                    writer.add_table(record, table.filter(pc.is_in(table[owner], value_set=current)))
            writer.add(rows)
        Dependencies.read(folder).versions_alone().write(Path(scratch))
        return read_files(Path(scratch))


def read_files(folder: Path) -> Files:
    """Every file under a folder, by relative path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_files(files: Files, folder: Path) -> None:
    """Write files from `read_files` under a folder."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
