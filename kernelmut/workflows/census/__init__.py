"""The census: plan every cell of a kill matrix, and measure the cells that the matrix lacks.

`pipeline` works on many problems at once, which keeps the GPU busy. Each problem is compiled, and then run by
the small, medium and large workers in turn. `stages` holds the order of one problem's work: the pool on
zero-filled memory, survivors on hostile memory and on the variants, the directed search, and then the
protocols' cases.

Every mutant runs the whole pool on zero-filled memory, because suites run in that memory and set cover needs
every cell. A mutant's search depends on no other mutant, so sharding does not change its result.
`shared_witnesses` runs after the shards are merged. If a protocol's case rejects a mutant that has no
witness, that case is tried as a witness. Each edit is compiled alone, so its binary is the one that its
author would have shipped.
"""
