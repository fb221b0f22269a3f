"""One candidate with its reference and the verdict that it should get."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from kernelmut import hashing
from kernelmut.errors import InputError
from kernelmut.files import write_atomically

GROUPS = ("bugs", "tutorials", "faults", "substrates", "harmless", "speed")
"""In the order that they run: the few slow items first, so that none is left running alone at the end."""
CORRECT = ("tutorials", "substrates", "harmless")
BUNDLED = ("substrates", "harmless", "faults")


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
        raise InputError(f"{path} is missing: run `prepare` first")
    return [Item(**fields) for fields in json.loads(path.read_bytes())]
