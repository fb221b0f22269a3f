"""Call the evaluator of a KernelBench checkout, as its scripts do. Only forked processes touch CUDA."""

import gc
import hashlib
import importlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton.compiler.code_generator  # Or every fork would import it to compile.
from triton.runtime.cache import triton_key

from benchmarks.kernelbench import experiments
from benchmarks.kernelbench.report import UNCHANGED
from benchmarks.kernelbench.sample import PROBLEMS, PROTOCOL, Candidate
from kernelmut.errors import IncompleteError, InputError
from kernelmut.spec.targets.target import resolve

COMMIT = "423217d9"
_DIGEST_AT_COMMIT = "cf96bbb549f729d13e336523f4e14df3dbe1957b0f4796e734813f69aa904c8b"
"""Of the evaluator's file and the problems' files."""
_TRIALS = 5
_MOST_GPU_BYTES = 8 * 2**30


class Evaluator:
    def __init__(self, checkout: Path) -> None:
        patterns = [f"KernelBench/level1/{problem.removeprefix('L1/')}_*.py" for problem in PROBLEMS]
        code, *problems = (_read(checkout, pattern) for pattern in ["src/kernelbench/eval.py", *patterns])
        if hashlib.sha256("".join([code, *problems]).encode()).hexdigest() != _DIGEST_AT_COMMIT:
            raise InputError(f"the evaluator or a problem in {checkout} differs from KernelBench at {COMMIT}")
        self.problems = dict(zip(PROBLEMS, problems, strict=True))
        self._targets = {target.id: target for target in resolve(PROBLEMS)}
        sys.path.insert(0, str(checkout.resolve() / "src"))
        try:
            # The default of its `device` argument would start CUDA here, and no fork could then use it.
            with mock.patch.object(torch.cuda, "is_available", lambda: False):
                self.module = importlib.import_module("kernelbench.eval")
        except ImportError as error:
            raise IncompleteError(f"KernelBench's evaluator cannot be imported: {error}") from error
        triton_key()  # Triton hashes itself once, which takes a second, and forks inherit the result.
        gc.freeze()

    def run(self, candidate: Candidate, experiment: str) -> dict[str, Any]:
        """In a new process. If this raises, the trouble is not the candidate's."""
        device = torch.device("cuda:0")
        memory = torch.cuda.mem_get_info(device)[1]
        torch.cuda.set_per_process_memory_fraction(min(_MOST_GPU_BYTES / memory, 1.0), device)
        sources = self.problems[candidate.problem], candidate.source
        if experiment != UNCHANGED:
            sources = experiments.set_up(experiment, self._targets[candidate.problem], PROTOCOL, *sources)
        return self._evaluate(*sources, device) | {"notes": experiments.notes}

    def _evaluate(self, problem: str, source: str, device: torch.device) -> dict[str, Any]:
        try:
            result = self.module.eval_kernel_against_ref(
                original_model_src=problem,
                custom_model_src=source,
                num_correct_trials=_TRIALS,
                measure_performance=False,
                device=device,
                backend="triton",
                precision=torch.float32,
            )
        except Exception:
            # Its own clean-up raises after an illegal access, and its scripts record that as incorrect.
            correct, metadata = False, {"raised": traceback.format_exc()}
        else:
            if result is None:
                return {"verdict": None, "how": "asked for a retry"}
            correct, metadata = result.correctness, result.metadata
        if "out of memory" in str(metadata) or "ALLOC_FAILED" in str(metadata):
            return {"verdict": None, "how": "out of memory", "metadata": metadata}
        how = "passed" if correct else "mismatch" if "correctness_issue" in metadata else "error"
        return {"verdict": "accepts" if correct else "rejects", "how": how, "metadata": metadata}


def describe_machine() -> dict[str, Any] | None:
    """In a new process. None if there is no GPU."""
    if not torch.cuda.is_available():
        return None
    return {
        "device": torch.cuda.get_device_name(0),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "cores": len(os.sched_getaffinity(0)),
        "free_gpu_bytes": torch.cuda.mem_get_info(0)[0],
    }


def _read(checkout: Path, pattern: str) -> str:
    for path in checkout.glob(pattern):
        return path.read_text(encoding="utf-8", errors="replace")
    raise InputError(f"{checkout} is not a checkout of KernelBench: it lacks {pattern}")
