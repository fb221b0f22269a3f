"""Repair a damaged matrix. Lost results count as not run until a later run measures them again."""

import datetime
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from kernelmut.matrix.columns import to_rows
from kernelmut.matrix.damage import DamagedMatrix
from kernelmut.matrix.rows import (
    TABLES,
    CellRow,
    Environment,
    GateRow,
    MutantRow,
    Origin,
    ProbeRow,
    ProblemRow,
    ProgramKind,
    Row,
    SearchRow,
)
from kernelmut.matrix.store import (
    MANIFEST,
    check_writable,
    manifest_copy,
    open_for_writing,
    read_environment,
    read_file,
    table_files,
    to_arrow,
    write_manifest,
)
from kernelmut.matrix.tables import Matrix
from kernelmut.support.files import replace_atomically, sole_writer, writing

_SET_ASIDE = "set-aside"
_Files = dict[type[Row], dict[Path, pa.Table]]


@dataclass
class Repair:
    """The result of `mend`: which files were unreadable, and where their copies were kept."""

    was_damaged: bool = False
    unreadable: list[str] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)
    """The problems that were dropped because their original or their pool was lost.

    Their remaining results are used again once the problem is rerun.
    """
    set_aside: str | None = None
    """The folder that holds an unchanged copy of each file that the repair removed or rewrote."""


def prepare_for_run(folder: Path) -> None:
    """Raise if `folder` cannot hold a matrix. If it holds a damaged matrix, repair that."""
    try:
        check_writable(folder)
        if (folder / MANIFEST).exists():
            Matrix(folder).require_whole()
    except DamagedMatrix:
        repair_matrix(folder)
        logging.getLogger(__name__).warning(
            "kernelmut: %r was damaged, and is mended. What it lost counts as not run until it is run again",
            str(folder),
        )


def repair_matrix(folder: Path) -> Repair:
    """Remove a matrix's unreadable files and the rows that depend on them.

    The matrix stays marked as damaged until the last step, so an interrupted repair can be run again.
    """
    if _is_whole(folder):
        return Repair()
    aside = folder / _SET_ASIDE / f"{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S.%f}"
    repair = Repair(was_damaged=True)

    def keep_copy(path: Path) -> None:
        with writing(aside):
            replace_atomically(aside / path.relative_to(folder), path.read_bytes())
        repair.set_aside = str(aside)

    with sole_writer(folder):
        if environment := _lost_environment(folder):
            repair.unreadable.append(str(folder / MANIFEST))
            if (folder / MANIFEST).exists():
                keep_copy(folder / MANIFEST)
            write_manifest(folder, environment, runs=0)

    with open_for_writing(folder, read_environment(folder)) as writer:
        files, unreadable = _read_what_is_sound(folder)
        listed = set(_whole(files, ProblemRow)["id"].to_pylist())
        for record, path, table in list(_without_loose_ends(files)):
            if table != files[record][path]:
                keep_copy(path)
                writer.rewrite(path, table)
                files[record][path] = table
        for path in unreadable:
            keep_copy(path)
            with writing(path):
                path.unlink()
        writer.log("kernelmut mend", sum(len(table) for own in files.values() for table in own.values()))
    repair.unreadable += map(str, unreadable)
    repair.unlisted = sorted(listed - set(_whole(files, ProblemRow)["id"].to_pylist()))
    return repair


def _is_whole(folder: Path) -> bool:
    try:
        Matrix(folder).require_whole()
    except DamagedMatrix:
        return False
    return True


def _lost_environment(folder: Path) -> Environment | None:
    try:
        read_environment(folder)
    except DamagedMatrix:
        return manifest_copy(folder)
    return None


def _read_what_is_sound(folder: Path) -> tuple[_Files, list[Path]]:
    files: _Files = {record: {} for record in TABLES}
    unreadable = []
    for record in TABLES:
        for path in table_files(folder, record):
            try:
                files[record][path] = read_file(path, record)
            except DamagedMatrix:
                unreadable.append(path)
    return files, unreadable


def _whole(files: _Files, record: type[Row]) -> pa.Table:
    return pa.concat_tables([to_arrow(record, []), *files[record].values()])


def _without_loose_ends(files: _Files) -> Iterator[tuple[type[Row], Path, pa.Table]]:
    """Yield the contents of each search, cell and problem file, without the rows that depend on lost rows.

    If those rows stayed, a later run would take the work as done and never measure what was lost.
    """
    # A probe's validity is checked only when its first cell runs. So if its `GateRow` is lost, its cells must
    # go too, or the check would never run again.
    gated = pc.field("probe").isin(pc.unique(_whole(files, GateRow)["probe"]))
    known = pc.field("probe").isin(pc.unique(_whole(files, ProbeRow)["key"]))
    cells = _whole(files, CellRow).select(["mutant", "probe"])
    intact = {*pc.unique(cells["mutant"]).to_pylist()}
    intact -= {*pc.unique(cells.filter(~(gated & known))["mutant"]).to_pylist()}
    found = cells.filter(pc.field("probe").isin(pc.unique(_whole(files, SearchRow)["found"])))
    shown = set(zip(found["mutant"].to_pylist(), found["probe"].to_pylist(), strict=True))

    for path, table in files[SearchRow].items():
        searches = [
            row
            for row in to_rows(SearchRow, table)
            if row.mutant in intact and (row.found is None or (row.mutant, row.found) in shown)
        ]
        yield SearchRow, path, to_arrow(SearchRow, searches)
    for path, table in files[CellRow].items():
        yield CellRow, path, table.filter(gated)
    yield from _problems_with_what_is_left(files)


def _problems_with_what_is_left(files: _Files) -> Iterator[tuple[type[Row], Path, pa.Table]]:
    kinds = {row.key: row.kind for row in to_rows(MutantRow, _whole(files, MutantRow))}
    origins = {row.key: row.origin for row in to_rows(ProbeRow, _whole(files, ProbeRow))}
    latest = {row.id: row for row in to_rows(ProblemRow, _whole(files, ProblemRow))}
    usable = {
        name
        for name, row in latest.items()
        if ProgramKind.ORIGINAL in map(kinds.get, row.mutants) and Origin.POOL in map(origins.get, row.probes)
    }
    for path, table in files[ProblemRow].items():
        rows = [
            row._replace(
                mutants=[key for key in row.mutants if key in kinds],
                probes=[key for key in row.probes if key in origins],
            )
            for row in to_rows(ProblemRow, table)
            if row.id in usable
        ]
        yield ProblemRow, path, to_arrow(ProblemRow, rows)
