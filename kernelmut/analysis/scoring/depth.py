"""Group faults by where they lie: in which level of a benchmark, and how deep in a lowered model."""

import re

from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.spec.targets.lowered_model import FOLLOWERS, CallSite
from kernelmut.support.languages import twin_of

_DISTANCES = {"0": 0, "1": 1, "2-3": 3, "4-7": 7, "8-15": 15, "16+": float("inf")}
_NO_FOLLOWER = "none"
DISTANCES, FOLLOWED_BY = tuple(_DISTANCES), (*FOLLOWERS, _NO_FOLLOWER)


def level_of(problem: ProblemMatrix) -> str | None:
    """The problem's KernelBench level, such as `L2`, or None."""
    level = re.fullmatch(r"(L\d+)/\d+", twin_of(problem.row.id))
    return level[1] if level else None


def distance_group(call: CallSite) -> str:
    """The name of the range that holds a call's distance from the model's output."""
    return next(name for name, most in _DISTANCES.items() if call.distance <= most)


def follower_groups(call: CallSite) -> list[str]:
    """The kinds of operator, such as `pooling`, that always follow a call in its model, or `["none"]`."""
    return list(call.followed_by) or [_NO_FOLLOWER]
