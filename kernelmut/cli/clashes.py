"""Leave out the settings of pyproject.toml that a command line contradicts."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kernelmut.api.own_targets import functions_among
from kernelmut.workflows.pytest_audit.saved import RESULT_FILE

_OF_PROTOCOLS = (
    *("protocol", "problem", "language", "against", "witness", "atol", "rtol", "reference-tf32"),
    *("per-problem", "shard", "ray", "kernelbench", "example"),
)
_CONFLICTS = {"budget": "target", "target": "budget", **dict.fromkeys(_OF_PROTOCOLS, "pytest")}
"""Maps an option to another that it excludes. Typing the key's flag drops the setting of the value."""
_RUN_MUTANTS = ("run", "audit", "synth")
_NEED_TARGETS = ("rule", "family", "sample", "per-problem", "shard")


def clashing(
    command: str, typed: Mapping[str, Any], settled: Mapping[str, Any], *, targets_have_a_suite: bool
) -> set[str]:
    """The keys of the settings in `settled` that conflict with the `typed` command line.

    `targets_have_a_suite` is true if the settings' targets are meant for `audit --pytest`.
    """
    left_out = {_CONFLICTS[key] for key in typed if key in _CONFLICTS}
    if functions_among(typed.get("targets")):
        left_out.add("pytest")
    if "pytest" in typed and _is_kill_matrix(settled.get("matrix")):
        left_out.add("matrix")
    matrix = typed.get("matrix") or settled.get("matrix")
    if command == "report" and _holds(matrix, RESULT_FILE):
        left_out.update(("protocol", "problem", "language"))
    if command == "synth" and (targets_have_a_suite or _holds(matrix, RESULT_FILE)):
        left_out.add("targets")
    if command in _RUN_MUTANTS:
        in_effect = {key: value for key, value in settled.items() if key not in left_out} | dict(typed)
        left_out.update(_without_their_target(in_effect))
    return left_out


def _without_their_target(in_effect: Mapping[str, Any]) -> Iterator[str]:
    if not in_effect.get("targets"):
        yield from _NEED_TARGETS
    if not functions_among(in_effect.get("targets")):
        yield from ["example"] if "pytest" in in_effect else ["example", "reference"]


def _is_kill_matrix(folder: str | None) -> bool:
    if folder is None:
        return False
    from kernelmut.matrix.store import MANIFEST

    return _holds(folder, MANIFEST)


def _holds(folder: str | None, file: str) -> bool:
    # Unlike `Path.is_file`, this does not raise on an unreadable folder. The command reports that itself.
    return folder is not None and os.path.isfile(Path(folder, file))  # noqa: PTH113
