"""`audit --pytest` reaches survivors that no test runs: by other strings, long axes and guessed arguments."""

from pathlib import Path

import pytest
import torch
from test_suite_packages import package  # noqa: F401
from test_suite_variation import EveryCallLaunches

from kernelmut import api
from kernelmut.workflows.pytest_audit import guesses, run, variation
from kernelmut.workflows.pytest_audit.entries import entries_of
from kernelmut.workflows.pytest_audit.other_values import with_none, with_other_names
from kernelmut.workflows.pytest_audit.selection import EditSelection, choose_sites
from kernelmut.workflows.pytest_audit.worker.prober import Prober
from kernelmut.workflows.pytest_audit.worker.recording import Recording
from kernelmut.workflows.pytest_audit.worker.related import draw_related

# ruff: noqa: F811

FILE = str(Path(__file__).resolve())
KERNELS = """\
import triton
import triton.language as tl
from .tuning import HEURISTICS

@triton.heuristics(HEURISTICS["rows"])
@triton.jit
def kernel(x_ptr, y_ptr, weight, bias, starts, T, D, cap,
           MODE: tl.constexpr, LONG: tl.constexpr, BLOCK: tl.constexpr):
    first, at = tl.program_id(0) * T, tl.arange(0, BLOCK)
    if starts is not None:
        first = tl.load(starts + tl.program_id(0))
        T = tl.minimum(tl.load(starts + tl.program_id(0) + 1) - first, 4096)
    for row in range(first, first + T):
        x = tl.load(x_ptr + row * D + at, mask=at < D)
        if MODE == "capped":
            x = tl.minimum(x, cap)
        if weight is not None:
            x *= tl.load(weight + at, mask=at < D)
            if bias is not None:
                x = tl.maximum(x + tl.load(bias + at, mask=at < D), 0.0)
        if LONG:
            x = tl.minimum(x, 0.5)
        if MODE == "never":
            tl.static_assert(False)
            x = tl.minimum(x, 2.0)
        tl.store(y_ptr + row * D + at, x, mask=at < D)
"""
TUNING = """\
WIDEST = 3 * 1024
HEURISTICS = {"rows": {"LONG": lambda args: args["D"] > WIDEST}}
"""
LAYERS = """\
import torch, triton
from .kernels import kernel

def activate(x, mode, weight=None, bias=None, cu_seqlens=None):
    mode, _, cap = mode.partition(":")
    x, (count, T, D) = x.contiguous(), x.shape
    y = torch.empty_like(x)
    count = count if cu_seqlens is None else len(cu_seqlens) - 1
    cap = float(cap) if cap else None
    kernel[(count,)](x, y, weight, bias, cu_seqlens, T, D, cap, mode, BLOCK=triton.next_power_of_2(D))
    return y
"""
TESTS = """\
import torch
from ops.layers import activate

def test_copy():
    x = torch.rand(2, 4, 9, device="{device}")
    assert activate(x, "copy").equal(x)
"""
REFERENCE = """\
def activate(x, mode, weight=None, bias=None, cu_seqlens=None):
    return x.clamp(max=0.5) if x.shape[-1] > 3072 else x.clone()
"""


def test_branches_that_no_test_takes_are_searched_and_their_witnesses_become_tests(
    package, device, monkeypatch
):
    for name, text in {"kernels": KERNELS, "tuning": TUNING, "layers": LAYERS}.items():
        Path(f"ops/{name}.py").write_text(text)
    Path("test_layers.py").write_text(TESTS.format(device=device))
    Path("reference.py").write_text(REFERENCE)
    monkeypatch.setattr(variation.EntryFunction, "other_sizes", lambda *_: [])
    paths = [Path("ops/kernels.py")]
    sites = choose_sites(paths, EditSelection(rules=["drop-clamp"])).sites
    faults = EditSelection(ids=[site.edit.id for site in sites if not site.is_harmless])
    choices = {"device": device, "workers": 1, "reference": "reference.py:activate"}
    result = run.audit_suite(
        run.PytestRequest(paths, "test_layers.py", Path(".audit"), faults, **choices), lambda *_: None
    )

    packed, capped, biased, long, never = sorted(result.edits, key=lambda edit: edit.line)
    assert packed.status == "unwitnessed" and packed.probes and never.status == "unreached"
    assert "capped:0.3" in capped.witness.call and biased.witness and "3413" in long.witness.call
    # The reference ignores the mode and the bias, but a guess is never compared with it.
    assert not result.original_differs
    added = api.synth_pytest("test_added.py", audit=".audit")
    assert (added.witnessed, added.not_killed, added.left_out, added.why_not_run) == (3, [], [], None)


