"""Analyse a tolerance: which errors it accepts, when it rejects correct programs, and how tight it could be.

`vacuity` computes how wrong an output can be and still pass. It needs only the reference's largest element,
which is stored rounded up to two digits.

`sweep` looks for the validity ceiling: the largest input scale at which all correct programs pass. It draws
one input at each scale from 0.01 to 10,000, at reduced sizes. At full size PyTorch may choose another
algorithm, so reports also give the results on the protocol's own cases.

`calibration` scales atol and rtol together, to the tightest values that pass the original, half of the
harmless rewrites and the exact answer. The exact answer is needed because a kernel that sums in the
reference's order shares its rounding errors, and so looks closer to it than other correct kernels would. The
fitted tolerance is doubled, and allows at least 4 ULP of the largest output.
"""
