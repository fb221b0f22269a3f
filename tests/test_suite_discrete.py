"""A varied call blames no correct way to round or to break a tie, and still shows seeded faults."""

import itertools

import pytest
import torch
from discrete import Operator
from discrete.quantisers import QUANTISERS
from discrete.routers import ROUTERS

from kernelmut.worker import standalone
from kernelmut.workflows.pytest_audit import variation
from kernelmut.workflows.pytest_audit.messages import RunCall
from kernelmut.workflows.pytest_audit.worker.prober import Prober

OPERATORS, IN_PLACE = QUANTISERS | ROUTERS, {}


def launcher(x):
    outputs = standalone.outputs(IN_PLACE["code"](x.float(), *IN_PLACE["further"]))
    return [y.to(like.dtype) for y, like in zip(outputs, standalone.outputs(reference(x)), strict=True)]


def reference(x):
    return IN_PLACE["reference"](x, *IN_PLACE["further"])


def judged(name, folder, device, *, by_reference, dtype="float32", rows=None, original=None):
    """The correct implementations that get a witness, the faults that do, and the parts that disagree."""
    operator = OPERATORS[name]
    further = [x.to(device) for x in operator.further_inputs(torch.Generator().manual_seed(0))]
    IN_PLACE.update(reference=operator.reference, further=further)
    x = {"name": "x", "keyword": False, "shape": [rows or operator.shape[0], operator.shape[1]]}
    x |= {"dtype": dtype, "requires_grad": False, "low": -3.0, "high": 3.0, "normalised": False}
    [entry, *_] = variation.entries(
        [{"module": __name__, "name": "launcher", "arguments": [x]}], variation.ON_GPU
    )
    prober = Prober(folder, {"module": __name__, "name": "reference", "folder": ""}, lambda _: None)
    others, witnessed, disagrees = dict(enumerate(operator.right)) | operator.wrong, set(), set()
    for at, probe in enumerate(entry.probes(variation.CallSetting(0, dtype, entry._own_sizes()), None)):
        IN_PLACE["code"] = original or operator.right[0]
        run = prober.run_original(probe, [], by_reference=by_reference)
        gate = prober.gate(probe, run, (), is_plain=not at, by_reference=by_reference)
        disagrees.update(gate["disagrees"])
        for key, IN_PLACE["code"] in others.items() if gate["parts"] else ():
            if (
                key not in witnessed
                and prober.attempt(RunCall(probe, run.effects, []))["outcome"] == "failed"
            ):
                witnessed.add(key)
    return witnessed - operator.wrong.keys(), witnessed & operator.wrong.keys(), disagrees


@pytest.mark.parametrize("by_reference", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("int4 in bytes", "float32"), ("int4 in words", "float16"), ("top-k, then softmax", "float32")],
)
def test_packed_codes_and_tied_experts_give_faults_a_witness_and_nothing_else(
    name, dtype, by_reference, tmp_path, device
):
    alarms, caught, disagrees = judged(name, tmp_path, device, by_reference=by_reference, dtype=dtype)

    assert not alarms and not disagrees and caught == set(OPERATORS[name].wrong)


@pytest.mark.parametrize("rows", [1, 24])
def test_the_order_of_an_unsorted_top_k_is_no_difference_from_the_reference(rows, tmp_path, device):
    alarms, _, disagrees = judged("grouped and unsorted", tmp_path, device, by_reference=True, rows=rows)

    assert not alarms and not disagrees


def test_an_original_that_picks_the_wrong_expert_still_differs_from_its_reference(tmp_path, device):
    wrong = ROUTERS["top-k, then softmax"].wrong["the best is passed over"]

    assert "values" in judged("top-k, then softmax", tmp_path, device, by_reference=True, original=wrong)[2]


def test_a_generated_test_leaves_out_an_index_among_tied_zeros_but_no_mask_at_a_zero():
    x = torch.tensor([[0.0, -1.0, 0.0], [0.0, 2.0, 1.0]])

    assert standalone.near_ties(1e-4, lambda x: x.argmax(1), x)[0].tolist() == [True, False]
    assert not standalone.near_ties(1e-4, lambda x: x > 0, x)[0].any()


def test_indices_that_differ_between_two_runs_on_the_same_inputs_are_never_compared(
    tmp_path, device, monkeypatch
):
    def racing(x):
        # As after an atomic counter, the first two places go to either of two tokens.
        order = torch.arange(x.shape[1], device=x.device)
        order[:2] = order[:2].roll(next(runs))
        return order

    def other_order(x):
        return torch.arange(x.shape[1], device=x.device).flip(0)

    runs = (at % 3 for at in itertools.count())
    monkeypatch.setitem(OPERATORS, "race", Operator(other_order, [racing, other_order], {}))

    assert not judged("race", tmp_path, device, by_reference=False)[0]
