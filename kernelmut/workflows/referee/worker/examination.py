"""The runs that one problem gets, and what each of them shows."""

import contextlib
import decimal
import math
from collections.abc import Iterator
from pathlib import Path

import torch

from kernelmut.errors import BaselineError
from kernelmut.matrix.rulings import OFFICIAL_TOLERANCE, REFEREEING_TOLERANCE
from kernelmut.worker.failures import describe_error, lacks_memory
from kernelmut.worker.memory import budget
from kernelmut.worker.models.draws import seed_all
from kernelmut.worker.models.problem_file import WEIGHTS_SEED, ProblemFile
from kernelmut.worker.oracle.exact import flatten_outputs
from kernelmut.worker.torch_compat.trees import tree_leaves
from kernelmut.workflows.referee.messages import Findings
from kernelmut.workflows.referee.worker import margins
from kernelmut.workflows.referee.worker.forward import (
    FIRST_TRIAL,
    SECOND_TRIAL,
    OperatorWatcher,
    Outputs,
    ReferenceRunner,
    weights_of,
)

_GIB = 2**30
_WORTH_TRACING_BYTES = 2**26
"""The input size from which memory is estimated by tracing, which costs seconds of imports."""
_PERTURBATION = 0.1
_ROUNDING_UP = decimal.Context(prec=3, rounding=decimal.ROUND_CEILING)


def examine(path: Path, device: torch.device, host_bytes: int | None = None) -> Iterator[Findings]:
    """Yield the findings on one problem.

    A failed run does not stop the rest. A problem that clearly needs more than `host_bytes` is refused.
    """
    doing = "importing it"
    try:
        seed_all(WEIGHTS_SEED)
        problem = ProblemFile(path)
        if host_bytes is not None and (needed := _least_bytes(problem)) > host_bytes:
            raise BaselineError(
                f"it does not fit the device: it needs at least {needed / _GIB:,.1f} GiB,"
                f" and {host_bytes / _GIB:,.1f} GiB are free"
            )
        doing = "building its model and inputs"
        examination = _Examination(ReferenceRunner(problem, device))
        doing = "its reference"
        yield examination.official_run()
    except (Exception, SystemExit) as error:
        yield {"error": _reason(doing, error)}
        return
    failed = False
    for doing, question in (
        ("its second run", examination.randomness),
        ("its run against fp64", examination.accuracy),
        ("its run on other inputs", examination.use_of_inputs),
        ("its run with other weights", examination.use_of_weights),
        ("its run on cast inputs", examination.casting),
    ):
        try:
            findings = question()
        except (Exception, SystemExit) as error:
            # The first failure may have caused the others.
            findings, failed = {} if failed else {"error": _reason(doing, error)}, True
        yield findings


