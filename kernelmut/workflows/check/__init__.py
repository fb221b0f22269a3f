"""The `check` command: one candidate against one reference, judged by the fp64 oracle.

A failure needs proof. The input must be one that the reference takes, the error must exceed every estimate of
the noise, and a fresh worker must show it again. A probe is left out if zeros would pass it, or if rounding
alone moves its answer too far. An exception's type and the phase that it came in say whose fault it is.

A pass needs proof too. Each part of the plan that did not run becomes a gap, and makes the verdict
`incomplete`. Nothing that the candidate does may narrow the plan or widen an allowance.

One fault must not hide another. A write to an input, half arithmetic or an approximation is noted and then
excused, and the check goes on. Wrong values count as two faults if their errors are a hundred times apart.
"""
