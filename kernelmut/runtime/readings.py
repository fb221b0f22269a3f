"""The numbers that a comparison yields, by their positions in a result."""

from kernelmut.matrix.rows import MARGIN_RTOLS

# Against the exact answer.
ERROR, WRONG, CONTROL_TOLERANCE = range(3)
ORACLE_READINGS = 3

# Against a protocol's reference. A scale is a largest magnitude; the candidate's takes a NaN for infinite.
TOLERANCE = 0
FIRST_ATOL = 1
RELATIVE_ERROR = FIRST_ATOL + len(MARGIN_RTOLS)
ULPS, REFERENCE_SCALE, CANDIDATE_SCALE, FIRST_VERDICT = range(RELATIVE_ERROR + 1, RELATIVE_ERROR + 5)

MOST_COMPARISONS = 20


def margin_readings(comparisons: int) -> int:
    """How many readings a protocol's case gives: its margins, and a verdict for each comparison."""
    return FIRST_VERDICT + comparisons
