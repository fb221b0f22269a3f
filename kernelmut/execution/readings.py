"""The numbers that a comparison yields, by their positions in a result."""

from kernelmut.matrix.rows import MARGIN_RTOLS

# Against the exact answer.
ERROR, WRONG, CONTROL_TOLERANCE = range(3)
ORACLE_READINGS = 3

# Against a protocol's reference, once for each TF32 setting.
TOLERANCE = 0
FIRST_ATOL = 1
FIRST_VERDICT = FIRST_ATOL + len(MARGIN_RTOLS)


def margin_readings(comparisons: int) -> int:
    """The margins, a flag for each comparison that fails, and last the reference's largest magnitude."""
    return FIRST_VERDICT + comparisons + 1
