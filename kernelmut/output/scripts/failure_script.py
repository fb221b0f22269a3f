"""Write a saved failure as a script, after confirming that the script shows it."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kernelmut.errors import IncompleteError, InputError
from kernelmut.output.scripts.messages import DescribedInput, DescribeInputJob
from kernelmut.output.scripts.script_case import script_case
from kernelmut.output.scripts.script_text import MARK, PASSED, Script
from kernelmut.output.tests.generated_files import may_overwrite
from kernelmut.output.tests.pytest_cases import GeneratedTest, ImportedFunction
from kernelmut.output.tests.pytest_probes import rounded_up
from kernelmut.runtime.runtime import SETUP_SECONDS
from kernelmut.support.files import write_atomically, writing
from kernelmut.workflows.check.messages import CALLS, TIMED_OUT, CheckStep
from kernelmut.workflows.check.results import Layer
from kernelmut.workflows.check.saved_failure import FailureReplay, SavedFailure
from kernelmut.workflows.check.session import CheckSession, CheckWorkers

_WRONG_VALUES = ("elements are wrong",)
_WRONG_FORM = ("the shape is", "the dtypes are", "outputs, not")
_ANY_VALUES = 1e300
"""A tolerance for a failure of shapes, whose values were never judged."""
_OF_FORM = "The bug is in the shapes or dtypes of the result, so any values pass."


def require_scriptable(saved: SavedFailure, path: Path) -> None:
    """Raise if the path is not ours to write, or the failure is of a kind that no plain script can show."""
    if path.suffix != ".py":
        raise InputError(f"a script is Python, so {path} must end in .py")
    if not may_overwrite(path, MARK):
        raise InputError(f"{path} exists and kernelmut did not write it, so it is left as it is")
    if reason := _beyond_a_script(saved.step, saved.layer):
        raise _refusal(reason)


def write_script(saved: SavedFailure, workers: CheckWorkers, path: Path) -> FailureReplay:
    """Replay a failure, and write it to `path` as a script. Nothing is written unless the script shows it."""
    replay = saved.replay(workers)
    statistics, raises = replay.evidence.statistics, saved.layer == Layer.RUNS
    if not replay.reproduced:
        return replay
    if replay.message == TIMED_OUT:
        raise _refusal("the candidate hangs")
    if not (statistics or raises or saved.layer == Layer.SHAPE):
        raise _refusal(f"it takes kernelmut's own checks to see that {replay.message}")
    worst = replay.evidence.worst
    job = DescribeInputJob(saved.step.probe, worst[0].output if worst else None, saved.step.memory)
    try:
        case, inlined = script_case(saved.request, saved.step, _described(saved, workers, job))
    except InputError as error:
        raise _refusal(str(error)) from error
    if statistics:
        case = dataclasses.replace(case, rtol=rounded_up(statistics.rtol), atol=rounded_up(statistics.atol))
    else:
        case = dataclasses.replace(
            case, atol=_ANY_VALUES, has_near_ties=False, notes=[] if raises else [_OF_FORM]
        )
    device = workers.device
    header = [
        f"{saved.request.candidate.path.name} is wrong on the input below: {replay.message}.",
        f"Seen on {device.name}, with torch {device.torch} and Triton {device.triton}. This script exits"
        " with 1 while the bug is there, and with 0 once it is fixed.",
    ]
    script = Script(header, case, inlined, compares=not raises, ieee=saved.step.ieee)
    # The message starts with the exception's type, unless a kernel crashed.
    errors = (replay.message.partition(":")[0], "CUDA error", "Triton Error")
    _confirm(
        script,
        errors if raises else _WRONG_VALUES if statistics else _WRONG_FORM,
        path.parent,
        saved,
        workers,
    )
    write_atomically(path, script.text(path.parent).encode())
    return dataclasses.replace(replay, script=str(path))


def _refusal(reason: str) -> InputError:
    return InputError(f"a plain script cannot show this failure, so none was written: {reason}")


def _beyond_a_script(step: CheckStep, layer: Layer) -> str | None:
    probe = step.probe
    is_repeated = (
        step.earlier or step.rehearsed or step.warm_ups or probe.repeats > 1 or CALLS in probe.options
    )
    reasons = {
        "it is about which kernels do the work": layer == Layer.LAUNCH or step.poisons_outputs,
        "it was found by compiling for a GPU, without running": step.compiles_only,
        "it breaks an invariant, which is no comparison with the reference": step.invariant,
        "it needs a series of calls": is_repeated,
        "it needs an autotuner's trials in a fixed order": probe.cold_tuner,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _described(saved: SavedFailure, workers: CheckWorkers, job: DescribeInputJob) -> DescribedInput:
    with CheckSession(workers, saved.request) as session:
        session.open()
        answer = session.ask(job)
        # Describing a problem file imports it again, so the worker serves no further candidate.
        session.end_worker()
    if not isinstance(answer, DescribedInput):
        raise IncompleteError(f"its input could not be described: {answer}")
    return answer


def _confirm(
    script: Script, signs: tuple[str, ...], folder: Path, saved: SavedFailure, workers: CheckWorkers
) -> None:
    """Raise unless the script fails with one of these signs, and passes on the reference itself."""
    seconds = SETUP_SECONDS + 10 * saved.request.timeout
    code, said = _run(script, folder, seconds, on_gpu=workers.on_gpu)
    last = said.strip().rpartition("\n")[2]
    if code == 0:
        ties = ", or wrong only at ties and rounding boundaries, which a script does not compare"
        right = "the candidate is right in an ordinary process, without kernelmut's guarded memory"
        raise _refusal(right + ties * script.case.has_near_ties)
    if code != 1 or not any(sign in said[-4000:] for sign in signs):
        raise _refusal(f"the script failed in another way ({last or f'status {code}'})")
    code, said = _run(script._replace(case=_control(script.case)), folder, seconds, on_gpu=workers.on_gpu)
    if code != 0 or PASSED not in said:
        last = said.strip().rpartition("\n")[2]
        raise _refusal(f"the script would fail a correct candidate too ({last})")


def _control(case: GeneratedTest) -> GeneratedTest:
    """The same calls, with the reference in the candidate's place."""
    assert isinstance(case.expected, ImportedFunction) and case.reference_call
    args, kwargs, written = case.reference_call
    return dataclasses.replace(
        case, function=case.expected, module=case.reference_module, args=args, kwargs=kwargs, written=written
    )


def _run(script: Script, folder: Path, seconds: float, *, on_gpu: bool) -> tuple[int, str]:
    """Run a script from a temporary file in `folder`, and return its exit code and its output."""
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "TRITON_INTERPRET": str(int(not on_gpu))}
    environment |= {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder, prefix=".", suffix=".py") as file:
            file.write(script.text(folder))
            file.flush()
            try:
                done = subprocess.run(
                    [sys.executable, file.name],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=seconds,
                )
            except subprocess.TimeoutExpired:
                raise _refusal("the script did not finish in time") from None
    return done.returncode, (done.stdout + done.stderr).decode(errors="replace")
