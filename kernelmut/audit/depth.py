"""Group faults by where they lie: in which level of a benchmark, and how deep in a lowered model."""

import re

from kernelmut.matrix.rows import MutantRow
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.models.lowered import FOLLOWERS, Call, ModelTarget

_DISTANCES = {"0": 0, "1": 1, "2-3": 3, "4-7": 7, "8-15": 15, "16+": float("inf")}
_NO_FOLLOWER = "none"
DISTANCES, FOLLOWED_BY = tuple(_DISTANCES), (*FOLLOWERS, _NO_FOLLOWER)


def level_of(problem: ProblemMatrix) -> str | None:
    level = re.fullmatch(r"(L\d+)/\d+", problem.row.id)
    return level[1] if level else None


def call_of(problem: ProblemMatrix, mutant: MutantRow) -> Call | None:
    if mutant.call_site and isinstance(problem.target, ModelTarget):
        return problem.target.lowering.call_sites.get(mutant.call_site)
    return None


def distance_group(call: Call) -> str:
    return next(name for name, most in _DISTANCES.items() if call.distance <= most)


def follower_groups(call: Call) -> list[str]:
    """A call may be in several."""
    return list(call.followed_by) or [_NO_FOLLOWER]
