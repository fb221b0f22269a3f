"""Recorded calls are varied validly. Each function here stands for a launcher, and asserts what it needs."""

import enum
import itertools
import json
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import triton.language as tl

from kernelmut.workflows.pytest_audit import related, variation
from kernelmut.workflows.pytest_audit.entries import entries_of
from kernelmut.workflows.pytest_audit.messages import RunCall, key_of
from kernelmut.workflows.pytest_audit.thresholds import thresholds
from kernelmut.workflows.pytest_audit.worker.calls import make_call, value_of
from kernelmut.workflows.pytest_audit.worker.prober import Prober
from kernelmut.workflows.pytest_audit.worker.recording import Recording
from kernelmut.workflows.pytest_audit.worker.related import draw_related

FILE = os.path.realpath(__file__)


class EveryCallLaunches:
    launches = property(lambda _, counter=itertools.count(): next(counter))  # noqa: B008


def recorded(test):
    entries = {FILE: entries_of(Path(FILE).read_text())}
    recording = Recording([FILE], entries, EveryCallLaunches(), Path())
    with recording.running():
        test()
    return json.loads(json.dumps(list(recording.calls.values())))


def varied(test, source="BLOCK = 128", options=None):
    """Make the varied calls of the first function that a test calls, and return their arguments by name."""
    entry = variation.entries(recorded(test), variation.ON_GPU._replace(elements=2**16))[0]
    plain = entry.plain_sizes()[0]
    settings = [variation.CallSetting(at, "float32", plain) for at in range(options or len(entry.options))]
    settings += [variation.CallSetting(0, "float32", e) for e in entry.other_sizes(plain, thresholds(source))]
    settings += [variation.CallSetting(0, "float32", plain, True)] * related.is_packed(entry.calls[0])
    assert entry.probes(settings[0], draw_related)
    found = []
    for probe in (probe for each in settings for probe in entry.probes(each, draw_related)[:4]):
        make_call(probe, None)
        found.append({key_of(each): value_of(each) for each in probe["arguments"]})
    return found


def attend(q, k, cu_seqlens, max_seqlen, scale=None, **kwargs):
    lengths = cu_seqlens.diff()
    assert len(q) == len(k) == 1 and q.shape[2] % k.shape[2] == 0 and kwargs.keys() == {"causal"}
    assert cu_seqlens[0] == 0 and lengths.min() >= 0 and cu_seqlens[-1] == q.shape[1] == k.shape[1]
    assert max_seqlen == lengths.max() and cu_seqlens.dtype == torch.int32
    return q + 1


def test_offsets_get_empty_single_and_uneven_segments_and_heads_keep_their_ratio():
    q, k, offsets = torch.randn(1, 50, 8, 16), torch.randn(1, 50, 2, 16), torch.tensor([0, 7, 30, 50]).int()
    calls = varied(lambda: attend(q, k, offsets, 23, causal=True))

    lengths = [call["cu_seqlens"].diff() for call in calls]
    assert any(each.min() == 0 for each in lengths) and any(len(each) == 1 for each in lengths)
    assert any(each.max() > 100 * each.min() > 0 for each in lengths)
    assert len({call["q"].shape for call in calls}) > 4 and {call["causal"] for call in calls} == {
        True,
        False,
    }


def recur(x, state):
    return x + state.sum()


def test_sizes_of_one_tensor_are_not_taken_for_a_ratio_of_heads():
    calls = varied(lambda: recur(torch.randn(2, 64, 4, 16), torch.randn(2, 4, 16, 16)))

    assert any(call["x"].shape[1] % 2 and call["x"].shape[3] % 2 for call in calls)


def decode(q, k_cache, block_tables, seq_lens):
    pages, page = k_cache.shape[:2]
    assert len(q) == len(block_tables) == len(seq_lens) and q.shape[1] % k_cache.shape[2] == 0
    assert 0 <= block_tables.min() <= block_tables.max() < pages
    assert 0 < seq_lens.min() <= seq_lens.max() <= block_tables.shape[1] * page
    return q + 1


def test_page_tables_and_lengths_fit_their_cache():
    table, lengths = torch.randperm(40)[:12].view(3, 4), torch.tensor([5, 61, 17])
    calls = varied(lambda: decode(torch.randn(3, 4, 32), torch.randn(40, 16, 2, 32), table, lengths))

    assert len({call["block_tables"].shape for call in calls}) > 2
    assert len({tuple(call["seq_lens"].tolist()) for call in calls}) > 4


