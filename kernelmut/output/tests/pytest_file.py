"""Write `GeneratedTest` records as a test file that needs only torch, pytest and the code under test."""

from collections.abc import Sequence
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.output.tests.generated_files import may_overwrite
from kernelmut.output.tests.helper_file import helper_path, helper_text
from kernelmut.output.tests.helper_source import helpers, names_in
from kernelmut.output.tests.pytest_cases import GeneratedTest, ImportedFunction
from kernelmut.output.tests.pytest_imports import from_import, path_lines, roots_to_add, searched_by_pytest
from kernelmut.output.tests.pytest_statements import comment, statements_of
from kernelmut.output.tests.pytest_values import FileNames
from kernelmut.support.files import sole_writer_of, write_atomically
from kernelmut.support.python_text import fresh_name

MARK = "# Written by kernelmut, which may overwrite it. Remove this line to keep your edits.\n"
_WAITING_SECONDS = 120.0


def write_tests(path: Path, cases: Sequence[GeneratedTest], header: Sequence[str] = ()) -> Path:
    """Write these tests to a file, and return the path of the helper file beside it.

    Nothing is written if either would overwrite the user's work.
    """
    require_writable(path)
    text = file_text(cases, path.parent, header)
    # The helper file holds what the files beside it use, so no other run may come between the two writes.
    with sole_writer_of(helper_path(path.parent), _WAITING_SECONDS):
        if shared := helper_text(path, _helpers_for(cases)):
            write_atomically(helper_path(path.parent), shared.encode())
        write_atomically(path, text.encode())
    return helper_path(path.parent)


def require_writable(path: Path) -> None:
    """Raise if the path is no Python file's, or holds a file that kernelmut did not write.

    Call this before long work to fail early.
    """
    if path.suffix != ".py":
        raise InputError(f"a test file is Python, so {path} must end in .py")
    if path == helper_path(path.parent):
        raise InputError(f"{path} is the name of the tests' helper file, so choose another")
    if not may_overwrite(path, MARK):
        raise InputError(f"{path} exists and kernelmut did not write it, so it is left as it is")


def file_text(cases: Sequence[GeneratedTest], folder: Path, header: Sequence[str] = ()) -> str:
    """The source of a test file to be saved in `folder`. `header` holds the paragraphs of its top comment."""
    # Only the helpers in use are imported, so the user's function may have another's name, as `softmax` does.
    used = _helpers_for(cases)
    body = _body(cases, names := FileNames(cases, used))
    # Leave the second line's comment empty, since Python could read it as an encoding declaration.
    top = MARK + "".join(f"{line}\n" for paragraph in header for line in ["#", *comment(paragraph)])
    return f"{top}\n{_preamble(used | ({'torch'} & names_in(body)), names.functions, folder)}{body}\n"


def _body(cases: Sequence[GeneratedTest], names: FileNames) -> str:
    tests = [
        "\n".join([f"def {title}() -> None:", *statements_of(case, names)])
        for title, case in zip(titles_of(cases), cases, strict=True)
    ]
    draws = names.draws()
    return "\n\n\n".join(["\n".join([*names.imports(), *[""] * bool(draws), *draws]), *tests])


def _helpers_for(cases: Sequence[GeneratedTest]) -> set[str]:
    return names_in(_body(cases, FileNames(cases, helpers()))) & helpers().keys()


def titles_of(cases: Sequence[GeneratedTest]) -> list[str]:
    """The name of each test's function."""
    names: list[str] = []
    for case in cases:
        names.append(fresh_name(case.name, names))
    return [f"test_{name}" for name in names]


def _preamble(used: set[str], functions: Sequence[ImportedFunction], folder: Path) -> str:
    """What precedes the imports of the code under test: the other imports, and any change to `sys.path`."""
    searched, is_package = searched_by_pytest(folder), (folder / "__init__.py").is_file()
    paths = path_lines(roots_to_add(functions, searched), folder)
    own_path = [] if searched or is_package else path_lines([folder.resolve()], folder)
    shared = from_import("." * is_package + helper_path(folder).stem, used & helpers().keys())
    sections = [
        ["import sys", "from pathlib import Path"] * bool(paths or own_path),
        ["import torch"] * ("torch" in used),
        own_path,
        shared,
        paths,
    ]
    note = "# The helpers come first, since with no GPU they select Triton's interpreter.\n# isort: split\n"
    text = "\n\n".join("\n".join(section) for section in sections if section) + "\n\n" + note * (not paths)
    return text if is_package else text.replace("import torch\n\nfrom ", "import torch\nfrom ", 1)
