"""Is this kernel correct?"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypedDict, Unpack

from kernelmut.api.arguments import AnyPath, Names, listed
from kernelmut.api.init import infer_for_check
from kernelmut.errors import InputError, match_name
from kernelmut.spec.probes.recipe import IN_BOUNDS, NAN
from kernelmut.spec.targets.project_code import split_function
from kernelmut.substrate import CLAIMS
from kernelmut.support import syntax
from kernelmut.workflows.check.results import (
    OPTIONAL_LAYERS,
    CheckResult,
    Failure,
    Finding,
    FindingKind,
    Gap,
    Layer,
    Verdict,
)

if TYPE_CHECKING:
    from kernelmut.workflows.check.saved_failure import FailureReplay
    from kernelmut.workflows.check.session import CheckWorkers

DEFAULT_TIMEOUT = 20.0
_WORST_FIRST = (Verdict.FAIL, Verdict.ERROR, Verdict.UNREFEREEABLE, Verdict.INCOMPLETE, Verdict.PASS)
PRECISIONS = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}

CHECK_CLAIMS = (*CLAIMS, NAN, IN_BOUNDS)
"""The kinds of input that `check` tries only when the user claims them."""


class CheckOptions(TypedDict, total=False):
    """The keyword arguments of `Checker.check`."""

    example: str | None
    kernelbench: AnyPath | None
    out: AnyPath | None
    weights: Mapping[str, str] | None
    invariants: Names
    claims: Names
    skip: Names
    precision: str | None
    allow_scaled: bool
    full_precision: bool
    official_sizes: bool
    keep_going: bool
    diagnose: bool
    probes: int | None
    configs: int | None
    timeout: float


class Checker:
    """Checks candidates one after another, reusing one worker process. Use it as a context manager.

    If a candidate crashes, hangs or changes PyTorch's state, the worker is replaced, so later results are
    unaffected. This is no security sandbox: a candidate runs with all of the caller's rights. A Checker runs
    one call at a time, so use several to work in parallel. `gpu_memory` caps this Checker's GPU memory, in
    bytes.
    """

    def __init__(self, device: str = "auto", *, gpu_memory: int | None = None) -> None:
        from kernelmut.workflows.check.session import CheckWorkers

        self._workers: CheckWorkers | None = CheckWorkers(device, gpu_memory)
        self._turn = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        workers, self._workers = self._workers, None
        if workers:
            workers.close()

    @property
    def device(self) -> str:
        """The device's name. Reading it blocks until the workers have imported their libraries."""
        with self._turn:
            return self._open_workers().device.name

    def _open_workers(self) -> CheckWorkers:
        if self._workers is None:
            raise InputError("this Checker is closed")
        return self._workers

    def check(
        self,
        candidate: AnyPath,
        reference: AnyPath,
        *,
        example: str | None = None,
        kernelbench: AnyPath | None = None,
        out: AnyPath | None = None,
        weights: Mapping[str, str] | None = None,
        invariants: Names = (),
        claims: Names = (),
        skip: Names = (),
        precision: str | None = None,
        allow_scaled: bool = False,
        full_precision: bool = False,
        official_sizes: bool = False,
        keep_going: bool = False,
        diagnose: bool = True,
        probes: int | None = None,
        configs: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> CheckResult:
        """Judge a `ModelNew` file or a `file.py:function` against a problem file, a problem or a substrate.

        With `example`, a call such as `f(torch.randn(64, 1000))`, the reference is a `file.py:function` too.
        `out` is a folder for saved failures. `weights` maps the candidate's weight names to the reference's.
        `claims` names what else the kernel supports: strides, float16, bfloat16, huge-tensors, nan or
        in-bounds.
        `skip` names layers of tests to leave out.
        `precision` casts inputs and weights to fp32, fp16 or bf16, and `full_precision` allows no TF32.
        `allow_scaled` accepts a pass without the probes that are too large or too slow for this device.
        `official_sizes` tries no other sizes, and `keep_going` goes on after a crash or a hang.
        `diagnose` looks for every fault, shrinks its probe, and finds what triggers it. Turn it off to stop
        at the first fault, which is enough for a reward.
        `probes` and `configs` cap the small probes and the autotune configs.
        `timeout` is the limit in seconds for one call of the candidate.
        """
        from kernelmut.workflows.check import lookup
        from kernelmut.workflows.check.messages import CheckRequest
        from kernelmut.workflows.check.run import run_check
        from kernelmut.workflows.check.steps import CheckLimits

        for name, most in (("probes", probes), ("configs", configs)):
            if most is not None and not (isinstance(most, int) and most >= 1):
                raise InputError(f"{name} must be a whole number of at least 1, not {most!r}")
        if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise InputError(f"the timeout must be a number of seconds above 0, not {timeout!r}")
        skipped = frozenset(
            Layer(match_name("layer to skip", name, OPTIONAL_LAYERS)) for name in listed(skip)
        )
        claimed = [match_name("claim", name, CHECK_CLAIMS) for name in listed(claims)]
        accused = lookup.candidate_named(str(candidate))
        dtype = None if precision is None else PRECISIONS[match_name("precision", precision, PRECISIONS)]
        with self._turn, self._reference(str(candidate), str(reference), example, out) as (named, noted):
            against = lookup.reference_named(named, accused, Path(kernelbench) if kernelbench else None)
            request = CheckRequest(
                accused,
                against,
                lookup.key_of(against),
                dict(weights or {}),
                listed(invariants),
                full_precision,
                timeout=min(timeout, 1e5),
                precision=dtype,
            )
            own = lookup.describing(against, accused)
            limits = CheckLimits(skipped, official_sizes, probes, configs, keep_going, allow_scaled, diagnose)
            result = run_check(
                self._open_workers(),
                request,
                dataclasses.replace(limits, excluded=own.excludes if own else ()),
                [*(own.supports if own else ()), *claimed],
                None if out is None else Path(out),
            )
            return dataclasses.replace(result, findings=[*result.findings, *noted])

    @contextlib.contextmanager
    def _reference(
        self, candidate: str, reference: str, example: str | None, out: AnyPath | None
    ) -> Iterator[tuple[str, list[Finding]]]:
        """The reference's name. With an example, that is an inferred schema's file, with its findings."""
        from kernelmut.workflows.infer.schema import LEFT_OUT

        if example is None:
            yield reference, []
            return
        with (
            contextlib.nullcontext(out) if out else tempfile.TemporaryDirectory(prefix="kernelmut-") as folder
        ):
            schema = infer_for_check(Path(folder), candidate, reference, example, self._open_workers())
            notes = (note[0].lower() + note[1:-1] for note in schema.notes if note.startswith(LEFT_OUT))
            yield schema.file, [Finding(FindingKind.HELD_FIXED, note) for note in notes]

    def replay(self, failure: AnyPath, *, kernelbench: AnyPath | None = None) -> FailureReplay:
        """Run a saved failure's probe again, on the candidate's file as it is now."""
        from kernelmut.workflows.check.saved_failure import SavedFailure

        saved = SavedFailure.read(Path(failure), Path(kernelbench) if kernelbench else None)
        with self._turn:
            return saved.replay(self._open_workers())


def check(
    candidate: AnyPath,
    reference: AnyPath | None = None,
    *,
    device: str = "auto",
    gpu_memory: int | None = None,
    progress: Callable[[str, str, int, int], None] | None = None,
    **options: Unpack[CheckOptions],
) -> CheckResult:
    """Check one candidate in fresh workers. This runs the candidate's code, in no sandbox.

    The options are those of `Checker.check`. `candidate` may also be the directory of a KernelBench run,
    whose file names say which problem each solves. The directory gets the worst verdict of its files. After
    Ctrl-C its result holds the files judged so far, and is never a pass.
    """
    from kernelmut.workflows.check import lookup
    from kernelmut.workflows.check.messages import Candidate

    is_run = Path(candidate).is_dir()
    if is_run:
        pairs = lookup.candidates_in(Path(candidate), None if reference is None else str(reference))
    elif reference is None:
        raise InputError("name what to check against, as in --reference problem.py")
    else:
        pairs = [(Path(candidate), str(reference))]
    # Reject bad arguments before starting a worker.
    checkout = options.get("kernelbench")
    for against, file in {against: file for file, against in pairs}.items():
        accused = Candidate(file) if is_run else lookup.candidate_named(str(file))
        if options.get("example") is None:
            lookup.reference_named(against, accused, Path(checkout) if checkout else None)
        else:
            for function in (str(file), against):
                split_function(function, Path())
    progress = progress or (lambda *_: None)
    started, results = time.perf_counter(), list[CheckResult]()
    stopped = None
    with Checker(device, gpu_memory=gpu_memory) as checker:
        try:
            for file, against in pairs:
                progress(file.name, "", 0, 1)
                if not is_run:
                    return checker.check(file, against, **options)
                results.append(_one_of_many(checker, file, against, options))
                progress("", "candidates", len(results), len(pairs))
        except KeyboardInterrupt:
            if not results:
                raise
            stopped = f"it was interrupted after {len(results)} of {len(pairs)} candidates"
    verdicts = [each.verdict for each in results] + ([Verdict.INCOMPLETE] if stopped else [])
    return CheckResult(
        candidate=str(Path(candidate).resolve()),
        reference=str(reference or "each file's own problem"),
        verdict=min(verdicts, key=_WORST_FIRST.index),
        failures=[failure for each in results for failure in each.failures],
        findings=[],
        scaled=any(each.scaled for each in results if each.verdict == Verdict.PASS),
        seconds=round(time.perf_counter() - started, 3),
        device=results[0].device,
        reason=stopped,
        probes=sum(each.probes for each in results),
        candidates=results,
        narrowed=results[0].narrowed,
    )


def replayed_failure(path: Path, device: str, kernelbench: AnyPath | None) -> FailureReplay | None:
    """Replay a failure that `check` saved. None if the file is something else."""
    from kernelmut.workflows.check.saved_failure import SavedFailure, is_failure

    if not is_failure(path):
        return None
    # A damaged file is refused before any worker starts.
    SavedFailure.read(path, Path(kernelbench) if kernelbench else None)
    with Checker(device) as checker:
        return checker.replay(path, kernelbench=kernelbench)


def _one_of_many(checker: Checker, file: Path, reference: str, options: CheckOptions) -> CheckResult:
    """Check one file of a run directory. An unusable file gets a verdict, so that the others still run."""
    from kernelmut.workflows.check.messages import NeedsProblemFile

    def ending(verdict: Verdict, reason: str, failures: list[Failure]) -> CheckResult:
        return CheckResult(str(file), reference, verdict, failures, [], True, 0.0, checker.device, reason)

    try:
        syntax.read_source(file)
    except InputError as unreadable:
        return ending(Verdict.ERROR, str(unreadable), [Failure(Layer.RUNS, str(unreadable), beyond=[])])
    try:
        return checker.check(file, reference, **options)
    except NeedsProblemFile as lack:
        return dataclasses.replace(ending(Verdict.INCOMPLETE, str(lack), []), gaps=[Gap(str(lack))])