def store(key, key_cache, slot_mapping):
    used = slot_mapping[slot_mapping >= 0]
    assert len(slot_mapping) == len(key) and len(used.unique()) == len(used)
    key_cache.view(-1, key.shape[1])[used] = key[slot_mapping >= 0]


def test_slots_stay_distinct():
    slots = torch.tensor([70, 3, -1, 41, 18])
    calls = varied(lambda: store(torch.randn(5, 24), torch.zeros(10, 8, 24), slots))

    assert len({len(call["key"]) for call in calls}) > 1
    assert any(-1 in call["slot_mapping"] for call in calls)


def loss(logits, target, n_classes, ignore_index=-100):
    assert n_classes == logits.shape[1]
    return torch.nn.functional.cross_entropy(logits, target, ignore_index=ignore_index)


def test_labels_follow_their_classes_on_either_side_of_each_threshold():
    def test():
        for rows, classes in ((8, 100), (200, 30)):
            target = torch.randint(classes, (rows,)).index_fill(0, torch.tensor(1), -100)
            loss(torch.randn(rows, classes), target, classes)

    calls = varied(test, "CAP = 16384 // 2\nif rows < 512 * 8 and width > 256: pass")
    shapes = {call["logits"].shape for call in calls}
    assert any(rows > 4096 and classes <= 256 for rows, classes in shapes)
    assert {256, 8192} <= {classes for _, classes in shapes} and any(classes > 8192 for _, classes in shapes)
    assert any(-100 in call["target"] for call in calls)


def look_up(table, where):
    return table[where]


def test_integers_of_unknown_role_keep_their_values_and_the_sizes_that_they_may_index():
    where = torch.tensor([[97, 4], [4, 50]])
    calls = varied(lambda: look_up(torch.randn(100, 8), where))

    assert all(call["where"].equal(where) and len(call["table"]) == 100 for call in calls)
    assert len({call["table"].shape[1] for call in calls}) > 1


def dequantise(x, codes, scales, group_size):
    assert codes.dtype == torch.float8_e4m3fn and codes.stride(0) == 1 and scales.min() > 0
    return x @ (codes.float() * scales.repeat_interleave(group_size, 0))


def test_codes_keep_their_dtype_layout_and_scales_as_the_group_size_varies():
    codes = torch.randn(24, 96).to(torch.float8_e4m3fn).T
    calls = varied(lambda: dequantise(torch.randn(5, 96), codes, torch.rand(3, 24) + 0.1, 32))

    assert {call["group_size"] for call in calls} == {32, 64}
    assert len({call["codes"].shape for call in calls}) > 2


class Affine(torch.nn.LayerNorm):
    def forward(self, x, residual=None, *, activation=torch.relu):
        return {"y": activation(super().forward(x))}


BUILT_ON_IMPORT = Affine((12,), bias=False)


@pytest.mark.parametrize("layer", [lambda: Affine((12,), bias=False), lambda: BUILT_ON_IMPORT])
def test_a_module_is_built_anew_with_other_sizes_and_weights(layer):
    calls = varied(lambda: layer()(torch.randn(3, 12)), options=1)

    assert all(call["init.normalized_shape"] == call["x"].shape[1:] for call in calls)
    assert len({call["x"].shape[1] for call in calls}) > 2
    assert all(call["self.weight"].std() > 0 and "self.bias" not in call for call in calls)


LAUNCHES = []


def in_two_stages(x, partial, out, config):
    for source, target in ((x, partial), (partial, out)):
        LAUNCHES.append({each.untyped_storage().data_ptr() for each in (source, target)})
        target.copy_(source + config["step"])


def test_a_workspace_between_two_kernels_is_no_result():
    [call] = recorded(lambda: in_two_stages(torch.randn(5), torch.zeros(5), torch.zeros(5), {"step": 1}))
    [entry] = variation.entries([call], variation.ON_GPU)
    probe = entry.probes(variation.CallSetting(0, "float32", (7,)), draw_related)[0]
    LAUNCHES.clear()

    assert make_call(probe, None, launches=LAUNCHES).written == [2]


def outer(x, settings=None):
    return _inner(x)


def _inner(x):
    return x + 1


def test_an_inner_call_stands_in_for_one_that_cannot_be_recorded():
    def depths(settings):
        return {
            call["name"]: len(call["within"]) for call in recorded(lambda: outer(torch.ones(2), settings))
        }

    assert depths(None) == {"outer": 0, "_inner": 1}
    assert depths(object()) == {"_inner": 0}


HOW = ["divide"]


