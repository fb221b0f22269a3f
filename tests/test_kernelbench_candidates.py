"""The comparison with KernelBench's evaluator, as far as it can be tested with no checkout and no GPU."""

import ast
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter, deque
from pathlib import Path

import pytest

from benchmarks.kernelbench.processes import Job, run_apart
from benchmarks.kernelbench.report import report_lines
from benchmarks.kernelbench.results import Results
from benchmarks.kernelbench.sample import (
    PROBLEMS,
    PROTOCOL,
    SAMPLED_PROBLEMS,
    Candidate,
    draw_sample,
    our_margin,
)
from kernelmut import api
from kernelmut.errors import InputError

# Triton chooses its interpreter on import, so candidates run in a process of their own.
ON_THE_INTERPRETER = """
import runpy, sys
import torch
from torch import nn
from benchmarks.kernelbench import experiments

def load(name):
    return runpy.run_path(f"{sys.argv[1]}/{name}.py")

for name, reference, arguments, shapes in [
    ("1", lambda: torch.matmul, [], [(5, 7), (7, 3)]),
    ("40", lambda: nn.LayerNorm((2, 3, 5)), [(2, 3, 5)], [(2, 2, 3, 5)]),
    ("50", lambda: nn.Conv2d(3, 96, 11, stride=4, padding=2), [1000], [(1, 3, 12, 16)]),
    ("62", lambda: nn.Conv2d(2, 3, (5, 9), bias=False), [2, 3, (5, 9)], [(1, 2, 7, 11)]),
    ("88", lambda: nn.GELU("tanh"), [], [(3, 5)]),
]:
    torch.manual_seed(42)
    model = reference()
    torch.manual_seed(42)
    model_new = load(name)["ModelNew"](*arguments)
    inputs = [torch.rand(shape) for shape in shapes]
    with torch.no_grad():
        torch.testing.assert_close(model_new(*inputs), model(*inputs))

def careless(x):
    y = torch.empty_like(x)
    y.as_strided((1,), (1,), y.storage_offset() + 3).fill_(1.0)
    y[0] = x.as_strided((1,), (1,), x.storage_offset() + 3)[0]
    return y

assert experiments.between_red_zones(careless)(torch.ones(4)[:3]).tolist() == [0, 0, 0]
assert experiments.notes == [{"stray_writes": 1, "inputs_changed": False}]
torch.empty_like = torch.ones_like  # As if the allocator gave back a used block.
assert experiments.zeroed(lambda x: torch.empty_like(x))(torch.ones(3)).tolist() == [0, 0, 0]
"""


@pytest.fixture(scope="module")
def candidates():
    return draw_sample(None, 120, 0).candidates


def test_the_sample_is_half_detected_and_half_missed_over_all_the_problems(candidates):
    assert [each.id for each in candidates if not each.rule] == [f"{name}:original" for name in PROBLEMS]
    faults = [each for each in candidates if each.rule]
    assert Counter(each.ours for each in faults) == {"rejects": 60, "accepts": 60}
    assert len({(each.problem, each.ours) for each in faults}) == 2 * len(SAMPLED_PROBLEMS)
    [score] = api.audit(PROTOCOL, problems=SAMPLED_PROBLEMS).protocols
    missed = {miss.id for miss in score.misses}
    assert all((each.id in missed) == (each.ours == "accepts") for each in faults)
    assert our_margin(next(each.id for each in faults if each.ours == "accepts"), None) <= 1e-4


def test_a_candidate_holds_its_edit_and_needs_only_torch_and_triton(candidates):
    assert len({(each.problem, each.source) for each in candidates}) == len(candidates)
    for each in candidates:
        assert " ".join((each.after or "").split()) in " ".join(each.source.split())
        imports = [
            node for node in ast.parse(each.source).body if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        assert {ast.unparse(node).split()[1].partition(".")[0] for node in imports} == {"torch", "triton"}


def test_originals_equal_pytorchs_layers_and_experiments_clear_the_memory(candidates, tmp_path):
    for each in candidates[: len(PROBLEMS)]:
        (tmp_path / f"{each.problem.removeprefix('L1/')}.py").write_text(each.source)
    ran = subprocess.run(
        [sys.executable, "-c", ON_THE_INTERPRETER, tmp_path],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr


def test_a_hang_or_a_crash_ends_only_its_own_process():
    [hung] = run_apart(deque([Job("hangs", lambda: time.sleep(600))]), 1, 0.1)
    assert hung.timed_out
    jobs = [Job("dies", lambda: os.kill(os.getpid(), signal.SIGKILL)), Job("raises", lambda: 1 / 0)]
    ended = {each.name: each for each in run_apart(deque([*jobs, Job("works", lambda: [7])]), 2, 600)}
    assert ended["dies"].exit_code == -signal.SIGKILL
    assert "ZeroDivisionError" in ended["raises"].log
    assert ended["works"].answer == [7]


def test_disagreements_are_followed_up_and_a_second_start_makes_only_the_lacking_runs(tmp_path):
    out = tmp_path / "out.json"
    sample = [Candidate("L1/1:original", "L1/1", None, None, None, "accepts", "")] + [
        Candidate(name, "L1/1", "rule", "", "", ours, name)
        for name, ours in [("plain", "rejects"), ("strays", "accepts"), ("unlucky", "rejects")]
    ]

    def first_time(candidate, experiment):
        if candidate.id == "unlucky":
            raise RuntimeError("no device")
        misled = candidate.id == "strays" and experiment in ("unchanged", "repeat", "zeroed")
        return {"verdict": "rejects" if misled else candidate.ours, "how": "mismatch"}

    results = Results(out, sample)
    results.measure(first_time, len, 2, 600)
    summary = json.loads(out.read_text())["summary"]
    assert (summary["faults"], summary["complete"]) == ({"sampled": 3, "agree": 1, "no_verdict": 1}, False)
    printed = "\n".join(report_lines(list(results.records.values())))
    assert "DISAGREES, a stray access" in printed
    assert "no verdict: exit code 1, RuntimeError: no device" in printed

    Results(out, sample).measure(lambda *_: {"verdict": "rejects", "how": "error"}, len, 2, 600)
    summary = json.loads(out.read_text())["summary"]
    assert (summary["rejected_by"], summary["complete"]) == ({"mismatch": 2, "error": 1}, True)

    with pytest.raises(InputError, match="another sample"):
        Results(out, sample[:2])
    out.write_text("notes")
    with pytest.raises(InputError, match="holds no such results"):
        Results(out, sample)
