"""Read other projects' code out of their git histories. None of it is kept in this repository."""

import ast
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.support import syntax


class Revision:
    def __init__(self, repository: Path, commit: str) -> None:
        self._repository = repository
        self.commit = self._git("rev-parse", "--verify", f"{commit}^{{commit}}").strip()
        self.files = set(self._git("ls-tree", "-r", "--name-only", self.commit).splitlines())

    def read(self, path: str) -> str:
        return self._git("show", f"{self.commit}:{path}")

    def _git(self, *arguments: str) -> str:
        done = subprocess.run(["git", "-C", self._repository, *arguments], capture_output=True, check=False)
        if done.returncode:
            reason = done.stderr.decode().strip().partition("\n")[0]
            raise InputError(f"git {' '.join(arguments)} failed in {self._repository}: {reason}")
        return done.stdout.decode()


def with_imports(
    revision: Revision, root: str, module: str, emptied: Collection[str], ours: dict[str, str]
) -> dict[str, str]:
    """By path under `root`, a module and all that it imports. A file in `ours` replaces upstream's."""
    sources: dict[str, str] = {}
    prefix = f"{root}/" if root else ""
    known = {*ours, *(path.removeprefix(prefix) for path in revision.files if path.startswith(prefix))}
    wanted = [module]
    while wanted:
        name = wanted.pop()
        stem = name.replace(".", "/")
        path = next((path for path in (f"{stem}.py", f"{stem}/__init__.py") if path in known), None)
        if "." in name:
            wanted.append(name.rpartition(".")[0])
        if path and path not in sources:
            sources[path] = "" if name in emptied else ours.get(path) or revision.read(prefix + path)
            wanted += _imported(sources[path], path)
    return sources


def _imported(source: str, path: str) -> Iterator[str]:
    """Every name that may be a module."""
    for node in ast.walk(syntax.parse(source, path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.split("/")[: -node.level] if node.level else []
            base = ".".join(filter(None, [*package, node.module]))
            yield from (f"{base}.{alias.name}" for alias in node.names)


def needed_by(source: str, entry: str) -> str:
    """The statements that define `entry`, as written, without the tests and benchmarks around them."""
    module = syntax.parse(source, entry)
    last = max(at for at, statement in enumerate(module.body) if entry in syntax.bound_names(statement))
    del module.body[last + 1 :]
    lines = source.split("\n")
    kept = syntax.statements_in_play(module, [entry])
    return "\n".join("\n".join(lines[syntax.first_line(each) - 1 : each.end_lineno]) + "\n" for each in kept)
