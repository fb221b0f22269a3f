"""The comparisons: what they say of known cases, and that the GPU's fused kernels say the same."""

import ctypes
import math
from pathlib import Path

import pytest
import torch

from kernelmut.matrix.rows import Memory
from kernelmut.runtime import readings
from kernelmut.spec.allowance import Allowance
from kernelmut.spec.protocols.comparison import Comparison
from kernelmut.worker.execution.batches import BatchExecutor
from kernelmut.worker.execution.candidate import CandidateExecutor
from kernelmut.worker.memory.address_space import GUARD_BYTES, guarded_memory, page_bytes
from kernelmut.worker.oracle import device_kernels, measures
from kernelmut.worker.oracle.measures import ExpectedOutput

ALLOWED = Allowance(rtol=1e-4, atol=0.0)
CHECKS = [Comparison(1e-4, 1e-4, "candidate"), Comparison(1e-2, 1e-2, "candidate")]
NAN, INF = math.nan, math.inf


def implementation(device):
    return device_kernels if device == "cuda" else measures


def against_exact(device, candidate, exact):
    out = torch.zeros(readings.ORACLE_READINGS, dtype=torch.float64, device=device)
    expected = ExpectedOutput.of(exact.double().to(device), exact.to(device, candidate.dtype))
    implementation(device).against_exact(out, candidate.to(device), expected, ALLOWED)
    return out.tolist()


def against_reference(device, candidate, reference, checks=CHECKS):
    out = torch.zeros(readings.margin_readings(len(checks)), dtype=torch.float64, device=device)
    pair, tolerances = (candidate.to(device), reference.to(device)), [check[:2] for check in checks]
    implementation(device).against_reference(out, *pair, checks[0].relative_to, tolerances, detailed=True)
    return out.tolist()


def count_failures(device, candidate, reference, check):
    out = torch.zeros(1, dtype=torch.float64, device=device)
    implementation(device).count_failures(out, candidate.to(device), reference.to(device), check)
    return out.item()


def seeded_normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_one_wrong_element_is_not_averaged_away(device):
    exact = seeded_normal(300, 1001)
    candidate = exact.clone()
    assert against_exact(device, candidate, exact)[: readings.WRONG + 1] == [0, 0]
    candidate[-1, -1] += 1e-2
    assert against_exact(device, candidate, exact)[readings.WRONG]


def test_a_wrong_row_of_small_values_is_not_hidden_by_large_rows(device):
    exact = seeded_normal(2, 50) * torch.tensor([[1e3], [1e-6]])
    assert against_exact(device, exact * torch.tensor([[1.0], [1.01]]), exact)[readings.WRONG]


@pytest.mark.parametrize(
    ("candidate", "exact", "wrong"),
    [
        (NAN, NAN, 0),
        (INF, INF, 0),
        (-INF, INF, 1),
        (NAN, 1, 1),
        (1, NAN, 1),
        (INF, 1, 1),
        (1, INF, 1),
        (NAN, INF, 1),
    ],
)
def test_non_finite_values_compare_by_position(device, candidate, exact, wrong):
    found = against_exact(device, torch.tensor([1.0, candidate]), torch.tensor([1.0, exact]))
    assert found[: readings.WRONG + 1] == [INF if wrong else 0, wrong]


def test_integers_compare_exactly(device):
    exact = torch.tensor([10**6, 3])
    assert against_exact(device, exact + torch.tensor([1, 0]), exact)[: readings.WRONG + 1] == [INF, 1]
    assert not against_exact(device, exact, exact)[readings.WRONG]


