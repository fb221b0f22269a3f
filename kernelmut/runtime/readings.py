"""The position of each number in a `CellResult`'s `readings`."""

from kernelmut.matrix.rows import MARGIN_RTOLS

# The readings of a comparison with the exact answer.
ERROR, WRONG, CONTROL_TOLERANCE = range(3)
ORACLE_READINGS = 3

# The readings of a comparison with a protocol's reference. A scale is an output's largest magnitude. In the
# candidate's scale, NaN counts as infinite.
TOLERANCE = 0
FIRST_ATOL = 1
RELATIVE_ERROR = FIRST_ATOL + len(MARGIN_RTOLS)
ULPS, REFERENCE_SCALE, CANDIDATE_SCALE, FIRST_VERDICT = range(RELATIVE_ERROR + 1, RELATIVE_ERROR + 5)

MOST_COMPARISONS = 20


def margin_readings(comparisons: int) -> int:
    """How many readings a protocol's case gives: its margins, and a verdict for each comparison."""
    return FIRST_VERDICT + comparisons
