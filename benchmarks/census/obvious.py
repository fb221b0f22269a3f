"""The obvious way: a fresh process for each mutant, inputs drawn on the CPU, and `torch.allclose`."""

import contextlib
import os
import pickle
import random
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from kernelmut.matrix.rows import Origin, ProgramKind
from kernelmut.workflows.census.plan import CensusPlan

_KERNELBENCH_SECONDS = 180


def time_obvious_way(plans: Sequence[CensusPlan], seconds: float) -> dict[str, float]:
    """The mutant in flight when time is up counts as done, which favours this way."""
    mutants = [
        (plan, at)
        for plan in plans
        for at in plan.selected
        if plan.results.mutants[at].kind == ProgramKind.FAULT
    ]
    random.Random(0).shuffle(mutants)
    started, done = time.monotonic(), 0
    with tempfile.TemporaryDirectory() as cache:
        for plan, index in mutants:
            left = started + seconds - time.monotonic()
            if left <= 0:
                break
            probes = [
                (row.origin == Origin.PROTOCOL, probe)
                for row, probe in zip(plan.results.probes, plan.probes, strict=True)
            ]
            job = pickle.dumps((plan.program(index).path, plan.target.substrate, probes))
            with contextlib.suppress(subprocess.TimeoutExpired):
                finished = subprocess.run(
                    [sys.executable, "-m", __name__],
                    input=job,
                    env=os.environ | {"TRITON_CACHE_DIR": cache},
                    capture_output=True,
                    timeout=min(left, _KERNELBENCH_SECONDS),
                )
                if finished.returncode:
                    print(plan.results.mutants[index].id, finished.stderr.decode().strip().splitlines()[-1:])
            done += 1
    elapsed = time.monotonic() - started
    return {"mutants": done, "seconds": round(elapsed, 1), "mutants_per_second": done / elapsed}


def _check_one_mutant() -> None:
    import torch

    from kernelmut.worker.inputs import draw_inputs, keyword_options

    path: Path
    path, substrate, probes = pickle.load(sys.stdin.buffer)
    module = runpy.run_path(str(path))
    for is_official, probe in probes:
        inputs = [tensor.cuda() for tensor in draw_inputs(substrate, probe, "cpu")]
        options = keyword_options(substrate, probe)
        expected = module[substrate.reference](*inputs, **options)
        passes = torch.allclose(
            expected, module[substrate.launcher](*inputs, **options), atol=1e-4, rtol=1e-4
        )
        # It stops at the protocol's first failing draw, as kernelmut does.
        if is_official and not passes:
            return
        del inputs, expected


if __name__ == "__main__":
    _check_one_mutant()
