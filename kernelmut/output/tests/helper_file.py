"""The helper file that the generated test files of one folder share. It holds only what they use."""

import ast
import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.output.tests.helper_source import definitions_in, helpers, module_text, used_by
from kernelmut.support import hashing, syntax

_MARK = "# Written by kernelmut, which may extend it. An edited copy is never overwritten.\n"
_STAMP = re.compile(re.escape(_MARK) + r"# Checksum (\w+)\n(.*)", re.DOTALL)
_TITLE = '"""Helpers that the generated kernel tests in this folder share."""\n\n'
_SET_UP = "interpret_without_a_gpu"


def helper_path(folder: Path) -> Path:
    """The helper file of a folder of tests.

    Outside a package pytest imports modules by their bare names, so each subfolder of `tests` needs its own.
    """
    parts = folder.resolve().parts
    top = max((at for at, part in enumerate(parts) if part in ("test", "tests")), default=len(parts))
    below = () if (folder / "__init__.py").is_file() else parts[top + 1 :]
    return folder / ("_".join(["kernel_test_helpers", *(re.sub(r"\W", "_", part) for part in below)]) + ".py")


def helper_text(test_file: Path, wanted: set[str]) -> str | None:
    """The helper file's new text, once `test_file` imports the names `wanted`. None if it needs no change.

    Raises if that would overwrite an edit, or change a helper that another file imports.
    """
    path, wanted = helper_path(test_file.parent), {*wanted, _SET_UP}
    users = dict(_users(path, test_file))
    if path.is_symlink() or path.exists():
        source = syntax.read_source(path)
        syntax.parse(source, str(path))
        present, stamp = definitions_in(source), _STAMP.fullmatch(source)
        if path.is_symlink() or not stamp or stamp[1] != _checksum(stamp[2]):
            if lacking := _differing(used_by(wanted, helpers()), present):
                raise InputError(
                    f"{path} was edited or is not kernelmut's, so it is left as it is. The new tests need"
                    f" kernelmut's own `{lacking}` in it: move the file away, or write them to another folder"
                )
            return None
        for user, names in users.items():
            if changed := _differing(used_by(names, present), helpers()):
                raise InputError(
                    f"{user} uses `{changed}` of {path}, which this version of kernelmut would change, so"
                    " nothing was written. Delete both and write them again, or write to another folder"
                )
    text = _TITLE + module_text([*used_by(wanted.union(*users.values()), helpers()).values(), f"{_SET_UP}()"])
    return f"{_MARK}# Checksum {_checksum(text)}\n{text}"


def _checksum(text: str) -> str:
    return hashing.digest(text)[:16]


def _differing(needed: Mapping[str, str], offered: Mapping[str, str]) -> str | None:
    """The first needed definition that is missing or has other code. Layout and comments do not count."""

    def code(text: str) -> object:
        return syntax.normal_form(ast.parse(text))

    return next((name for name, text in needed.items() if code(text) != code(offered.get(name, ""))), None)


def _users(helper: Path, ignored: Path) -> Iterator[tuple[Path, set[str]]]:
    """The other files beside the helper file that import it, each with the names that it may use."""
    for path in sorted(set(helper.parent.glob("*.py")) - {helper, ignored}):
        with contextlib.suppress(InputError):
            if helper.stem not in (source := syntax.read_source(path)):
                continue
            names = set()
            for node in ast.walk(syntax.parse(source, str(path))):
                if isinstance(node, ast.ImportFrom) and (node.module or "").endswith(helper.stem):
                    names |= {alias.name for alias in node.names}
                elif isinstance(node, ast.alias) and node.name.endswith(helper.stem):
                    names.add("*")
            if "*" in names and helper.is_file():
                names |= definitions_in(syntax.read_source(helper)).keys()
            yield path, names
