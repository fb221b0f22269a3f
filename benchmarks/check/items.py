"""One candidate with its reference and the verdict that it should get."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.support import hashing
from kernelmut.support.files import write_atomically

GROUPS = ("bugs", "tutorials", "faults", "substrates", "harmless", "references", "speed")
CORRECT = ("tutorials", "substrates", "harmless")
BUNDLED = ("substrates", "harmless", "faults")
FAILS_ON_VIEWS = "fail-on-views"
"""In place of `fail`, for a tutorial whose only fault is that it reads a strided view as dense."""


@dataclass(frozen=True)
class Item:
    group: str
    name: str
    expected: str
    candidate: str
    """Paths are relative to the folder of inputs."""
    reference: str
    about: str
    content: str
    """A hash of its files. A saved verdict counts only while this stays the same."""
    edit: tuple[int, int, str] | None = None
    """For a bundled problem: the span of its file to replace, and the text. Applied only when it runs."""


def in_running_order(groups: Mapping[str, Sequence[Item]]) -> list[Item]:
    """The few slow items first, and then the faults, which end early.

    Substrates and their rewrites take turns, so that a time limit leaves some of both.
    """
    in_turn = ("substrates", "harmless")
    ahead = [item for group in GROUPS if group not in in_turn for item in groups.get(group, ())]
    turns = itertools.zip_longest(*(groups.get(group, ()) for group in in_turn))
    return [*ahead, *(item for turn in turns for item in turn if item)]


def write_item(
    inputs: Path, group: str, name: str, expected: str, files: Mapping[str, str], candidate: str, about: str
) -> Item:
    """Each item has a folder of its own, where its reference is problem.py."""
    folder = Path(group, name.replace("/", "-"))
    for path, text in files.items():
        write_atomically(inputs / folder / path, text.encode())
    content = hashing.digest(files, candidate)[:10]
    return Item(group, name, expected, str(folder / candidate), str(folder / "problem.py"), about, content)


def write_list(inputs: Path, group: str, items: Iterable[Item]) -> None:
    write_atomically(inputs / f"{group}.json", json.dumps(list(map(asdict, items))).encode())


def read_list(inputs: Path, group: str) -> list[Item]:
    path = inputs / f"{group}.json"
    if not path.is_file():
        needs = "" if group in BUNDLED else ", with --checkouts"
        raise InputError(f"{path} is missing: run `prepare` first{needs}")
    return [Item(**fields) for fields in json.loads(path.read_bytes())]
