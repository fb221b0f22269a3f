"""Generated tests: hidden tests in KernelBench-Verified's format, and pytest files.

A hidden test is an extra input that the benchmark runs after its standard trials. It cannot change weights,
and is judged by `allclose` against PyTorch. So hidden tests are chosen from the margins of the protocol
`kernelbench-candidates`, which works the same way. A hidden test file calls the problem's own `get_inputs`
with each random draw replaced, so a triangular input stays triangular. If the standard trials reject the
original with cuDNN's TF32 on, the problem is scored with TF32 off, and its files say so.

A pytest file draws exactly the inputs that were measured, and compares outputs as the oracle does. It runs on
ordinary memory, so it is scored only on faults that give wrong values or gradients. Its helpers are
copied from `worker/standalone/` into one file that a folder's tests share.
"""
