"""What a tolerance lets through, where correct programs outgrow it, and how tight it could be.

`vacuity` is exact arithmetic on the reference's largest element, which is stored rounded up to two digits.
`sweep` looks for the validity ceiling with one draw at each scale from 0.01 to 10,000, at reduced sizes. At
full size PyTorch may choose another algorithm, so reports also give the protocol's own cases.

`calibration` scales atol and rtol together, to the tightest that passes the original, half of the harmless
rewrites and the exact answer. The exact answer is needed because a kernel that sums in the reference's order
shares its rounding. The fit is doubled, and allows at least 4 ULP of the largest output.
"""
