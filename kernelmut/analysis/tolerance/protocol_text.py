"""Write calibrated tolerances as a protocol file, which extends the protocol that was calibrated."""

import codecs
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelmut.analysis.tolerance.calibration import OperatorCalibration
from kernelmut.errors import InputError
from kernelmut.matrix.rows import Environment
from kernelmut.spec.protocols.protocol_file import named_files
from kernelmut.support.files import write_atomically
from kernelmut.support.toml_document import TomlDocument

_FIRST_LINE = "# Written by `kernelmut calibrate`, which may overwrite a file that starts with this line."


def require_writable(out: Path, base: str) -> None:
    """Raise if `out` may not be written as a protocol that extends `base`, a built-in's name or a path."""
    if out.suffix.casefold() != ".toml":
        raise InputError(f"a protocol's file must end in .toml, and {out} does not")
    if out.resolve() in (path.resolve() for path in _lineage(base, Path())):
        raise InputError(f"the calibrated protocol extends {out}, so it needs another file")
    try:
        foreign = out.exists() and out.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()[:1] not in (
            [],
            [_FIRST_LINE.encode()],
        )
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}") from error
    if foreign:
        raise InputError(f"{out} exists and was not written by calibrate, so it is left as it is")


def write_protocol(
    out: Path, base: str, operators: Mapping[str, OperatorCalibration], measured: Environment
) -> None:
    """Write a protocol that extends `base`, with an `[[exceptions]]` entry for each operator's tolerances."""
    path = next(_lineage(base, Path()))
    extends = os.path.relpath(path.parent.resolve() / path.name, out.parent.resolve())
    lines = [
        _FIRST_LINE,
        f"extends = {_toml(extends if _is_file(base) else path.stem)}",
        f"description = {_toml(f'{path.stem}, with tolerances calibrated on {measured}')}",
    ]
    for substrate, operator in operators.items():
        if operator.tolerances:
            lines += ["", f"[[exceptions]] # Calibrated on {_toml(operator.problems)}"]
            lines += [f"substrates = {_toml([substrate])}"]
        for dtype, found in operator.tolerances.items():
            note = " # Refitted: no rewrite is held out" * found.refitted
            lines += [f"comparison.{dtype} = {{ atol = {found.atol}, rtol = {found.rtol} }}{note}"]
    try:
        content = "".join(f"{line}\n" for line in lines).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"the path of {path} is not UTF-8, so TOML cannot name it: rename it") from error
    write_atomically(out, content)


def _is_file(name: str) -> bool:
    return name.casefold().endswith(".toml")


def _lineage(name: str, folder: Path) -> Iterator[Path]:
    """The paths of a protocol's file, of the file that it extends, and so on."""
    path = folder / name if _is_file(name) else named_files()[name.strip().casefold()]
    yield path
    if extends := TomlDocument(path).at(("extends",)):
        yield from _lineage(extends, path.parent)


def _toml(value: str | list[str]) -> str:
    """Format a string or a list of strings as TOML. The syntax is JSON's, except that DEL must be escaped."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
