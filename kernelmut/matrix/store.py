"""A matrix on disk: a manifest, and one folder of Parquet files per table.

Each file is written by an atomic rename, after the files that it refers to. So a run that is killed leaves a
consistent matrix.
"""

import contextlib
import datetime
import json
import threading
import time
import types
import typing
from collections.abc import Collection, Iterable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import ConfigDict

from kernelmut.errors import InputError
from kernelmut.matrix.damage import DamagedMatrix
from kernelmut.matrix.last_runs import LAST_RUNS_FILE
from kernelmut.matrix.rows import ADDED_COLUMNS, FORMAT_VERSION, TABLES, Environment, Row, RunRow
from kernelmut.spec.targets.dependencies import DEPENDENCIES_FILE
from kernelmut.support.files import remove_leftovers, replace_atomically, sole_writer, sync_folder, writing
from kernelmut.support.stored import FileFormat, Stored, validated

MANIFEST = "matrix.json"
_MANIFEST_COPY = b"kernelmut"
"""The metadata key under which each Parquet file's footer holds a copy of the manifest."""
_FLUSH_SECONDS = 1.0
_MOST_FILE_BYTES = 12 * 2**20
_NO_MANIFEST = (ValueError, KeyError, TypeError, RecursionError)
_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.string(), bool: pa.bool_()}


def shipped_matrix() -> Path:
    """The folder of the shipped census."""
    return Path(str(resources.files("kernelmut.kill_matrix")))


def _schema_of(record: type[Row]) -> pa.Schema:
    def field(name: str, hint: Any) -> pa.Field:
        optional = isinstance(hint, types.UnionType)
        hint = typing.get_args(hint)[0] if optional else hint
        items = typing.get_args(hint)
        return pa.field(name, pa.list_(_ARROW_TYPES[items[0]]) if items else _ARROW_TYPES[hint], optional)

    return pa.schema(field(name, hint) for name, hint in typing.get_type_hints(record).items())


_SCHEMAS = {record: _schema_of(record) for record in TABLES}


def to_arrow(record: type[Row], rows: list[Any]) -> pa.Table:
    """Records of one table as an Arrow table."""
    schema = _SCHEMAS[record]
    return pa.table(list(zip(*rows, strict=True)), schema=schema) if rows else schema.empty_table()


def read_environment(folder: Path) -> Environment:
    """The device and versions in a matrix's manifest. Raises if the folder is not a matrix."""
    path = folder / MANIFEST
    if not path.is_file():
        if manifest_copy(folder):
            raise DamagedMatrix(folder, f"{folder} has no {MANIFEST}")
        raise InputError(f"{folder} is not a kill matrix: it has no {MANIFEST}")
    try:
        return _environment_in(path.read_bytes(), folder)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except _NO_MANIFEST as error:
        how = f"{path} cannot be read ({error})"
        if manifest_copy(folder):
            raise DamagedMatrix(folder, how) from error
        raise InputError(f"damaged matrix: {how}. Restore it, or run into another folder") from error


class _Manifest(Stored):
    model_config = ConfigDict(strict=True)

    format_version: int
    device: str
    torch: str
    triton: str
    oracle_version: int
    generator_version: int
    runs: object = 0


_MANIFEST_FORMAT = FileFormat("a kill matrix", _Manifest, FORMAT_VERSION)


def _manifest_in(text: bytes, folder: Path) -> _Manifest:
    """Parse a manifest. Raises `ValueError` if it is damaged, and `InputError` if its format is too new."""
    data = json.loads(text)
    if isinstance(data, dict) and type(data.get("format_version")) is int:
        _MANIFEST_FORMAT.version_of(data, folder)
    return validated(_Manifest, data)


def _environment_in(text: bytes, folder: Path) -> Environment:
    stored = _manifest_in(text, folder)
    return Environment(
        stored.device, stored.torch, stored.triton, stored.oracle_version, stored.generator_version
    )


def manifest_copy(folder: Path) -> Environment | None:
    """The environment as the newest Parquet footer records it. None for matrices from before format 4."""
    paths = (path for record in TABLES for path in table_files(folder, record))
    for path in sorted(paths, key=lambda path: path.name, reverse=True):
        with contextlib.suppress(OSError, pa.ArrowException, *_NO_MANIFEST):
            return _environment_in(pq.read_metadata(path).metadata[_MANIFEST_COPY], folder)
    return None


def table_files(folder: Path, record: type[Row]) -> list[Path]:
    """A table's files, in the order written. Hidden files, such as those that macOS adds, are left out."""
    return sorted((folder / TABLES[record].name).glob("[!.]*.parquet"))


