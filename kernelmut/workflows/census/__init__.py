"""The census: plan every cell of a matrix, and measure the ones that it lacks.

`pipeline` works on many problems at once. Each is compiled, and then run by the small, medium and large
workers in turn, which keeps the GPU busy. `stages` holds the order of one problem's work: the pool on zeros,
survivors on hostile memory and on the variants, the directed search, and then the protocols' cases.

The pool runs on zeros first, since set cover needs a dense matrix in the memory that a suite runs in. A
mutant's search depends on that mutant alone, so shards agree; `shared_witnesses` follows their merge. A
protocol's case that rejects a mutant with no witness is tried as one. Each edit is compiled alone, so its
binary is the one that its author would have shipped.
"""
