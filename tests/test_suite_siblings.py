"""`audit --pytest` calls the public functions that no test calls, with the arguments of their neighbours."""

import ctypes
from pathlib import Path

import pytest
import torch
from test_suite_packages import package  # noqa: F401
from test_suite_variation import EveryCallLaunches

from kernelmut import api
from kernelmut.workflows.pytest_audit import run, siblings, variation
from kernelmut.workflows.pytest_audit.borrowing import borrowed_calls
from kernelmut.workflows.pytest_audit.entries import entries_of
from kernelmut.workflows.pytest_audit.selection import EditSelection, choose_sites
from kernelmut.workflows.pytest_audit.worker.prober import Prober
from kernelmut.workflows.pytest_audit.worker.recording import Recording
from kernelmut.workflows.pytest_audit.worker.related import draw_related
from kernelmut.workflows.pytest_audit.worker.sensitivity import HUGE_BYTE

# ruff: noqa: F811

HUGE = torch.full((4,), HUGE_BYTE, dtype=torch.uint8).view(torch.float32).item()
ON_THE_HOST = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="it reads host memory")
FILE = str(Path(__file__).resolve())
KERNELS = """\
import torch
import triton
import triton.language as tl

@triton.jit
def copy_kernel(x_ptr, y_ptr, n):
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n), mask=at < n)

@triton.jit
def clip_kernel(x_ptr, y_ptr, n):
    at = tl.program_id(0) * 2048 + tl.arange(0, 2048)
    tl.store(y_ptr + at, tl.maximum(tl.load(x_ptr + at, mask=at < n), -1.0), mask=at < n)

def _launch(kernel, x):
    y = torch.empty_like(x := x.contiguous())
    kernel[(triton.cdiv(x.numel(), 2048),)](x, y, x.numel())
    return y

def copy(x, label="unused"):
    return _launch(copy_kernel, x)
"""
CLIPPED_GRADIENT = """
class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return _launch(copy_kernel, x)

    @staticmethod
    def backward(ctx, dy):
        return _launch(clip_kernel, dy)

def clip_gradient(x):
    return ClipGradient.apply(x)

def in_torch(x):
    __import__("pathlib").Path("called").touch()
"""
TILE_SUMS = """
BLOCK_SIZE = 64

@triton.jit
def sums_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + tl.program_id(0), tl.sum(tl.minimum(tl.load(x_ptr + at, mask=at < n, other=0.0), 1.5)))

def tile_sums(x):
    y = x.new_empty(triton.cdiv(x.numel(), BLOCK_SIZE))
    sums_kernel[(len(y),)](x.contiguous(), y, x.numel(), BLOCK_SIZE)
    return y
"""
TESTS = """\
import torch
from ops.kernels import copy

def test_copy():
    x = torch.randn(2, 9, device="{device}")
    assert copy(x).equal(x)
"""


def audited(source, device, monkeypatch, **choices):
    """Audit the faults that drop a clamp, with no harmless rewrite among the audit's own controls."""
    Path("ops/kernels.py").write_text(KERNELS + source)
    Path("test_copy.py").write_text(TESTS.format(device=device))
    monkeypatch.setattr(variation.EntryFunction, "other_sizes", lambda *_: [])
    paths = [Path("ops/kernels.py")]
    sites = choose_sites(paths, EditSelection(rules=["drop-clamp"])).sites
    faults = EditSelection(ids=[site.edit.id for site in sites if not site.is_harmless])
    request = run.PytestRequest(
        paths, "test_copy.py", Path(".audit"), faults, device=device, workers=1, **choices
    )
    return run.audit_suite(request, lambda *_: None)


def test_an_uncalled_backward_pass_is_searched_and_its_witness_becomes_a_test(package, device, monkeypatch):
    Path("reference.py").write_text("def copy(x, label=None):\n    return x.clone()\n")
    result = audited(CLIPPED_GRADIENT, device, monkeypatch, reference="reference.py:copy")

    [edit] = result.edits
    assert edit.witness.call.startswith("clip_gradient(") and edit.witness.exposure == "gradient"
    # The reference takes these arguments and has another gradient, but it is never compared with a guess.
    assert not (edit.reached or result.original_differs or Path("called").exists())
    added = api.synth_pytest("test_added.py", audit=".audit")
    assert (added.witnessed, added.not_killed, added.left_out, added.why_not_run) == (1, [], [], None)
    assert added.expected == ["regression values"] and "clip_gradient" in Path("test_added.py").read_text()


def test_a_function_whose_result_depends_on_a_tile_size_is_left_out(package, device, monkeypatch):
    result = audited(TILE_SUMS, device, monkeypatch)

    assert {edit.status for edit in result.edits} == {"unreached"}
    assert "tile_sums, which no test calls, is left out" in Path(".audit/audit.log").read_text()


def uncalled(source, folder):
    """The functions that would be called for the survivor in `clip_kernel`, if a test has called `copy`."""
    (file := folder.resolve() / "kernels.py").write_text(source := KERNELS + source)
    missed = [s for s in choose_sites([file], EditSelection(rules=["drop-clamp"])).sites if not s.is_harmless]
    entered = frozenset((str(file), line) for line in range(15, KERNELS.count("\n") + 1))
    return siblings.uncalled(str(file), source, entered, missed)


