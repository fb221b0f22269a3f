"""Find whether a problem in KernelBench's format can be judged at all, and what else passes its check.

The reference runs as in the harness's first trial: in fp32 and training mode, with the harness's seeds, and
with TF32 allowed in cuDNN but not in matmuls. That output is then compared with other answers, such as zeros,
a second run and an fp64 run. Verdicts use the official tolerance of 1e-4, except `refereeable`, which uses
1e-2.

If a model uses random numbers, its fp64 run gets the same ones, so its margin measures rounding alone. That
does not work for dropout inside fused attention or an RNN, for a generator of the model's own, or for state
in globals. All of those show as a large reference margin. Inputs over 1 GiB are drawn again for each run, so
they must repeat from a seed. The harness can itself break a problem in several ways, and only one is tested:
its cast of inputs to fp32.
"""
