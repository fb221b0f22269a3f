"""A test that is generated from a matrix allows what the oracle does, and still catches what was measured."""

import itertools

import pytest
import torch
from discrete.judging import NORMAL, drawn
from discrete.quantisers import QUANTISERS
from discrete.routers import ROUTERS
from test_generated_calls import last_line

from kernelmut import api
from kernelmut.analysis.scoring.summary import judge
from kernelmut.errors import InputError
from kernelmut.matrix.store import shipped_matrix
from kernelmut.matrix.tables import Matrix
from kernelmut.matrix.witness import WitnessDefinition
from kernelmut.output.tests import pytest_suite
from kernelmut.output.tests.pytest_cases import Leeway
from kernelmut.output.tests.pytest_choice import ProbeOffer
from kernelmut.output.tests.pytest_statements import _excuses
from kernelmut.output.tests.worker import leeway_of
from kernelmut.spec.probes.recipe import Values
from kernelmut.substrate import Substrate, Tensor
from kernelmut.support.python_text import lines_of
from kernelmut.worker import standalone
from kernelmut.worker.oracle.exact import Reference

OPERATORS = QUANTISERS | ROUTERS


def leeway(reference, inputs):
    tensors = {f"x{at}": Tensor(()) for at in range(len(inputs))}
    schema = Substrate("", "", "", {}, tensors, reduces=[str(inputs[0].shape[-1])])
    return leeway_of(Reference(reference, schema, inputs, {}))


def accepts(function, reference, inputs, found):
    """Whether the statements that a generated test has for this leeway accept the function's outputs."""
    pairs = zip(standalone.run(function, *inputs), standalone.run(reference, *inputs), strict=True)
    names = {"actual": [y.to(like.dtype) for y, like in pairs]}
    names["expected"] = standalone.in_fp64(reference, *inputs)
    lines = itertools.chain.from_iterable(lines_of(each, 0) for each in _excuses(found))
    exec("\n".join(lines), dict(vars(standalone)), names)
    try:
        standalone.assert_close(names["actual"], names["expected"], 1e-4, 1e-6)
    except AssertionError:
        return False
    return True


def on_boundaries(device):
    """Values whose int4 codes are whole in the first group, and halves in the second."""
    halves = torch.cat([torch.arange(-7, 8) - 0.5, torch.tensor([7.0])]).clamp(min=-7)
    return [torch.stack([halves.round(), halves]).reshape(1, 32).to(device)]


@pytest.mark.parametrize(
    "name", ["int4 in bytes", "int4 in words", "int4 and back", "int8 by a bare cast", "grouped and unsorted"]
)
def test_every_correct_implementation_passes_and_every_fault_fails(name, device):
    operator = OPERATORS[name]
    inputs = drawn(operator, NORMAL, device=device)
    if "int4" in name:
        inputs = [torch.cat([on_boundaries(device)[0], inputs[0][:4, :32]])]
    found = leeway(operator.reference, inputs)

    assert not all(accepts(each, operator.reference, inputs, []) for each in operator.right)
    assert all(accepts(each, operator.reference, inputs, found) for each in operator.right)
    assert not any(accepts(each, operator.reference, inputs, found) for each in operator.wrong.values())


def test_tied_indices_and_too_many_open_codes_give_no_test(device):
    router = OPERATORS["top-k, then softmax"]

    assert leeway(router.reference, drawn(router, NORMAL, device=device)) == []
    assert leeway(router.reference, drawn(router, Values("ties"), device=device)) is None
    assert leeway(OPERATORS["int4 and back"].reference, [on_boundaries(device)[0].repeat(64, 1)]) is None


def test_elements_that_the_reference_leaves_uninitialised_are_not_compared(device):
    def padded(x, fill=None, factor=2):
        y = x.new_empty(2, 4) if fill is None else x.new_full((2, 4), fill)
        y[:, :3] = factor * x
        return y

    found = leeway(padded, inputs := [torch.ones(2, 3, device=device)])

    assert found == [Leeway(0, anything=[(3, 4), (7, 8)], between=[], in_bits=[])]
    assert accepts(padded, padded, inputs, found) and accepts(lambda x: padded(x, 9.0), padded, inputs, found)
    assert not accepts(lambda x: padded(x, factor=2.01), padded, inputs, found)


SOURCE = """
import torch, triton
import triton.language as tl
from kernelmut.substrate import Dim, Substrate, Tensor

@triton.jit
def kernel(x_ptr, best_ptr, y_ptr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * BLOCK + at)
    tl.store(best_ptr + row, tl.argmax(x, 0, tie_break_left=True))
    tl.store(y_ptr + row, 2 * tl.max(x))

def launch(x):
    best, y = x.new_empty(len(x), dtype=torch.int64), x.new_empty(len(x) + 2)
    kernel[(len(x),)](x.contiguous(), best, y, 8)
    return best, y

def reference(x):
    y = x.new_empty(len(x) + 2)
    y[:-2] = 2 * x.amax(1)
    return x.argmax(1), y

S = Substrate("s", "launch", "reference", {"rows": Dim()}, {"x": Tensor(["rows", "8"])})
"""


def test_written_tests_pass_another_correct_kernel_and_fail_a_fault(tmp_path, device):
    (file := tmp_path / "ops.py").write_text(SOURCE)
    api.run(file, tmp_path / "matrix", rules="drop-store", device=device)
    suite = api.synth(matrix=tmp_path / "matrix", format="pytest", out=(out := tmp_path / "test_ops.py"))
    assert suite.detection == 1 and not suite.not_covered and "anything=[" in out.read_text()

    other = SOURCE.replace("left=True", "left=False").replace("), x.new_empty(len", "), x.new_ones(len")
    file.write_text(other)
    assert last_line(out, device).startswith("1 passed")
    file.write_text(SOURCE.replace("2 * tl.max", "tl.max"))
    assert last_line(out, device).startswith("1 failed")


def test_a_fault_that_shows_only_on_withdrawn_probes_is_named_and_counts_as_missed(monkeypatch):
    [judged] = judge([next(iter(Matrix(shipped_matrix()).problems()))], WitnessDefinition.ORACLE)
    offer = ProbeOffer.of(judged, judged.problem.target)
    counts = offer.instance.kills.sum(axis=1)
    rarest = min(counts.nonzero()[0], key=counts.__getitem__)
    tied = [at for at, kills in zip(offer.probes, offer.instance.kills[rarest], strict=True) if kills]

    def export(withdrawn):
        monkeypatch.setattr(pytest_suite, "leeway_on", lambda _, at, __: None if at in withdrawn else ())
        return pytest_suite.export([judged], Matrix(shipped_matrix()).environment, None, None, None)

    whole, rest = export([]), export(tied)

    assert not whole.not_covered and offer.faults[rarest].mutant.id in rest.not_covered
    assert (rest.scored, rest.detected) == (whole.scored, whole.detected - len(rest.not_covered))
    with pytest.raises(InputError, match="could reject a correct kernel"):
        export(offer.probes)