def recorded(function, *args):
    recording = Recording([FILE], {FILE: entries_of(Path(FILE).read_text())}, EveryCallLaunches(), Path())
    with recording.running():
        function(*args)
    return next(call for call in recording.calls.values() if not call["within"])


def accepted_guesses(function, folder):
    """The shape of each guess that the gate accepts for a function's second argument."""
    call, prober, found = recorded(function, torch.randn(2, 5, 7)), Prober(folder, None, lambda _: None), []
    [omitted] = guesses.never_given(call, [call])
    for guess in guesses.with_a_guess(omitted, 13):
        entry = variation.entries([guess], variation.ON_INTERPRETER)[0]
        probe = entry.probes(entry.like_the_suite(resized=False), draw_related)[0]
        original = prober.run_original(probe, [], by_reference=False)
        gate = original and prober.gate(probe, original, (), is_plain=True, by_reference=False)
        found += [probe["arguments"][1]["shape"]] * bool(gate and gate["parts"])
    return found


def first_elements(x, count):
    """What a kernel reads from a launcher's unpadded copy of a tensor, with zeros beyond its end."""
    return torch.cat([x.flatten(), torch.zeros(count)])[:count]


def per_feature(x, bias=None):
    return x + (0 if bias is None else first_elements(bias, x.shape[-1]))


def per_sequence(x, initial_state=None):
    y = x.sum(1)
    return y + (0 if initial_state is None else first_elements(initial_state, y.numel()).view(y.shape))


def beyond_every_guess(x, bias=None):
    return x + (0 if bias is None else first_elements(bias, 3 * x.numel()).sum())


def unused(x, residual=None):
    return x + 1


def running_sums(x, cu_seqlens=None):
    lengths = [x.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
    return torch.cat([each.cumsum(1) for each in x.split(lengths, 1)], 1)


def shifted(x, offsets=None):
    return x + (0 if offsets is None else offsets[1])


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (per_feature, [[7]]),
        (per_sequence, [[2, 7]]),
        (beyond_every_guess, []),
        (unused, []),
        (running_sums, [[6]]),
        (shifted, []),
    ],
)
def test_a_guessed_tensor_is_accepted_only_if_the_original_uses_it_as_guessed(function, shapes, tmp_path):
    assert accepted_guesses(function, tmp_path) == shapes


def test_a_state_gets_the_batch_that_the_suite_lacks():
    call = recorded(per_sequence, torch.randn(1, 5, 14), torch.randn(1, 14))
    entry = variation.entries([call], variation.ON_INTERPRETER)[0]
    x, state = entry.arguments(entry.like_the_suite(resized=True))
    assert x["shape"][0] == state["shape"][0] > 1


def optional(
    x,
    sink: torch.Tensor | None = None,
    softcap: float | None = None,
    slot_ids: torch.Tensor | None = None,
    window: int | None = None,
    activation=None,
):
    return x + 1


def test_annotations_say_what_to_guess_and_no_index_or_size_is_guessed():
    call = recorded(optional, torch.randn(5))
    assert [each[1:] for each in guesses.never_given(call, [call])] == [(1, "floats"), (2, "number")]


def test_an_argument_whose_default_is_none_becomes_none():
    [[call]] = with_none([recorded(optional, torch.randn(5), torch.randn(5))], [])
    assert call["arguments"][1]["value"] is None


@pytest.mark.parametrize(
    "source",
    [
        "activation in ('erf', 'exp')",
        "ACTIVATION != 'erf' or ACTIVATION.startswith('exp')",
        "match self.activation:\n case 'erf' | 'exp': pass",
    ],
)
def test_a_string_that_tests_leave_none_takes_the_names_that_the_code_knows(source):
    attempts = with_other_names([recorded(optional, torch.randn(5))], [source])
    assert [each[0]["arguments"][5]["value"] for each in attempts] == ["erf", "exp"]
