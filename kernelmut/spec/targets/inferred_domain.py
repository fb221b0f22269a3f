"""The reasons given for treating a probe as invalid where no declared schema vouches for it.

That holds for any probe of an inferred schema, and for an edge input.
"""

OUTSIDE_THE_GUESS = "the original fails: "
REFUSED = "the original refuses it: "
NOT_FINITE = "the answer is not finite"
