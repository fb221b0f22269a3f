"""The reasons given for treating a probe as invalid because an inferred schema should not allow it."""

OUTSIDE_THE_GUESS = "the original fails: "
REFUSED = "the original refuses it: "
NOT_FINITE = "the answer is not finite"
