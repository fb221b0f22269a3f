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


def test_wide_codes_and_an_argument_left_out_give_tests_that_pass(project, device):
    no_scale, no_offset = "y = tl.load(words_ptr + at, mask=at < n) >> 4 & 15", "y = y + 8"
    result, verdicts = audit("optional.py", [no_scale, no_offset], device, "optional.py")

    assert result.funnel["witnessed"] == 2
    assert "packed=int64[16] in [1." in verdicts[no_scale].witness.call
    assert "shift=None" in verdicts[no_offset].witness.call
    added = api.synth_pytest("test_added.py", audit="../audit")
    assert (added.left_out, added.not_killed, added.why_not_run) == ([], [], None)
