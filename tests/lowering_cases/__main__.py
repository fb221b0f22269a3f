"""`python -m lowering_cases DEVICE [PREFIX]` prints each case's calls, or what went wrong, as JSON.

Triton settles at import whether it interprets, so this takes a process of its own.
"""

import importlib
import json
import os
import sys
import traceback

DEVICE, PREFIX = [*sys.argv[1:], ""][:2]
os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "cpu"))

import torch  # noqa: E402

from kernelmut.spec.targets.target import bundled_substrate  # noqa: E402
from kernelmut.worker.lowering.recording import record  # noqa: E402
from kernelmut.worker.lowering.tape import Playback  # noqa: E402
from kernelmut.worker.oracle.exact import flatten_outputs  # noqa: E402
from lowering_cases import all_cases  # noqa: E402


def launcher(name):
    target = bundled_substrate(name)
    module = importlib.import_module(f"kernelmut.substrates.{target.path.stem}")
    return getattr(module, target.substrate.launcher)


def play(case):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(DEVICE) for shape in case.shapes]
    try:
        tape = record(case.function, inputs)
        outputs = Playback.of(tape, launcher, torch.device(DEVICE), inputs).finish()
        expected = flatten_outputs(case.function(*(x.double() for x in inputs)))
        torch.testing.assert_close(outputs, expected, check_dtype=False, rtol=1e-4, atol=1e-5)
    except Exception:
        return traceback.format_exc()
    return [step.substrate for step in tape.steps if step.substrate]


print(json.dumps({name: play(case) for name, case in all_cases().items() if name.startswith(PREFIX)}))