class _Examination:
    """The runs of one problem. Between them it keeps the weights, the official output and small inputs."""

    def __init__(self, forward: ReferenceRunner) -> None:
        self._forward, self._device = forward, forward.device
        self._model = forward.model(WEIGHTS_SEED)
        self._inputs = forward.inputs(FIRST_TRIAL)
        self._watcher = OperatorWatcher()
        self._official: Outputs = []
        self._extremes = 0.0, 0.0
        self._rerun_margin: float | None = None

    def official_run(self) -> Findings:
        self._official = self._forward.run(self._model, self._inputs, watcher=self._watcher)
        if not self._official:
            raise BaselineError("its reference returns no tensor with anything in it")
        self._extremes = margins.extremes(self._official)
        return {
            "cudnn": torch.backends.cudnn.version() if self._device.type == "cuda" else None,
            "finite": all(map(math.isfinite, self._extremes)),
            **_constants(*self._extremes),
        }

    def randomness(self) -> Findings:
        if not self._watcher.draws:
            self._rerun_margin = 0.0
            return {"random": False}
        self._rerun_margin = self._distance(self._forward.run(self._model, self._inputs, seed=SECOND_TRIAL))
        return {"random": True, **_judged("rerun_margin", "rerun_passes", self._rerun_margin)}

    def accuracy(self) -> Findings:
        exact = self._forward.run(self._model, self._inputs, exact=True)
        with _freeing(exact):
            with_tf32 = without = self._margin(self._official, exact)
            if self._device.type == "cuda" and self._watcher.may_use_cudnn:
                with _freeing(self._forward.run(self._model, self._inputs, tf32=False)) as strict:
                    without = self._margin(strict, exact)
        # The harness does not reseed, so on a random model even an exact candidate differs as a rerun does.
        rerun = self._rerun_margin
        return {
            **_judged("reference_margin", "exact_passes", with_tf32),
            "reference_margin_no_tf32": _rounded_up(without),
            "refereeable": None if rerun is None else max(without, rerun) <= REFEREEING_TOLERANCE,
        }

    def use_of_inputs(self) -> Findings:
        others = self._forward.inputs(SECOND_TRIAL)
        if others.equal(self._inputs):
            return {}
        outputs = self._forward.run(self._model, others)
        # A constant must fit both draws. Otherwise any single-number output would be matched by a constant.
        both = margins.extremes(
            [torch.tensor([self._extremes, margins.extremes(outputs)], dtype=torch.float64)]
        )
        return _judged("inputs_margin", "ignores_inputs", self._distance(outputs)) | _constants(*both)

    def use_of_weights(self) -> Findings:
        if not (state := weights_of(self._model)):
            return {}
        other = self._forward.model(WEIGHTS_SEED + 1)
        unseeded = all(map(torch.equal, state, weights_of(other)))
        if unseeded:
            if not (weights := [x for x in other.parameters() if x.is_floating_point()]):
                return {}
            for x in weights:
                x.addcmul_(torch.randn_like(x), x.abs() + 1, value=_PERTURBATION)
        distance = self._distance(self._forward.run(other, self._inputs))
        return {**_judged("weights_margin", "ignores_weights", distance), "weights_perturbed": unseeded}

    def casting(self) -> Findings:
        if self._inputs.all_floats:
            return {"cast_breaks": False}
        try:
            distance = self._distance(self._forward.run(self._model, self._inputs, cast_all=True))
        except Exception as error:
            if lacks_memory(error):
                raise
            return {"cast_breaks": True, "cast_error": describe_error(error)}
        return {"cast_breaks": distance > OFFICIAL_TOLERANCE, "cast_margin": _rounded_up(distance)}

    def _distance(self, outputs: Outputs) -> float:
        """The margin of some outputs against the official ones. It frees `outputs`."""
        with _freeing(outputs):
            return self._margin(self._official, outputs)

    def _margin(self, reference: Outputs, candidate: Outputs) -> float:
        return self._forward.fitting(lambda: margins.margin(reference, candidate, self._device))


@contextlib.contextmanager
def _freeing(outputs: Outputs) -> Iterator[Outputs]:
    try:
        yield outputs
    finally:
        outputs.clear()


def _least_bytes(problem: ProblemFile) -> int:
    """Estimate the memory that the fp64 run needs, temporaries aside, by running on meta tensors."""
    meta = torch.device("meta")
    inputs = weights = outputs = 0
    # Code that reads a tensor's values fails on meta tensors. A real error will recur in the real run.
    with contextlib.suppress(Exception):
        arguments = problem.arguments(FIRST_TRIAL, meta)
        inputs = budget.size_of(tree_leaves(arguments))
        model = problem.model(WEIGHTS_SEED, meta)
        weights = budget.size_of(weights_of(model))
        if inputs + weights > _WORTH_TRACING_BYTES:
            outputs = budget.size_of(flatten_outputs(model(*arguments)))
    return 3 * weights + outputs + 2 * inputs + max(inputs, 2 * outputs)


def _constants(least: float, greatest: float) -> Findings:
    """Find whether zeros, or the best constant, would pass for an output with these extremes.

    The best constant is the midpoint, at any tolerance under 1.
    """
    best = least / 2 + greatest / 2
    return {
        "constant": best if math.isfinite(best) else None,
        **_judged("zeros_margin", "zeros_pass", margins.constant_margin(0, least, greatest)),
        **_judged("constant_margin", "constant_passes", margins.constant_margin(best, least, greatest)),
    }


def _judged(margin_field: str, verdict_field: str, margin: float) -> Findings:
    return {margin_field: _rounded_up(margin), verdict_field: margin <= OFFICIAL_TOLERANCE}


def _rounded_up(margin: float) -> float:
    """Round a margin up to three significant digits, which keeps its verdict at a tolerance such as 5e-4."""
    return float(_ROUNDING_UP.create_decimal(repr(margin)))


def _reason(doing: str, error: BaseException) -> str:
    if isinstance(error, BaselineError):
        return str(error)
    if lacks_memory(error):
        return f"it does not fit the device: {doing} ran out of memory"
    return f"{doing} raised {describe_error(error)}"
