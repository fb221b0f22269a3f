"""The oracle raises no false alarm on correct code written in other ways, and still sees small faults."""

import dataclasses
import importlib

import pytest
import torch
from independent import INDEPENDENT
from independent.orders import sequential_scan, sequential_sum

from kernelmut.runtime import readings
from kernelmut.spec.allowance import Conditioning
from kernelmut.spec.probes.directed import EditSite, aimed_probes
from kernelmut.spec.probes.pool import in_direction, probe_pool, scale_probe
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.probes.variants import variant_probes
from kernelmut.spec.targets.target import bundled_targets, resolve
from kernelmut.worker.inputs import draw_inputs, keyword_options
from kernelmut.worker.launcher_calls import as_probed
from kernelmut.worker.low_bit import computable
from kernelmut.worker.oracle import exact
from kernelmut.worker.oracle.exact import Reference, flatten_outputs
from kernelmut.worker.oracle.oracle import Oracle, operator_scale

pytestmark = pytest.mark.slow

TARGETS = {target.substrate.name: target for target in bundled_targets()}
# The pool's own seeds, and on a GPU two more sets that no mutant ever meets.
RUNS = [("cpu", 0), *(pytest.param("cuda", offset, marks=pytest.mark.gpu) for offset in (0, 101, 202))]


class Case:
    def __init__(self, target, probe, device, function=None):
        module = importlib.import_module(f"kernelmut.substrates.{target.path.stem}")
        function = function or getattr(module, target.substrate.reference)
        self.inputs = draw_inputs(target.substrate, probe, device)
        self.options = keyword_options(target.substrate, probe)
        self.reference = Reference.on(function, target.substrate, probe, self.inputs)
        self.dtypes = [y.dtype for y in self.reference.in_working_dtype()]
        self.target, self.probe = target, probe
        self.oracle = Oracle.of(torch.device(device), self.reference)
        standard = in_direction(scale_probe(target), target.substrate, backward=probe.backward)
        scale = operator_scale(function, target.substrate, standard, torch.device(device))
        # The bundled kernel is left out of the noise, which makes the threshold its narrowest.
        conditioning = self.oracle.conditioning(self.reference, probe, scale)
        self.invalid, self.allowance = conditioning.why_invalid(), conditioning.allowance()

    def is_witness(self, function):
        function = as_probed(function, self.target.substrate, self.probe)
        # Correct code for a half type computes in fp32, and rounds once.
        widened = [x.float() if x.is_floating_point() else x for x in self.inputs]
        outputs = flatten_outputs(function(*widened, **self.options))
        outputs = [y.to(dtype) for y, dtype in zip(outputs, self.dtypes, strict=True)]
        return not self.invalid and bool(self.oracle.read(outputs, self.allowance)[readings.WRONG])


def probe_of(target, values, **sizes):
    return Probe(sizes, dict.fromkeys(target.substrate.tensors, values), 5, 6, target.options)


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(("device", "offset"), RUNS)
def test_independent_implementations_are_never_witnessed(name, device, offset, record_property):
    target, implementations = TARGETS[name], INDEPENDENT[name]
    assert len(implementations) >= 3

    def slightly_wrong(*inputs, **options):
        right = flatten_outputs(implementations[0](*inputs, **options))
        return [computable(each) * 1.001 if each.is_floating_point() else each + 1 for each in right]

    alarms, valid, caught = [], 0, 0
    aimed = [(str(aim.probe), aim.probe) for aim in aimed_probes(target, EditSite())]
    pool = [*probe_pool(target), *variant_probes(target), *aimed]
    if device == "cpu":
        # On two cores, every third of the smaller probes must do.
        pool = [each for each in pool if target.elements(each[1].sizes) <= 30_000][::3]
    for probe_name, probe in pool:
        seeds = {"seed": probe.seed + offset, "weight_seed": probe.weight_seed + offset}
        case = Case(target, dataclasses.replace(probe, **seeds), device)
        valid += not case.invalid
        caught += case.is_witness(slightly_wrong)
        alarms += [(probe_name, each) for each in implementations if case.is_witness(each)]
    record_property("comparisons", valid * len(implementations))
    assert alarms == []
    assert valid >= 0.7 * len(pool)
    assert caught >= 5


@pytest.mark.parametrize("shape", [(3, 4000), (4000, 45)])
def test_the_sequential_sum_adds_one_term_at_a_time(shape, device):
    """That order rounds the most, so the evidence above rests on it."""
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0)).to(device)
    assert torch.equal(sequential_sum(x), sequential_scan(x)[:, -1])
    assert not torch.equal(sequential_sum(x), x.sum(-1))


