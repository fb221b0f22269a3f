"""The `check` command: one candidate against one reference, judged by the fp64 oracle.

A failure needs proof. The reference must accept the input, the error must exceed every estimate of the
rounding noise, and a fresh worker must reproduce the failure. A probe is left out if an all-zero output would
pass it, or if rounding alone changes its answer too much. An exception is blamed on the candidate, the
reference or kernelmut, according to its type and to whose code was running.

A pass needs proof too. Each part of the plan that did not run is recorded as a `Gap`, and makes the verdict
`incomplete`. Nothing that the candidate does may shrink the plan or widen an allowance.

One fault must not hide another. A write to an input, half-precision arithmetic or an approximation is
recorded once, and then *excused*: later steps ignore it, and the check goes on. Two failures with wrong
values count as two faults if one's error is at least a hundred times the other's.
"""