CLIP = "    return _launch(clip_kernel, x)\n"


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (f"def clip(x):\n{CLIP}", ["clip"]),
        (f"def inner(x):\n{CLIP}def outer(x):\n    return inner(x)\n", ["outer", "inner"]),
        (CLIPPED_GRADIENT, ["clip_gradient", "ClipGradient.apply"]),
        (f"import os\ndef clip(x):\n    os.environ.get('FAST')\n{CLIP}", ["clip"]),
        (f"def clip(input):\n    x = torch.relu(input).contiguous()\n    x[0] = 0\n{CLIP}", ["clip"]),
        (f"from shutil import rmtree as tidy\ndef clip(x):\n    tidy('old')\n{CLIP}", []),
        (f"def clip(x):\n    from torch import save\n    list(map(save, x, 'ab'))\n{CLIP}", []),
        (f"from .helpers import unknown\ndef clip(x):\n    unknown(x)\n{CLIP}", []),
        (f"from helpers import *\ndef clip(x):\n    unknown(x)\n{CLIP}", []),
        (f"def clip(x):\n    torch.backends.cudnn.enabled = False\n{CLIP}", []),
        (f"def clip(x):\n    x.numpy().tofile('x')\n{CLIP}", []),
        (f"import shutil\ntidy = shutil.rmtree\ndef clip(x):\n    tidy('old')\n{CLIP}", []),
        (f"LEAST = -1\ndef clip(x, ctx=None):\n    x = x + LEAST + ctx.saved_tensors[0]\n{CLIP}", ["clip"]),
        (f"__all__ = []\ndef clip(x):\n{CLIP}", []),
        (f"def _clip(x):\n{CLIP}", []),
        (f"__all__ = ['copy']\ndef clip(x):\n{CLIP}", []),
        ("def other_copy(x):\n    return copy(x)\n", []),
        ("def in_torch(x):\n    clip_kernel = x.clamp(-1)\n    return clip_kernel\n", []),
        (f"def benchmark_clip(x):\n{CLIP}", []),
        (f"def clip(x):\n    torch.save(x, 'x.pt')\n{CLIP}", []),
        (f"def _log():\n    open('log', 'w')\ndef clip(x):\n    _log()\n{CLIP}", []),
        (f"def clip(x):\n    global calls\n{CLIP}", []),
        ("if __name__ == '__main__':\n    def clip(x):\n    " + CLIP, []),
        ("class Clip:\n    def forward(self, x):\n    " + CLIP, []),
    ],
)
def test_only_public_functions_that_launch_the_kernel_and_do_nothing_else_are_called(source, names, tmp_path):
    assert [each.name for each in uncalled(source, tmp_path)] == names


def recorded(function, *args):
    recording = Recording([FILE], {FILE: entries_of(Path(FILE).read_text())}, EveryCallLaunches(), Path())
    with recording.running():
        function(*args)
    return next(call for call in recording.calls.values() if not call["within"])


def lender(x, weight, dim=1, options=None):
    return x + 1


def borrowed(signature, folder, *args):
    """The calls of a function with this signature, from a call of `lender`."""
    [sibling] = uncalled(f"x = None\ndef {signature}:\n{CLIP}", folder)
    call = recorded(lender, torch.randn(5, 7), torch.randn(7), *args)
    return [each for calls in borrowed_calls(sibling, [call], with_gradients=False) for each in calls]


@pytest.mark.parametrize(
    ("signature", "args", "passed"),
    [
        ("clip(weight, x, dim=-1)", [0], [("weight", False), ("x", False), ("dim", False)]),
        ("clip(x, dim=-1, fast=False)", [], [("x", False), ("fast", True)]),
        ("clip(x, *, weight)", [], [("x", False), ("weight", True)]),
        ("clip(x, bias)", [], None),
        ("clip(dim)", [], None),
        ("clip(x, options)", [0, [torch.ones(2)]], None),
    ],
)
def test_arguments_are_borrowed_by_name_if_they_cover_the_required_ones(signature, args, passed, tmp_path):
    found = [
        [(e["name"], e["keyword"]) for e in c["arguments"]] for c in borrowed(signature, tmp_path, *args)
    ]
    assert found == ([passed] if passed else [])


def scaled(x, weight):
    return x * weight[: x.shape[-1]]


def peaked(x, weight):
    return x + (-30 * (weight - 1).square()).exp()


def of_the_first_row(x, weight):
    return x[0] * weight


def with_a_weight_for_each_element(x, weight):
    return x * torch.cat([weight, torch.ones(x.numel())])[: x.numel()].view(x.shape)


def beyond_a_temporary(x, weight):
    """Depends on the element after a computed tensor. Only a red zone is sure to put this number there."""
    y = x * weight
    after = ctypes.c_float.from_address(y.data_ptr() + y.nbytes).value
    return y + (after == HUGE)


@pytest.mark.parametrize(
    ("function", "is_accepted"),
    [
        (scaled, True),
        (peaked, True),
        (of_the_first_row, False),
        (with_a_weight_for_each_element, False),
        pytest.param(beyond_a_temporary, False, marks=ON_THE_HOST),
    ],
)
def test_borrowed_tensors_are_accepted_only_if_the_original_takes_their_shapes(
    function, is_accepted, tmp_path
):
    [call] = borrowed(f"{function.__name__}(x, weight)", tmp_path)
    entry = variation.entries([call], variation.ON_INTERPRETER)[0]
    probe = entry.probes(entry.like_the_suite(resized=False), draw_related)[0]
    prober = Prober(tmp_path, None, lambda _: None)
    original = prober.run_original(probe, [], by_reference=False)
    assert bool(prober.gate(probe, original, (), is_plain=True, by_reference=False)) == is_accepted
