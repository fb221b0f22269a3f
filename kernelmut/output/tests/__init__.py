"""Generated tests: hidden tests in KernelBench-Verified's format, and pytest files.

A hidden test cannot change weights, and is judged by `allclose` against PyTorch. So it is chosen from the
margins of the protocol `kernelbench-candidates`. Its file calls the problem's own `get_inputs` with each draw
replaced, which keeps a triangular input triangular. Where the standard trials reject the original with
cuDNN's TF32 on, the problem is scored with it off, and its files say so.

A pytest file draws the measured inputs, number for number, and compares as the oracle does. It runs on
ordinary memory, so it is scored only on faults that give wrong values or gradients.
"""
