"""Read a user's text, TOML and JSON files, tolerating common encodings and enforcing the size limits.

Python source is read by `syntax`.
"""

import json
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from kernelmut.errors import InputError
from kernelmut.support import limits

# `tomllib` takes quadratic time and memory on a long dotted key, so such a key is rejected first.
_LONG_KEY = re.compile(rf"""(?<![\w"'-])(?:[\w"'-]++[ \t]*+\.[ \t]*+){{{limits.DATA_NESTING.most}}}""")


def read_bytes(path: Path, limit: limits.Limit = limits.TEXT_BYTES) -> bytes:
    """Read a file, or raise an `InputError` if that fails or the file is over the limit."""
    try:
        with path.open("rb") as file:
            # Read one byte past the limit to detect an oversized file, since a pipe does not report its size.
            raw = file.read(limit.most + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from error
    limit.require(len(raw), path)
    return raw


def read_text(path: Path, kind: str = "text") -> str:
    """Read a UTF-8 file, with or without a byte order mark, and make its line endings plain newlines."""
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path} is not {kind}: line {line} is not UTF-8, so save it as UTF-8") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_cuda(path: Path) -> str:
    """Read a `.cu` or `.cuh` file."""
    return read_text(path, "CUDA text")


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    """Parse TOML, or raise an `InputError` if it is invalid or nested too deeply."""
    if _LONG_KEY.search(text):
        raise limits.DATA_NESTING.refusal(path)
    try:
        data = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not TOML: {error}") from error
    except RecursionError:
        raise limits.DATA_NESTING.refusal(path) from None
    limits.DATA_NESTING.require(_depth(data), path)
    return data


def read_json(path: Path) -> Any:
    """Read a JSON file in UTF-8, UTF-16 or UTF-32. A repeated key is an error, since it is ambiguous."""
    try:
        data = json.loads(read_bytes(path, limits.JSON_BYTES), object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise InputError(f"{path} cannot be read as JSON: {error}") from error
    except RecursionError:
        raise limits.DATA_NESTING.refusal(path) from None
    limits.DATA_NESTING.require(_depth(data), path)
    return data


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key '{key}' is given twice")
    return table


def _depth(data: object) -> int:
    depth, level = 0, [data]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]
    return depth
