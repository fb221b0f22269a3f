"""Find the edit that a claim names, and compare it with the fix."""

import ast
import difflib
import enum
import io
import subprocess
import tarfile
import tempfile
from importlib import resources
from pathlib import Path, PurePosixPath

from benchmarks.catalogue.table import Claim
from kernelmut import api
from kernelmut.mutation.edit import Edit
from kernelmut.support import syntax


class Evidence(enum.StrEnum):
    """From the strongest to the weakest."""

    RESTORES = "restores"  # The mutant has the very statement that the fix removed.
    FIXED_LINE = "fixed-line"  # The edit is in a line that the fix wrote.
    RELEASE = "release"  # The edit exists in a release that has the fix.
    BUNDLED = "bundled"  # The edit exists in a bundled substrate.


class Refuted(Exception):
    pass


def verify(claim: Claim, checkouts: Path) -> Evidence:
    """`checkouts` holds each repository under its name, and each unpacked wheel as `name-version`."""
    if claim.substrate:
        _edit_in(Path(str(resources.files("kernelmut.substrates")), f"{claim.substrate}.py"), claim)
        return Evidence.BUNDLED
    if claim.release:
        _edit_in(checkouts / claim.release / claim.path, claim)
        return Evidence.RELEASE
    repository = checkouts / claim.repository.partition("/")[2]
    # The file's neighbours come too, since a launcher is known by the kernel that it imports.
    archive = _git(repository, "archive", claim.commit, "--", f"{PurePosixPath(claim.path).parent}/*.py")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        edit = _edit_in(Path(folder, claim.path), claim)
        fixed = syntax.read_source(Path(folder, claim.path))
    return compare(edit, fixed, _git(repository, "show", f"{claim.commit}^:{claim.path}").decode())


def compare(edit: Edit, fixed: str, buggy: str) -> Evidence:
    brought = _statements(edit.apply(fixed), edit.function) - _statements(fixed, edit.function)
    if brought and brought <= _statements(buggy, edit.function):
        return Evidence.RESTORES
    changes = difflib.SequenceMatcher(None, buggy.split("\n"), fixed.split("\n"), autojunk=False)
    if any(tag != "equal" and start < edit.line <= end for tag, _, _, start, end in changes.get_opcodes()):
        return Evidence.FIXED_LINE
    raise Refuted(f"the fix left line {edit.line} alone")


def _edit_in(file: Path, claim: Claim) -> Edit:
    for edit in api.mutate(file, rules=claim.rule):
        if (edit.id, edit.function, Path(edit.file)) == (claim.id, claim.function, file):
            return edit
    raise Refuted(f"{claim.rule} makes no edit {claim.id} in {claim.function}")


def _statements(source: str, function: str) -> set[str]:
    """The simple statements, conditions and configs of a function or `Class.method`."""
    scopes: list[ast.AST] = [ast.parse(source)]
    for name in function.split("."):
        scopes = [node for scope in scopes for node in ast.walk(scope) if getattr(node, "name", "") == name]
    parts: list[ast.AST] = []
    for node in (node for scope in scopes for node in ast.walk(scope)):
        if isinstance(node, ast.If | ast.While):
            parts.append(node.test)
        is_simple = isinstance(node, ast.stmt) and not hasattr(node, "body")
        if is_simple or (isinstance(node, ast.Call) and ast.unparse(node.func) == "triton.Config"):
            parts.append(node)
    return {ast.unparse(part) for part in parts}


def _git(repository: Path, *arguments: str) -> bytes:
    done = subprocess.run(["git", "-C", repository, *arguments], capture_output=True, check=False)
    if done.returncode:
        raise Refuted(f"git {arguments[0]} failed in {repository}: {done.stderr.decode().strip()}")
    return done.stdout
