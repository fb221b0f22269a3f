"""How a gate says that a probe is taken to lie outside an inferred schema."""

OUTSIDE_THE_GUESS = "the original fails: "
REFUSED = "the original refuses it: "
NOT_FINITE = "the answer is not finite"
