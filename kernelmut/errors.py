"""The errors that a user can act on. Each has the exit code that the command line returns for it."""

import difflib
import unicodedata
from collections.abc import Iterable, Mapping


class KernelmutError(Exception):
    """The base of every expected failure. Its message is one line that names the cause."""

    exit_code: int


class InputError(KernelmutError):
    """Bad usage, or a file that cannot be read as what it should be."""

    exit_code = 2


class BaselineError(KernelmutError):
    """The unmutated code fails, or cannot be judged."""

    exit_code = 3


class IncompleteError(KernelmutError):
    """The work could not be done on this machine, such as when a device or a library is missing."""

    exit_code = 4


def failures_in_words(reasons: Mapping[str, str]) -> str:
    """One line that lists each failed problem's id with its reason."""
    return "; ".join(f"{problem}: {reason}" for problem, reason in reasons.items())


def match_name(kind: str, name: str, known: Iterable[str]) -> str:
    """The entry of `known` that matches `name`, ignoring case. Otherwise raises, suggesting the nearest."""
    by_folded: dict[str, list[str]] = {}
    for candidate in dict.fromkeys(known):
        if candidate == name:
            return candidate
        by_folded.setdefault(folded(candidate), []).append(candidate)
    match by_folded.get(folded(name)):
        case [only]:
            return only
        case [first, second, *_]:
            raise InputError(f"the {kind} '{name}' may be '{first}' or '{second}': write it as one of them")
    nearest = difflib.get_close_matches(folded(name), by_folded, n=1, cutoff=0.0)
    hint = f"; did you mean '{by_folded[nearest[0]][0]}'?" if nearest else ""
    raise InputError(f"unknown {kind} '{name}'{hint}")


def folded(name: str) -> str:
    """A name in a form that ignores letter case and the way an accent is encoded."""
    return unicodedata.normalize("NFC", name.strip().casefold())
