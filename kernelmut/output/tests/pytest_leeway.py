"""Ask the oracle what else a correct kernel may give on a probe, so that the probe's test allows it.

A reference's choices, such as a rounding or a tie, may go either way, and its uninitialised elements may hold
anything. A test that has this *leeway* rejects what the oracle does, and so catches what was measured.
"""

import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kernelmut.errors import BaselineError
from kernelmut.output.tests.pytest_cases import Leeway
from kernelmut.output.tests.pytest_choice import ProbeOffer
from kernelmut.output.tests.pytest_probes import reference_code
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.jobs import Job
from kernelmut.runtime.probe_jobs import MemoryTier, Program, Subject
from kernelmut.runtime.retries import until_conclusive
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.workflows.census.plan import subject_of, write_program

_TIMEOUT_SECONDS = 600.0
_CHOOSES = re.compile(
    r"int\d|float8|\.(long|int|indices)\b|arg(max|min)|topk|sort|bucketize|kthvalue"
    r"|round|floor|ceil|trunc|empty"
)
"""Matches the code of a reference that may make a choice, or leave elements uninitialised."""


@dataclass(frozen=True)
class LeewayJob(Job):
    """A job that yields the list of a probe's `Leeway`s, or nothing if a test cannot state them."""

    handler = "kernelmut.output.tests.worker:find_leeway"
    subject: Subject
    probe: Probe


def leeway_on(offer: ProbeOffer, at: int, executor: Callable[[], Executor]) -> Sequence[Leeway] | None:
    """The leeway of each output that has any. None if a test cannot state it, and so cannot use the probe."""
    problem, target = offer.problem, offer.target
    if not target.substrate.reference:
        return ()
    # An infinite error marks an original that is right only thanks to an open choice.
    took_one = np.isinf(problem.cells["error"][problem.original, at, 0, 0])
    may_choose = took_one or _CHOOSES.search(reference_code(target))
    is_bundled = target.location != str(target.path)
    if is_bundled and not took_one and (target.substrate.defines_ties or not may_choose):
        return ()
    try:
        found = _ask(executor(), offer, probe_from_recipe(problem.probes[at].recipe))
    except Exception as error:
        # Tests can be written on a machine that cannot run them, unless they may need leeway.
        if not may_choose:
            return ()
        raise BaselineError(
            f"the reference of {target.id} must run here, to show which of its results are open: {error}"
        ) from error
    return found[0] if found else None


def _ask(executor: Executor, offer: ProbeOffer, probe: Probe) -> list[Any]:
    target = offer.target
    with tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch:
        # Run the file that the test will import, and never the source that the matrix holds.
        program = write_program(Path(scratch), 0, target, None) if target.project else Program(0, target.path)
        job = LeewayJob(subject_of(target, program), probe)

        def attempt(fresh: bool) -> list[Any]:
            with executor.pools[MemoryTier.SMALL].lease(target.id, fresh=fresh) as worker:
                return list(worker.stream(job, _TIMEOUT_SECONDS))

        return until_conclusive(attempt)