def quantise(x, dtype):
    scale = x.float().abs().amax(-1, keepdim=True) / 120
    steps = x.float() * (1 / scale) if HOW == ["multiply"] else x.float() / scale
    codes = (steps if dtype.is_floating_point else steps.round()).to(dtype)
    if HOW == ["one step off"]:
        codes.view(torch.uint8).view(-1)[(steps.abs() - 2).abs().argmin()] += 1
    return codes


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("by_reference", [False, True])
def test_a_code_may_be_off_at_a_rounding_boundary_and_nowhere_else(dtype, by_reference, tmp_path):
    [entry, *_] = variation.entries(recorded(lambda: quantise(torch.randn(4, 9), dtype)), variation.ON_GPU)
    prober = Prober(tmp_path, {"module": __name__, "name": "quantise", "folder": ""}, lambda _: None)
    outcomes = defaultdict(set)
    for probe in entry.probes(variation.CallSetting(0, "float32", (300, 40)), draw_related):
        if probe["strided"] or probe["arguments"][0]["offset"]:
            continue
        HOW[:] = ["divide"]
        original = prober.run_original(probe, [], by_reference=by_reference)
        gate = prober.gate(probe, original, (), is_plain=not outcomes, by_reference=by_reference)
        assert gate["parts"] and gate["near_ties"] == by_reference
        for how in ("multiply", "one step off"):
            HOW[:] = [how]
            outcomes[how].add(prober.attempt(RunCall(probe, original.effects, []))["outcome"])
    HOW[:] = ["divide"]

    assert outcomes["multiply"] == {"passed"} and "failed" in outcomes["one step off"]


class Mode(enum.IntEnum):
    FAST = 1


def with_constants(x, mode, compute_type):
    assert mode is Mode.FAST and str(compute_type) == {"float16": "fp16", "float32": "fp32"}[str(x.dtype)[6:]]
    return x + 1


def test_members_of_enums_and_tritons_dtypes_are_passed_on():
    calls = varied(lambda: with_constants(torch.ones(2, 3).half(), Mode.FAST, tl.float16))

    assert {call["compute_type"] for call in calls} == {tl.float32}


def with_placeholders(x):
    return x * (1.001 if HOW == ["multiply"] else 1), torch.empty(()), torch.empty(0)


@pytest.mark.parametrize(("inner", "outcome"), [((), "failed"), (["float32", "float16"], "passed")])
def test_a_call_is_judged_at_its_kernels_precision_and_without_its_placeholders(inner, outcome, tmp_path):
    [entry, *_] = variation.entries(recorded(lambda: with_placeholders(torch.randn(4, 9))), variation.ON_GPU)
    [probe, *_] = entry.probes(variation.CallSetting(0, "float32", (3, 5)), draw_related)
    prober = Prober(tmp_path, None, lambda _: None)
    original = prober.run_original(probe, [], by_reference=False)
    gate = prober.gate(probe, original, inner, is_plain=True, by_reference=False)
    HOW[:] = ["multiply"]
    answer = prober.attempt(RunCall(probe, original.effects, []))
    HOW[:] = ["divide"]

    assert [len(each["samples"]) for each in gate["parts"]["values"]] == [2, 0, 0]
    assert answer["outcome"] == outcome and answer.get("rest", "same") == "same"


def scan(x, decay):
    assert x.stride(0) == 1 and decay.stride() == (0, 1)
    return x * decay[0]


def test_a_slice_of_a_transposed_tensor_and_an_expanded_one_keep_their_layouts(tmp_path):
    calls = recorded(lambda: scan(torch.randn(6, 20).T[3:7], torch.randn(6).expand(4, 6)))
    [entry, *_] = variation.entries(calls, variation.ON_GPU)
    [probe, *_] = entry.probes(variation.CallSetting(0, "float32", entry.plain_sizes()[0]), draw_related)
    prober = Prober(tmp_path, None, lambda _: None)
    original = prober.run_original(probe, [], by_reference=False)

    assert prober.gate(probe, original, (), is_plain=True, by_reference=False)["parts"]


class ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, dy):
        raise NotImplementedError


def test_an_operator_with_no_backward_pass_gets_long_sequences():
    calls = varied(lambda: ForwardOnly.apply(torch.randn(2, 64, 4, 8, requires_grad=True)))

    assert max(call["x"].shape[1] for call in calls) > 128


def wrapping(x):
    return ForwardOnly.apply(x)


def test_only_a_function_that_calls_an_autograd_function_is_also_differentiated():
    def differentiates(test):
        return any(call["x"].requires_grad for call in varied(test))

    assert differentiates(lambda: wrapping(torch.randn(2, 3)))
    assert not differentiates(lambda: with_constants(torch.ones(2, 3), Mode.FAST, tl.float32))