def read_table(folder: Path, record: type[Row], encoded: Collection[str] = ()) -> pa.Table:
    """Every row of one table, in the order written. Text columns in `encoded` are dictionary-encoded."""
    try:
        parts = [read_file(path, record, encoded) for path in table_files(folder, record)]
    except FileNotFoundError:
        # A concurrent run has just merged its small files and deleted them, so list the files again.
        return read_table(folder, record, encoded)
    return pa.concat_tables([_schema_with(record, encoded).empty_table(), *parts])


def read_file(path: Path, record: type[Row], encoded: Collection[str] = ()) -> pa.Table:
    """Read one Parquet file of a table. Raises `DamagedMatrix` if it is corrupt."""
    try:
        return _read_file(path, _schema_with(record, encoded))
    except FileNotFoundError:
        if path.is_symlink():
            raise InputError(f"damaged matrix: {path} is a broken link") from None
        raise
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        cause = str(error).partition("\n")[0]
        # Arrow's errors for corrupt data have no errno. After an OS or memory error, the file may be intact.
        if isinstance(error, MemoryError) or getattr(error, "errno", None):
            raise InputError(f"cannot read {path}: {cause}") from error
        raise DamagedMatrix(path.parent.parent, f"{path} cannot be read ({cause})") from error


def _schema_with(record: type[Row], encoded: Collection[str]) -> pa.Schema:
    words = pa.dictionary(pa.int32(), pa.string())
    return pa.schema(each.with_type(words) if each.name in encoded else each for each in _SCHEMAS[record])


def _read_file(path: Path, schema: pa.Schema) -> pa.Table:
    metadata = pq.read_metadata(path)
    stored = metadata.schema.to_arrow_schema().names
    if missing := [name for name in schema.names if name not in (*stored, *ADDED_COLUMNS)]:
        raise ValueError(f"it has no column '{missing[0]}'")
    encoded = [each.name for each in schema if pa.types.is_dictionary(each.type)]
    with pq.ParquetFile(
        path, metadata=metadata, read_dictionary=encoded, page_checksum_verification=True
    ) as file:
        table = file.read([name for name in schema.names if name in stored])
    columns = [table[name] if name in stored else pa.nulls(len(table)) for name in schema.names]
    table = pa.table(columns, names=schema.names).cast(schema)
    # Checksums cover the values, but not the counts in the headers around them.
    if len(table) != metadata.num_rows:
        raise ValueError(f"it holds {len(table)} rows of {metadata.num_rows}")
    table.validate(full=True)
    return table


class MatrixWriter:
    """Appends rows to a matrix, from any thread. They reach the disk within about a second."""

    def __init__(self, folder: Path, environment: Environment) -> None:
        self._folder = folder
        self._footer = {_MANIFEST_COPY: json.dumps(_manifest(environment))}
        self._pending: dict[type[Row], list[Row]] = {record: [] for record in TABLES}
        self._written: dict[type[Row], list[Path]] = {record: [] for record in TABLES}
        self._lock = threading.RLock()
        self._flushed_at = time.monotonic()
        self.rows_added = 0
        # File names give the order of writing, which must hold even if the clock is set back.
        stems = (path.stem for path in folder.glob("*/*.parquet"))
        self._sequence = max((int(stem) for stem in stems if stem.isdigit()), default=0)

    def add(self, rows: Iterable[Row]) -> None:
        with self._lock:
            for row in rows:
                self._pending[type(row)].append(row)
                self.rows_added += 1
            if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
                self.flush()

    def log(self, command: str, rows_before: int, copied: Sequence[RunRow] = ()) -> None:
        """Add a `RunRow` for a command that measured nothing, such as a merge.

        The runs `copied` from other matrices are added before it, because the last `RunRow` must hold this
        matrix's row count.
        """
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        rows_stored = rows_before + self.rows_added + len(copied) + 1
        self.add([*copied, RunRow(now, command, 0.0, 0, False, 0, 0, 0, rows_stored)])

    def add_table(self, record: type[Row], table: pa.Table) -> None:
        with self._lock:
            self.flush()
            self._written[record] += self._write(record, table) if len(table) else []
            self.rows_added += len(table)

    def flush(self) -> None:
        with self._lock:
            for record, rows in self._pending.items():
                if rows:
                    self._written[record] += self._write(record, to_arrow(record, rows))
                    rows.clear()
            self._flushed_at = time.monotonic()

    def compact(self) -> None:
        """Merge the small files that this writer wrote. Files from earlier runs are left as they are."""
        with self._lock:
            self.flush()
            # Every row is already on disk, so nothing is lost if there is no room for the merged files.
            with contextlib.suppress(InputError, OSError):
                for record, paths in self._written.items():
                    if len(paths) > 1:
                        table = pa.concat_tables(read_file(path, record) for path in paths)
                        self._written[record] = self._write(record, table)
                        sync_folder(paths[0].parent)
                        for path in paths:
                            path.unlink()

    def rewrite(self, path: Path, table: pa.Table) -> None:
        """Replace a stored file's rows. The file keeps its name, and so its place in the order of writing."""
        replace_atomically(path, self._encoded(table))

    def _write(self, record: type[Row], table: pa.Table) -> list[Path]:
        name, key_columns = TABLES[record]
        parts = {}
        for data in self._parts(_grouped(table, key_columns)):
            self._sequence += 1
            parts[self._folder / name / f"{self._sequence:08d}.parquet"] = data
        # Write the last part first. Otherwise a killed run could leave an outdated row as the newest for its
        # key, without the later row that replaces it.
        for path in reversed(parts):
            replace_atomically(path, parts[path])
        return list(parts)

    def _parts(self, table: pa.Table) -> list[bytes]:
        data, half = self._encoded(table), len(table) // 2
        if len(data) > _MOST_FILE_BYTES and half:
            return self._parts(table[:half]) + self._parts(table[half:])
        return [data]

    def _encoded(self, table: pa.Table) -> bytes:
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(
            sink, table.schema, compression="zstd", compression_level=9, write_page_checksum=True
        ) as file:
            file.write_table(table)
            file.add_key_value_metadata(self._footer)
        return bytes(sink.getvalue())


