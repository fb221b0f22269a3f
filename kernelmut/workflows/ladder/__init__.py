"""The knowledge ladder: measure what a writer of tests gains from knowing the faults.

Four rungs each write recipes for test inputs. R0 draws them at random, and R1 to R3 ask a language model. R1
sees the kernel, R2 also the fault families, and R3 also ten real mutants. All are scored on the faults that a
baseline checker misses.

Each rung's recipes become a suite that is judged against fp64. So even R0 catches the faults that only the
baseline's tolerance hid, and it is the differences between rungs that matter. The published ladder used CUDA
kernels and `allclose` at 1e-2, so its scores are not comparable with these.

Recipes run on the original first, and only those that pass join the matrix. An unusable recipe is not
replaced. R3 is shown at most half of a problem's misses, and no rung is scored on those. A recipe may witness
a new fault, which changes the matrix's other figures. The confidence interval covers the choice of kernels,
but not the randomness of the model's answers.
"""
