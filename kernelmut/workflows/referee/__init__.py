"""Whether a problem in KernelBench's format can be judged at all, and what else passes its check.

The reference runs as in the harness's first trial: in fp32 and training mode, with its seeds, and with TF32
allowed in cuDNN and not in matmuls. Each question then puts another answer in the candidate's place. Verdicts
are at the official tolerance of 1e-4, and `refereeable` is at 1e-2.

A random model's fp64 run gets the same random numbers, so its margin measures rounding alone. That fails for
dropout inside fused attention or an RNN, for a generator of the model's own, and for state in globals, all of
which show as a large reference margin. Inputs over 1 GiB are drawn again for each run, so they must repeat
from a seed. Of the ways in which the harness can break a problem, only its cast of inputs to fp32 is tried.
"""