@pytest.mark.parametrize("relative_to", ["candidate", "reference"])
@pytest.mark.parametrize("size", [1, 1023, 1024, 5000])
def test_verdicts_are_those_of_allclose_even_at_the_edge(device, size, relative_to):
    checks = [check._replace(relative_to=relative_to) for check in CHECKS]
    reference = seeded_normal(size) * 30
    verdicts = set()
    for step in range(-20, 20):
        candidate = reference + (1e-4 + 1e-4 * reference.abs()) * (1 + step * 2e-4)
        pair = (reference, candidate) if relative_to == "candidate" else (candidate, reference)
        failures = [not torch.allclose(*pair, atol=check.atol, rtol=check.rtol) for check in checks]
        assert against_reference(device, candidate, reference, checks)[readings.FIRST_VERDICT :] == failures
        verdicts.add(failures[0])
    assert verdicts == {True, False}


def test_margins_are_the_smallest_passing_tolerances(device):
    found = against_reference(device, torch.tensor([0.0, 4.0]), torch.tensor([0.125, 3.5]))
    atols = [0.5, 0.5 - 4e-5, 0.5 - 4e-4, 0.5 - 4e-3, 0.5 - 4e-2, 0.125]
    assert found == pytest.approx([0.125, *atols, 1, 0x3E000000, 3.5, 4, 1, 1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_ulps_count_the_values_of_the_dtype_between_two_outputs(device, dtype):
    def ulps(*pair):
        return against_reference(device, *(torch.tensor([each], dtype=dtype) for each in pair))[readings.ULPS]

    info = torch.finfo(dtype)
    smallest = info.tiny * info.eps
    assert [ulps(1, 1 + 3 * info.eps), ulps(-2, -2 + info.eps), ulps(-0.0, 0.0)] == [3, 1, 0]
    assert ulps(-2 * smallest, smallest) == 3
    assert ulps(-info.max, 1) == ulps(-info.max, 0) + ulps(0, 1)


def test_integer_outputs_are_as_many_ulps_apart_as_they_differ(device):
    assert against_reference(device, torch.tensor([7, 4030]), torch.tensor([7, 4000]))[readings.ULPS] == 30


@pytest.mark.parametrize(("value", "scale"), [(NAN, INF), (-INF, INF), (-3.0, 3), (0.0, 0)])
def test_the_candidates_scale_tells_zeros_and_non_finite_values(device, value, scale):
    assert (
        against_reference(device, torch.tensor([0, value]), torch.ones(2))[readings.CANDIDATE_SCALE] == scale
    )


@pytest.mark.parametrize("equal_nan", [False, True])
@pytest.mark.parametrize("relative_to", ["candidate", "reference"])
def test_failures_are_counted_as_isclose_counts_them(device, relative_to, equal_nan):
    reference = seeded_normal(5000)
    reference[:3] = torch.tensor([NAN, INF, NAN])
    candidate = reference + 0.3 * seeded_normal(5000, seed=1)
    candidate[2:5] = torch.tensor([0, NAN, -INF])
    pair = (reference, candidate) if relative_to == "candidate" else (candidate, reference)
    check = Comparison(0.1, 0.2, relative_to, non_finite="must-match" if equal_nan else "nan-fails")
    expected = (~torch.isclose(*pair, atol=0.1, rtol=0.2, equal_nan=equal_nan)).sum().item()
    assert count_failures(device, candidate, reference, check) == expected
    assert count_failures(device, candidate, reference, check._replace(non_finite="any-fails")) == INF


def test_under_either_an_element_may_not_use_both_tolerances_at_once(device):
    reference, candidate = torch.tensor([1.0, 100, 0, 1]), torch.tensor([1.015, 100.5, 0.005, 1.03])
    rules = [Comparison(1e-2, 1e-2, rule=rule) for rule in ("sum", "either")]
    assert [count_failures(device, candidate, reference, check) for check in rules] == [1, 2]


@pytest.mark.parametrize(("value", "fails"), [(NAN, 1), (INF, 0)])
def test_allclose_fails_equal_nans_and_passes_equal_infinities(device, value, fails):
    same = torch.tensor([1.0, value])
    assert against_reference(device, same, same)[readings.FIRST_VERDICT] == fails


@pytest.mark.gpu
def test_fused_kernels_agree_with_plain_pytorch():
    exact = seeded_normal(1500, 2049)
    candidate = exact + 1e-3 * seeded_normal(1500, 2049, seed=1)
    for measure in (against_exact, against_reference):
        assert measure("cuda", candidate, exact) == pytest.approx(measure("cpu", candidate, exact), rel=1e-5)


def test_the_checksum_sees_changed_and_swapped_words(device):
    def checksum(words):
        out = torch.zeros(1, dtype=torch.int64, device=device)
        implementation(device).checksum(out, words.to(device), -1, (0, 0))
        return out.item()

    words = torch.full((3 * 4096,), -1, dtype=torch.int32)
    assert checksum(words) == 0
    words[[5, 9000]] = torch.tensor([1, 2], dtype=torch.int32)
    swapped = words.clone()
    swapped[[5, 9000]] = words[[9000, 5]]
    assert len({0, checksum(words), checksum(swapped)}) == 3


@pytest.mark.parametrize("damaged", [None, 0, 4999, 5000, 3 * 4096 - 1])
def test_restoring_finds_and_mends_any_word(device, damaged):
    pristine = torch.arange(5000, dtype=torch.int32, device=device)
    intact = torch.cat([pristine, pristine.new_full((3 * 4096 - 5000,), -1)])
    words, out = intact.clone(), torch.zeros(1, dtype=torch.int64, device=device)
    if damaged is not None:
        words[damaged] = 77777
    implementation(device).restore(out, words, pristine, -1)
    assert out.item() == (damaged is not None)
    assert torch.equal(words, intact)


def test_the_hosts_guards_follow_each_change_of_size():
    page = page_bytes(torch.device("cpu"))
    for size in (2 * page, 5 * page, page, 3 * page):
        with guarded_memory(torch.device("cpu"), size) as memory:
            start = memory.zero_().data_ptr()
            inside = {at: at for at in range(0, size, page)}
            beyond = {
                -GUARD_BYTES + 1: size + 1,
                size + page + 2: size + 2,
                size + GUARD_BYTES - 1: size + page - 1,
            }
            for written, shown in (inside | beyond).items():
                ctypes.memset(start + written, 1, 1)
                assert memory.count_nonzero() == memory[shown] == 1
                memory[shown] = 0
            after = Path("/proc/self/maps").read_text().partition(f"\n{start + size + GUARD_BYTES:x}-")[2]
            assert after.split()[1] == "---p"


def test_the_arena_guards_a_candidate_again_after_a_lack_of_memory(monkeypatch):
    def fail(_):
        raise torch.OutOfMemoryError

    def overwrite(inputs, _):
        return [inputs[0].neg_().clone()]

    executor, inputs = CandidateExecutor(torch.device("cpu"), None), [torch.ones(8)]
    with monkeypatch.context() as patched, pytest.raises(torch.OutOfMemoryError):
        patched.setattr(torch.Tensor, "clone", fail)
        executor.in_arena(overwrite, inputs, (), Memory.ZEROS)
    assert executor.in_arena(overwrite, inputs, (), Memory.ZEROS).written == 0


def test_a_run_stands_and_its_worker_goes_if_there_is_no_room_to_mend_the_inputs():
    def draw_once(inputs):
        if drawn:
            raise torch.OutOfMemoryError
        drawn.append(inputs[0].fill_(1))

    drawn, bench = [], BatchExecutor(torch.device("cpu"))
    bench.load([torch.empty(8, device="meta")], draw_once, {}, 2**22, Memory.ZEROS, small=False)
    runs = [bench.run([(launcher, None)], 10)[0] for launcher in (torch.neg, torch.Tensor.neg_)]
    assert [(run.outcome, run.stray_write, run.worker_lost) for run in runs] == [
        ("finished", False, False),
        ("finished", True, True),
    ]
