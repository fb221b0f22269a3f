"""The gpuemu corpus: its twins come from rules, the oracle flags them, and their failures replay exactly."""

import contextlib
import dataclasses
import hashlib
import json

import pytest
import torch

from benchmarks.gpuemu import page
from benchmarks.gpuemu.corpus import ENTRIES
from benchmarks.gpuemu.results import Results
from benchmarks.gpuemu.trial import CORRECT, FAULTY, STRATEGIES, Extent, Trial
from kernelmut.matrix.rows import Memory
from kernelmut.mutation.catalogue import fault_rules
from kernelmut.mutation.mutants import edits_of
from kernelmut.runtime.executor import Executor
from kernelmut.worker.execution.batches import digest_of
from kernelmut.worker.inputs import draw_inputs
from kernelmut.workflows.census.capacity import Capacity
from kernelmut.workflows.census.mutants import mutant_id
from kernelmut.workflows.census.replay import StoredWitness, replay_witness

BY_NAME = {entry.name: entry for entry in ENTRIES}
WITH_TWINS = [entry.name for entry in ENTRIES if entry.twin]
FAULTS = {  # The rule, the text that it takes out, and the text that it puts in.
    "softmax": ("wrong-fill", 'float("-inf")', "0.0"),
    "rms_norm": ("drop-sqrt", "tl.sqrt(mean_square + eps)", "mean_square + eps"),
    "l2_norm": ("drop-sqrt", "tl.sqrt(squared_length + eps)", "squared_length + eps"),
    "gelu": ("drop-factor", "0.5 * x", "x"),
    "silu": ("double-gate-argument", "sigmoid(x)", "sigmoid(2.0 * x)"),
    "leaky_relu": ("misplace-decimal-point", "0.01", "0.1"),
    "matmul": ("overwrite-accumulator", "+=", "="),
    "attention": ("drop-factor", " * scale", ""),
    "flash_attention": ("drop-rescale", "mixture * shrink", "mixture"),
}


@pytest.fixture(scope="module")
def interpreter():
    with Executor("cpu") as executor:
        executor.connect()
        yield executor


def small_trial(name, scratch):
    """Of the pool it keeps one probe. The fault of flash attention needs a second tile of keys."""
    trial = Trial(BY_NAME[name], scratch, Extent(cases=1, capacity=Capacity(2**8, 2**22)))
    # With no tile, softmax's ragged shape is its small one.
    wanted = {"flash_attention": "keys=298/normal", "softmax": "ragged/normal"}.get(name, "small/normal")
    trial.pool = [named for named in trial.pool if named.name == wanted]
    return trial


def sha256(tensor):
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()


def test_the_corpus_has_16_correct_entries_and_10_twins():
    assert len({entry.target.id for entry in ENTRIES}) == 16
    assert sum(entry.target.location.startswith("kernelmut:") for entry in ENTRIES) == 13
    assert sorted(WITH_TWINS) == sorted([*FAULTS, "numpy_softmax"])


@pytest.mark.parametrize("name", FAULTS)
def test_a_triton_twin_is_a_mutant_of_the_census_with_the_fault_described(name):
    entry, (rule, old, new) = BY_NAME[name], FAULTS[name]
    assert entry.edit in edits_of(entry.target, fault_rules())
    assert entry.edit.rule == rule
    assert entry.edit.before.replace(old, new) == entry.edit.after


@pytest.mark.parametrize("name", WITH_TWINS)
def test_the_oracle_flags_the_twin_and_passes_the_correct_entry(name, interpreter, tmp_path):
    found = small_trial(name, tmp_path).meet_oracle(interpreter)
    assert (found["valid"], found["passed"], found["twin_failures"]) == (1, True, 1)
    assert found["witness"]["error"] > found["witness"]["rtol"]


def test_replay_reports_the_digests_of_the_first_run(interpreter, tmp_path, monkeypatch):
    # It saves importing torch again. A replay still takes another worker than the pool's.
    monkeypatch.setattr(
        "kernelmut.workflows.census.replay.Executor", lambda _: contextlib.nullcontext(interpreter)
    )
    trial = small_trial("leaky_relu", tmp_path)
    first = trial.meet_oracle(interpreter)["witness"]
    target, [(_, probe)] = trial.entry.target, trial.pool
    witness = StoredWitness(mutant_id(target, trial.entry.edit), target.location, probe, False, Memory.ZEROS)
    replay = replay_witness(witness, "cpu")
    [x] = draw_inputs(target.substrate, probe, "cpu")
    assert replay.input_digest == first["input_digest"] == sha256(x)
    assert replay.output_digest == first["output_digest"] == sha256(torch.where(x < 0, 0.1 * x, x))


