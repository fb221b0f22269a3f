"""One input of an operator, judged both as the census and as `check` would judge it."""

import torch

from kernelmut.runtime import readings
from kernelmut.spec.probes import pool
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.substrate import Substrate, Tensor
from kernelmut.worker.inputs import draw_values
from kernelmut.worker.low_bit import is_code
from kernelmut.worker.oracle.comparers import take_readings
from kernelmut.worker.oracle.exact import Reference, flatten_outputs
from kernelmut.worker.oracle.oracle import Oracle, scale_of
from kernelmut.workflows.check.worker.answer import ExactAnswer
from kernelmut.workflows.check.worker.decision import rule
from kernelmut.workflows.check.worker.noise import NoiseSetting
from kernelmut.workflows.check.worker.outputs import Flattened

NORMAL = Values("normal")
POOL_VALUES = [*pool._PLAIN_VALUES, *pool._OTHER_VALUES]


def drawn(operator, values, dtype="float32", seed=0, device="cpu"):
    generator, x = torch.Generator().manual_seed(seed), torch.empty(operator.shape)
    draw_values(x, values, generator)
    return [each.to(device) for each in (x.to(getattr(torch, dtype)), *operator.further_inputs(generator))]


class Judges:
    def __init__(self, function, inputs, values=NORMAL, *, declared=False, **schema):
        device, tensors = inputs[0].device, {f"x{at}": Tensor(()) for at in range(len(inputs))}
        substrate = Substrate("", "", "", {}, tensors, reduces=[str(inputs[0].shape[-1])], **schema)
        result = Flattened(function, device)
        self.inputs, reference = inputs, Reference(result, substrate, inputs, {})
        self._answer, self._oracle = ExactAnswer(device, reference, result), Oracle.of(device, reference)
        probe = Probe({}, dict.fromkeys(tensors, values), 0, 0, dtype=self._answer.dtype)
        conditioning = self._oracle.conditioning(reference, probe, scale_of(reference.exact()))
        self.invalid, self._allowance = conditioning.why_invalid(), conditioning.allowance()
        self._setting = NoiseSetting(reference, probe, declared, lambda: None, lambda: True)

    def on(self, function):
        """The verdicts on an implementation, which computes in fp32 and rounds once."""
        return self.verdicts(function(*(x if is_code(x.dtype) else x.float() for x in self.inputs)))

    def stored_error(self, output):
        """The error that the census stores in a cell."""
        judge = self._oracle.judge(self._allowance)
        found = take_readings(output.device, judge.readings, lambda out: judge.measure(out, [output]))
        return found[readings.ERROR]

    def verdicts(self, result):
        """What the census and `check` say: `right`, `wrong`, or None if the input proves nothing."""
        pairs = zip(flatten_outputs(result), self._answer.control, strict=True)
        outputs = [y.to(like.dtype) for y, like in pairs]
        is_wrong = self._oracle.read(outputs, self._allowance)[readings.WRONG]
        decision = rule(self._answer, outputs, frozenset(), self._setting)
        return (
            None if self.invalid else "wrong" if is_wrong else "right",
            "wrong" if decision.wrong else "right" if decision.right else None,
        )
