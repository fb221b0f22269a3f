"""`audit --pytest` finds witnesses wherever a call enters, and `synth` writes tests that make those calls."""

import re

from test_suite_audit import audit, project  # noqa: F401

from kernelmut import api

# ruff: noqa: F811

NO_WEIGHT = "y = tl.load(x_ptr + at, mask=at < n)"
STALE_STATE = "tl.store(state_ptr + at, state, mask=at < n)"
FIRST_OFFSET = "at = tl.load(offsets_ptr) + tl.arange(0, 1024)"


def test_modules_updates_in_place_and_offsets_have_witnesses_that_tests_reproduce(project, device):
    edits = [NO_WEIGHT, STALE_STATE, FIRST_OFFSET]
    result, verdicts = audit("entered.py", edits, device, "entered.py")

    assert (result.funnel["witnessed"], result.held_fixed) == (3, [])
    assert verdicts[NO_WEIGHT].witness.call.endswith("self.weight=float32[8] in [0.5, 2))")
    assert "codes=int8[" in verdicts[STALE_STATE].witness.call
    # The suite has one sequence, and the fault needs several.
    assert re.search(r"cu_seqlens=int64\[\d+\] \{0, \d+, ", verdicts[FIRST_OFFSET].witness.call)

    api.synth_pytest("test_added.py", audit="../audit")
    again, _ = audit("test_added.py", edits, device, "entered.py", searches=False)
    assert (again.funnel["killed"], again.tests.left_out) == (3, {})