@pytest.mark.parametrize("factor", [1.0, 2.0**-20, 2.0**20])
def test_scaling_an_operator_changes_no_verdict(factor):
    target = TARGETS["softmax"]
    probe = probe_of(target, Values("normal"), rows=3, cols=37)
    case = Case(target, probe, "cpu", lambda x: factor * x.softmax(1))
    assert not case.is_witness(lambda x: factor * (x - x.logsumexp(1, keepdim=True)).exp())
    assert case.is_witness(lambda x: factor * x.softmax(1) * 1.001)


def test_a_more_accurate_answer_is_no_fault():
    target = TARGETS["matmul"]
    case = Case(target, probe_of(target, Values("normal", scale=30), m=9, k=4096, n=9), "cpu")
    assert case.invalid is None
    assert not case.is_witness(lambda a, b: (a.double() @ b.double()).float())


def test_a_reference_that_narrows_is_still_evaluated_in_fp64():
    def narrowing(x):
        total = torch.zeros(len(x), 1, dtype=torch.float32)
        total += x.float().exp().sum(1, keepdim=True)
        return (x.to(torch.float16).exp() * torch.ones(1) / total).to(x.dtype)

    target = TARGETS["softmax"]
    [x] = inputs = draw_inputs(target.substrate, probe_of(target, Values("normal"), rows=3, cols=37), "cpu")
    [answer] = Reference(narrowing, target.substrate, inputs, {}).exact()
    torch.testing.assert_close(answer, x.double().softmax(1), rtol=1e-14, atol=0)


def test_an_ill_conditioned_probe_is_invalid():
    target = TARGETS["layer_norm"]
    probe = probe_of(target, Values("normal", offset=1e6), batch=2, channels=1, height=1, width=64)
    probe = dataclasses.replace(
        probe, values={**probe.values, "weight": Values("initial"), "bias": Values("initial")}
    )
    assert Case(target, probe, "cpu").invalid == "ill-conditioned"


def test_an_answer_too_large_to_scale_is_invalid():
    target = TARGETS["relu"]
    probe = probe_of(target, Values("uniform", offset=1), rows=2, cols=3)
    assert Case(target, probe, "cpu", lambda x: (x * 1e30) ** 6).invalid


def test_a_tie_is_open_unless_the_operator_defines_it():
    def last_of_the_tied(x):
        return x.shape[1] - 1 - x.flip(1).argmax(1)

    target = TARGETS["argmax"]
    probe = probe_of(target, Values("constant"), batch=1, rows=2, cols=1)
    assert Case(target, probe, "cpu").is_witness(last_of_the_tied)
    open_ties = dataclasses.replace(
        target, substrate=dataclasses.replace(target.substrate, defines_ties=False)
    )
    case = Case(open_ties, probe, "cpu")
    assert (case.invalid, case.is_witness(last_of_the_tied)) == (None, False)
    assert case.is_witness(lambda x: x.argmax(1) + 2)


def test_the_exact_answer_is_the_same_in_slices(monkeypatch):
    [target] = resolve(["L1/50"])
    case = Case(target, probe_pool(target)[0].probe, "cpu")
    whole = case.reference.exact()
    monkeypatch.setattr(exact, "_CHUNK_ELEMENTS", 1000)
    torch.testing.assert_close(case.reference.exact(), whole, rtol=1e-12, atol=1e-12)


def test_the_constants_are_frozen():
    """Changing a number here changes stored verdicts, and needs a new ORACLE_VERSION."""
    u = 2.0**-23
    base = Conditioning(
        "float32", 1, operator_scale=2, largest_input=1, largest_answer=1, movement=0, control_error=0
    )
    assert base.allowance() == (1e-4, 8 * u)
    assert dataclasses.replace(base, largest_input=100).allowance().atol == 200 * u
    assert base.allowance(original_error=3e-5).rtol == pytest.approx(3e-4)
    assert dataclasses.replace(base, terms=10**4).allowance().rtol == 5000 * u
    assert dataclasses.replace(base, terms=400, movement=1e-5).allowance().rtol == pytest.approx(2e-4)
    assert dataclasses.replace(base, terms=400, movement=1e-5, flat=True).allowance().rtol == pytest.approx(
        2e-3
    )
    assert dataclasses.replace(base, dtype="float16").allowance().rtol == 4 * 2.0**-10
    assert (base.why_invalid(1e-3), base.why_invalid(1.1e-3)) == (None, "original is inaccurate")
