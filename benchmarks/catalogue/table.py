"""The bugs of `bugs.toml`."""

import tomllib
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Claim:
    """That a rule makes a bug at one site."""

    rule: str
    function: str
    id: str
    substrate: str = ""
    repository: str = ""
    commit: str = ""
    release: str = ""
    path: str = ""
    note: str = ""


@dataclass(frozen=True)
class Bug:
    number: int
    fault: str
    source: str
    claims: tuple[Claim, ...]
    not_made: str = ""


def read_bugs() -> list[Bug]:
    rows = tomllib.loads(Path(__file__).with_name("bugs.toml").read_text(encoding="utf-8"))["bug"]
    return [Bug(claims=tuple(Claim(**edit) for edit in row.pop("edit", ())), **row) for row in rows]
