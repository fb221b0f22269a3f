"""An index whose bound fp32 cannot hold takes every value, and stored probes keep their numbers."""

import dataclasses
from pathlib import Path

import pytest
import torch

from kernelmut.spec.probes.pool import probe_pool
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.spec.targets.target import Target
from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor
from kernelmut.worker.inputs import draw_inputs


def drawn(bound, **changes):
    """A probe of the pool as it is read back, its indices, and those that a draw in fp32 gives."""
    substrate = Substrate("s", "f", "g", {"n": Dim()}, {"ids": Tensor(["256", "n"], "index", str(bound))})
    target = Target(Problem("s", official={"current": Official({"n": 4})}), substrate, Path("s.py"), "")
    probe = probe_from_recipe(dataclasses.replace(probe_pool(target)[0].probe, **changes).recipe)
    [ids] = draw_inputs(substrate, probe, "cpu")
    generator = torch.Generator().manual_seed(probe.seed_at(0, is_weight=False))
    return probe, ids, torch.empty(ids.shape).random_(0, bound, generator=generator).long()


pytestmark = pytest.mark.filterwarnings("ignore:.*out of bounds")


def test_a_bound_that_fp32_holds_keeps_its_version_and_numbers():
    probe, ids, in_fp32 = drawn(2**24)
    assert probe.generator == 1 and ids.equal(in_fp32)


def test_a_larger_bound_gets_odd_values_from_a_new_version():
    probe, ids, _ = drawn(2**27 + 4)
    assert probe.generator == 2 and ids.max() < 2**27 + 4
    assert (ids[ids > 2**26] % 8).unique().tolist() == list(range(8))


def test_a_stored_probe_of_the_first_version_keeps_its_numbers():
    _, ids, in_fp32 = drawn(2**27 + 4, generator=1)
    assert ids.equal(in_fp32)