def test_a_replay_with_other_bytes_does_not_count(interpreter, tmp_path):
    trial = small_trial("silu", tmp_path)
    digest = trial.meet_oracle(interpreter)["witness"]["output_digest"]
    assert trial.replay(interpreter) == {"identical": 1, "differing": []}
    [saved] = tmp_path.glob("*.json")
    saved.write_text(saved.read_text().replace(digest, digest[::-1]))
    assert trial.replay(interpreter) == {"identical": 0, "differing": ["small/normal"]}


def test_a_digest_goes_by_elements_whatever_their_strides_or_dtype():
    x = torch.arange(6.0).view(2, 3)
    for view in (x.T, x[:, 1], x[:1, 1], x[0, 0], x[0, :1].expand(4), x[:0], x > 2, x.half()):
        assert digest_of([view]) == sha256(view)
    assert digest_of([x.bfloat16()]) == sha256(x.bfloat16().view(torch.int16))
    assert digest_of([torch.tensor(0.0)]) != digest_of([torch.tensor(-0.0)])


@pytest.mark.parametrize(
    ("name", "faulty", "strategy", "dim", "sizes", "atol"),
    [
        ("softmax", False, "default", "width", {1, 3, 256, 1025}, 1e-5),
        ("softmax", True, "default", "width", {3, 256, 1025}, 1e-5),
        ("numpy_softmax", True, "boundary", "width", {1, 3, 7}, 1e-5),
        ("numpy_layer_norm", False, "adversarial", "width", {2, 3, 256, 1025}, 1e-4),
        ("rms_norm", True, "regular", "width", {128, 256, 512}, 1e-4),
        ("leaky_relu", True, "default", "rows", {b * s for b in (1, 2, 8) for s in (1, 7, 128)}, 1e-5),
        ("matmul", True, "boundary", "k", {1, 3, 16, 64}, 5e-2),
        ("numpy_matmul", False, "regular", "k", {1, 3, 16, 127, 256}, 5e-2),
        ("attention", True, "boundary", "depth", {8, 16, 64}, 1e-3),
        ("flash_attention", True, "regular", "keys", {1, 3, 16, 64, 128, 256}, 1e-3),
    ],
)
def test_strategies_draw_from_the_lists_of_the_corpus(name, faulty, strategy, dim, sizes, atol):
    procedure = BY_NAME[name].procedure(f"gpuemu-{strategy}", faulty=faulty)
    assert (len(procedure.cases), procedure.comparisons["float32"][:2]) == (8, (atol, 0))
    many = dataclasses.replace(procedure.inputs[0], seeds=range(60))
    assert {case.probe(BY_NAME[name].target).sizes[dim] for case in many.cases("eval")} == sizes


def test_strategies_tell_the_twin_from_the_correct_entry(interpreter, tmp_path):
    failed = small_trial("gelu", tmp_path).meet_strategies(interpreter)
    assert list(failed) == STRATEGIES
    assert failed["gpuemu-regular"] == {CORRECT: [False], FAULTY: [True]}


def test_an_entry_that_breaks_off_counts_against_the_totals_and_loses_nothing(tmp_path):
    relu, silu = entries = [BY_NAME["relu"], BY_NAME["silu"]]
    results = Results(tmp_path / "out.json", entries, reduced=False)
    results.add(relu, "oracle", {"passed": True})
    with results.surviving(silu, "oracle"):
        raise RuntimeError("no worker")
    written = json.loads((tmp_path / "out.json").read_text())
    assert (written["totals"]["passed"], written["totals"]["flagged"]) == ([1, 2], [0, 1])
    assert written["errors"] == ["silu, oracle: RuntimeError: no worker"]
    with pytest.raises(ValueError, match="unfinished"):
        page.render(written)


def test_the_page_is_what_its_command_writes():
    """If this fails, run `python -m benchmarks.gpuemu.page`."""
    assert page.PAGE.read_text("utf-8") == page.render(json.loads(page.RESULTS.read_text("utf-8")))
