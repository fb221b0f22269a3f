"""Load a mutant in place of its file on import, in this process or in a Python that a test starts."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import json
import linecache
import os
import sys
import types
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from kernelmut.workflows.pytest_audit.messages import READS, MutantEdit
from kernelmut.workflows.pytest_audit.worker.read_log import log_reads

_ORDERS = "KERNELMUT_CHILD_ORDERS"

real_path = functools.cache(os.path.realpath)


def mutated(source: str, mutant: MutantEdit) -> str:
    """A file's source with an edit applied."""
    return source[: mutant["start"]] + mutant["replacement"] + source[mutant["end"] :]


def show_source(file: str, source: str) -> None:
    """Put this source into `linecache`, where Triton reads kernels.

    The entry has no modification time, so `linecache` never reloads it from disk.
    """
    linecache.cache[file] = (len(source), None, [f"{line}\n" for line in source.split("\n")], file)


def serve(sources: dict[str, str], watched: Collection[str] = (), marker: str = "") -> None:
    """Import `sources` in place of their files from now on. Importing a `watched` file creates `marker`."""
    loader = importlib.machinery.SourceFileLoader
    real_get_code = loader.get_code

    def get_code(self: importlib.machinery.SourceFileLoader, name: str) -> types.CodeType | None:
        file = real_path(self.path)
        if file in watched:
            Path(marker).touch()
        if file not in sources:
            return real_get_code(self, name)
        show_source(self.path, sources[file])
        return compile(sources[file], self.path, "exec", dont_inherit=True)

    loader.get_code = get_code  # type: ignore[method-assign, assignment]


@contextlib.contextmanager
def ordering_children(sources: dict[str, str], watched: Collection[str], marker: Path) -> Iterator[None]:
    """Apply `serve` in every Python process that is started during this block."""
    orders = marker.with_suffix(".orders")
    orders.write_text(json.dumps([sources, list(watched), str(marker)]), encoding="utf-8")
    os.environ[_ORDERS] = str(orders)
    try:
        yield
    finally:
        os.environ.pop(_ORDERS, None)


def customise_site(own_folder: str) -> None:
    """The body of our `sitecustomize`. It ends by running any other `sitecustomize` that ours shadows."""
    _spare_the_project()
    log_reads(str(Path(own_folder).with_name(READS)))
    if _ORDERS in os.environ:
        serve(*json.loads(Path(os.environ[_ORDERS]).read_text(encoding="utf-8")))
    others = [entry for entry in sys.path if real_path(entry) != real_path(own_folder)]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if hidden and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))


def _spare_the_project() -> None:
    """Keep Python from writing bytecode among the user's files. Installed packages still get theirs."""
    loader = importlib.machinery.SourceFileLoader
    real_set_data = loader.set_data

    def set_data(self: importlib.machinery.SourceFileLoader, path: str, *args: Any, **kwargs: Any) -> None:
        if sys.pycache_prefix or "-packages/" in path:
            real_set_data(self, path, *args, **kwargs)

    loader.set_data = set_data  # type: ignore[method-assign]