def _grouped(table: pa.Table, key_columns: int) -> pa.Table:
    """Sort rows by key, so that they compress well.

    The sort is stable, so the last row with a key still wins. The first key column is ordered by first
    appearance, since sorting its hashes would scatter one problem's rows over the file.
    """
    keys = table.select(range(key_columns))
    appearance = pc.index_in(keys[0], value_set=pc.unique(keys[0]))
    keys = keys.set_column(0, "appearance", appearance)
    return table.take(pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]))


@contextlib.contextmanager
def open_for_writing(folder: Path, environment: Environment) -> Iterator[MatrixWriter]:
    """Create or open a matrix and yield its writer, holding a lock that keeps other writers out."""
    check_writable(folder)
    if (folder / MANIFEST).exists():
        require_environment(folder, environment)
    with sole_writer(folder):
        if not (folder / MANIFEST).exists():
            write_manifest(folder, environment, runs=0)
        # Check again, since another run may have created the matrix before this one got the lock.
        require_environment(folder, environment)
        if stored_format(folder) < FORMAT_VERSION:
            write_manifest(folder, environment, recorded_runs(folder))
        for name in (MANIFEST, DEPENDENCIES_FILE, LAST_RUNS_FILE):
            remove_leftovers(folder, name)
        for table in TABLES.values():
            remove_leftovers(folder / table.name, "*.parquet")
        writer = MatrixWriter(folder, environment)
        try:
            yield writer
        finally:
            writer.compact()
        if (runs := len(read_table(folder, RunRow))) != recorded_runs(folder):
            write_manifest(folder, environment, runs)


def stored_format(folder: Path) -> int:
    """The format version in a matrix's manifest."""
    return _manifest_in((folder / MANIFEST).read_bytes(), folder).format_version


def recorded_runs(folder: Path) -> int:
    """The number of finished runs in the manifest. A `runs` table with fewer rows has lost files."""
    runs = _manifest_in((folder / MANIFEST).read_bytes(), folder).runs
    return runs if isinstance(runs, int) else 0


def write_manifest(folder: Path, environment: Environment, runs: int) -> None:
    """Replace a matrix's manifest."""
    manifest = _manifest(environment) | {"runs": runs}
    replace_atomically(folder / MANIFEST, (json.dumps(manifest, indent=2) + "\n").encode())


def _manifest(environment: Environment) -> dict[str, object]:
    device, torch, triton, oracle, generator = environment
    stored = _Manifest(
        format_version=FORMAT_VERSION,
        device=device,
        torch=torch,
        triton=triton,
        oracle_version=oracle,
        generator_version=generator,
    )
    return stored.model_dump(exclude={"runs"})


def check_writable(folder: Path) -> None:
    """Raise unless a matrix can be written to this folder without touching other files."""
    with writing(folder):
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file, and a kill matrix is a folder")
        if (folder / MANIFEST).exists() or any(folder.glob("*/*.parquet")):
            read_environment(folder)
            return
        for place in (folder / table.name for table in TABLES.values()):
            # Look for the manifest again: a run that has just started here writes it before any table.
            if (place.is_file() or any(place.glob("*"))) and not (folder / MANIFEST).exists():
                raise InputError(
                    f"{folder} is not a kill matrix, and one would need {place}: name a new or empty folder"
                )


def require_environment(folder: Path, environment: Environment, where: str = "here") -> None:
    """Raise unless the matrix was measured with this device, these libraries and this oracle."""
    stored = read_environment(folder)
    differences = [
        f"{name} {theirs} there, {ours} {where}"
        for name, theirs, ours in zip(Environment._fields, stored, environment, strict=True)
        if theirs != ours
    ]
    if differences:
        raise InputError(
            f"{folder} was measured otherwise ({'; '.join(differences)}), so they cannot be mixed"
        )
