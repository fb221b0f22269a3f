"""What a call of `load_inline` or `load` asks to have built."""

import contextlib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelmut.worker.read_log import log_file_read

MODULE_NAME = "extension"
"""The value of `TORCH_EXTENSION_NAME`. One name for all lets equal bindings share their object file."""
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*([<"])([^>"\n]+)', re.MULTILINE)
_OWN_MODULE = re.compile(r"\bPYBIND11_MODULE\s*\(\s*(?!TORCH_EXTENSION_NAME\b)(\w+)")
_copies: list[Mapping[Path, Path]] = [{}]


class Source(NamedTuple):
    """One translation unit."""

    name: str
    text: str
    folder: Path | None = None
    """Where its quoted includes are looked for, if it comes from a file."""

    @property
    def is_cuda(self) -> bool:
        return self.name.endswith((".cu", ".cuh"))


class BuildRequest(NamedTuple):
    """An extension's sources and flags."""

    name: str
    sources: tuple[Source, ...]
    host_flags: tuple[str, ...]
    cuda_flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    include_paths: tuple[Path, ...]
    with_cuda: bool
    is_python_module: bool
    headers: tuple[tuple[str, str], ...] = ()
    """The path and text of each of the user's own headers that the sources include."""

    @property
    def module_name(self) -> str:
        """The name under which the built library defines its Python module."""
        named = (found[1] for each in self.sources for found in _OWN_MODULE.finditer(each.text))
        return next((name for name in named if name == self.name), MODULE_NAME)


def inline_request(given: Mapping[str, Any]) -> BuildRequest:
    """The request of a call of `load_inline`, from its arguments by name."""
    host, cuda = _listed(given["cpp_sources"]), _listed(given["cuda_sources"])
    if not given.get("no_implicit_headers"):
        host.insert(0, "#include <torch/extension.h>")
        implied = ("torch/types.h", "cuda.h", "cuda_runtime.h") if cuda else ()
        cuda[:0] = [f"#include <{header}>" for header in implied]
    if (functions := given["functions"]) is not None:
        if not isinstance(functions, str | list | dict):
            raise ValueError(f"`functions` must be a list or a dict, and is a {type(functions).__name__}")
        wrap = "torch::wrap_pybind_function" * given["with_pytorch_error_handling"]
        bindings = [f'm.def("{name}", {wrap}({name}));' for name in dict.fromkeys(_listed(functions))]
        host += ["PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *bindings, "}"]
    texts = {"main.cpp": host, "cuda.cu": cuda}
    return _request(given, [Source(name, "\n".join(parts)) for name, parts in texts.items() if parts])


def file_request(given: Mapping[str, Any]) -> BuildRequest:
    """The request of a call of `load`, from its arguments by name."""
    paths = [Path(each).absolute() for each in _listed(given["sources"])]
    return _request(given, [Source(path.name, _read(path), path.parent) for path in paths])


def _request(given: Mapping[str, Any], sources: Sequence[Source]) -> BuildRequest:
    host, cuda, link = (
        # PyTorch hands its flags to a shell, which splits them and drops the empty ones.
        tuple(word for flag in given[name] or () for word in shlex.split(flag))
        for name in ("extra_cflags", "extra_cuda_cflags", "extra_ldflags")
    )
    named = [flag[2:] for flag in (*host, *cuda) if flag.startswith("-I") and flag[2:]]
    paths = tuple(Path(each).absolute() for each in (*(given["extra_include_paths"] or ()), *named))
    with_cuda = any(each.is_cuda for each in sources) or bool(given["with_cuda"])
    headers = tuple(sorted(_own_headers(sources, paths)))
    return BuildRequest(
        given["name"], tuple(sources), host, cuda, link, paths, with_cuda, given["is_python_module"], headers
    )


def _listed(given: Iterable[Any] | str | None) -> list[Any]:
    return [given] if isinstance(given, str) else list(given or ())


@contextlib.contextmanager
def reading_copies(copies: Mapping[Path, Path]) -> Iterator[None]:
    """In a block, give `load` the text of these copies in place of their files' own."""
    _copies.append(copies)
    try:
        yield
    finally:
        _copies.pop()


def _read(path: Path) -> str:
    log_file_read(path)
    return _copies[-1].get(path.resolve(), path).read_text("utf-8-sig", "replace")


def _own_headers(sources: Iterable[Source], paths: Sequence[Path]) -> Iterator[tuple[str, str]]:
    pending, seen = [(each.text, each.folder) for each in sources], set[Path]()
    while pending:
        text, folder = pending.pop()
        for mark, name in _INCLUDE.findall(text):
            places = [folder or Path.cwd(), *paths] if mark == '"' or Path(name).is_absolute() else paths
            found = next((path.resolve() for each in places if (path := each / name).is_file()), None)
            if found and found not in seen:
                seen.add(found)
                pending.append((_read(found), found.parent))
                yield str(found), pending[-1][0]
