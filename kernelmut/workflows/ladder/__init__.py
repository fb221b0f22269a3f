"""The knowledge ladder: what a writer of tests gains from knowing the faults.

Each rung's recipes become a suite that is judged against fp64. R0 therefore already catches what only the
baseline's tolerance hid, so the steps between rungs are what the ladder measures. The published ladder used
CUDA kernels and `allclose` at 1e-2, and its levels do not carry over.

Recipes run on the original first, and only those that pass join the matrix. An unusable recipe still takes up
its place. R3 is shown at most half of a problem's misses, and no rung is scored on those. A recipe may
witness a new fault, which changes the matrix's other figures. The interval covers the choice of kernels, and
not another sample from the model.
"""
