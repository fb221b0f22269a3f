"""Calls of serving kernels are varied validly. Each function stands for a launcher, and asserts its needs."""

import itertools
import json
import os
from pathlib import Path

import pytest
import torch

from kernelmut.workflows.pytest_audit import related, variation
from kernelmut.workflows.pytest_audit.dimensions import main_tensor
from kernelmut.workflows.pytest_audit.entries import entries_of
from kernelmut.workflows.pytest_audit.messages import key_of
from kernelmut.workflows.pytest_audit.options import with_argument
from kernelmut.workflows.pytest_audit.other_values import in_place_of
from kernelmut.workflows.pytest_audit.thresholds import thresholds
from kernelmut.workflows.pytest_audit.worker.calls import make_call, value_of
from kernelmut.workflows.pytest_audit.worker.recording import Recording
from kernelmut.workflows.pytest_audit.worker.related import draw_related

FILE = os.path.realpath(__file__)
BUDGET = variation.ON_GPU._replace(elements=2**16, most_elements=2**18)


class EveryCallLaunches:
    launches = property(lambda _, counter=itertools.count(): next(counter))  # noqa: B008


def recorded(function, *arguments):
    recording = Recording([FILE], {FILE: entries_of(Path(FILE).read_text())}, EveryCallLaunches(), Path())
    with recording.running():
        function(*arguments)
    return json.loads(json.dumps(next(iter(recording.calls.values()))))


def made(entry, *settings):
    """Make the varied calls of these settings, and return their arguments by name."""
    found = []
    for probe in (probe for each in settings for probe in entry.probes(each, draw_related)[:4]):
        make_call(probe, None)
        found.append({key_of(each): value_of(each) for each in probe["arguments"]})
    return found


def varied(call):
    entry = variation.entries([call], BUDGET)[0]
    plain = entry.plain_sizes()[0]
    settings = [variation.CallSetting(at, "float32", plain) for at in range(len(entry.options))]
    settings += [variation.CallSetting(0, "float32", e) for e in entry.other_sizes(plain, thresholds(""))]
    assert entry.probes(settings[0], draw_related)
    return made(entry, *settings)


def decode(q, keys, out, req_to_token, seq_lens, partial, num_splits, page_size, key_scale=None):
    assert q.shape == out.shape and q.shape[1] % keys.shape[-2] == 0
    assert partial.shape == (*out.shape[:2], num_splits, out.shape[2] + 1) and partial.dtype == torch.float32
    assert keys.shape[1:-2] == ((page_size,) if page_size > 1 else ()) and page_size in (1, 16)
    assert len(q) == len(req_to_token) == len(seq_lens) and req_to_token.min() >= 0
    assert req_to_token.max() < len(keys) and seq_lens.max() <= req_to_token.shape[1] * page_size
    out += 1


def decoding(page_size, heads=(8, 2), dtype=torch.float16):
    """A call with a large cache, whose number of splits equals its key heads by chance."""
    q, cache = torch.randn(3, heads[0], 32).half(), torch.randn(8192, heads[1], 32).to(dtype)
    table = torch.randint(len(cache) // page_size, (3, 320 // page_size))
    table[1, 0] = table[0, 0]
    if page_size > 1:
        cache, table = cache.unflatten(0, (-1, page_size)), table[..., None]
    partial, scale = torch.zeros(3, heads[0], 2, 33), torch.tensor(0.5) if dtype.itemsize == 1 else None
    return recorded(
        decode, q, cache, torch.zeros_like(q), table, torch.full((3,), 307), partial, 2, page_size, scale
    )


@pytest.mark.parametrize(
    ("page_size", "heads", "dtype"),
    [
        (1, (8, 2), torch.float16),
        (16, (8, 2), torch.float16),
        (16, (16, 4), torch.float16),
        (16, (8, 2), torch.float8_e4m3fn),
    ],
)
def test_a_large_cache_becomes_small_and_its_sequences_stay_long(page_size, heads, dtype):
    calls = varied(decoding(page_size, heads, dtype))

    assert calls[0]["keys"].numel() < 2**16 and max(call["seq_lens"].max() for call in calls) >= 320
    assert len({call["q"].shape for call in calls}) > 2 and min(call["seq_lens"].min() for call in calls) == 1


def test_a_test_with_a_large_cache_can_be_repeated_with_a_small_one():
    call = decoding(1)
    [entry, *_] = variation.entries([call], BUDGET)

    assert main_tensor(call)["name"] == "q"
    assert {each["keys"].shape for each in made(entry, entry.like_the_suite(resized=False))} == {(450, 2, 32)}


def convolve(x, conv_state, weight, state_indices, null_block_id):
    used = state_indices if null_block_id is None else state_indices[state_indices != null_block_id]
    assert 2 <= weight.shape[1] == conv_state.shape[2] + 1 <= 4 and len(x) == len(state_indices)
    assert 0 < len(used.unique()) == len(used) and used.min() > 0
    conv_state[used.long()] += 1
    return x + 1


def convolving(*slots):
    x, state, weight = torch.randn(len(slots), 24, 6), torch.randn(30, 24, 3), torch.randn(24, 4)
    return recorded(convolve, x, state, weight, torch.tensor(slots).int(), 0)


@pytest.mark.parametrize("slots", [(7, 29, 1), (7, 29, 1, 0, 0)])
def test_a_filter_only_gets_narrower_and_the_null_block_is_only_padding(slots):
    calls = varied(convolving(*slots))

    assert {call["weight"].shape[1] for call in calls} == {2, 3, 4}
    assert any(0 in call["state_indices"] for call in calls) == (0 in slots)
    assert any(call["x"].shape[2] < call["conv_state"].shape[2] for call in calls)


def test_a_call_without_its_null_block_has_no_padding():
    call = convolving(7, 29, 1, 0, 0)
    calls = varied(with_argument(call, 4, call["arguments"][4] | {"value": None}))

    assert not any(0 in each["state_indices"] for each in calls)


def test_a_call_at_a_tests_sizes_has_its_integers_first_and_then_others():
    [entry, *_] = variation.entries([convolving(7, 29, 1, 0, 0)], BUDGET)
    first, second, *_ = made(entry, entry.like_the_suite(resized=False))

    assert first["state_indices"].tolist() == [7, 29, 1, 0, 0] != second["state_indices"].tolist()


def score(q, keys, scores, req_to_token, seq_lens):
    assert seq_lens.max() <= req_to_token.shape[1] == scores.shape[1] and req_to_token.max() < len(keys)
    scores += 1


def test_an_axis_as_long_as_a_token_table_keeps_its_size():
    q, keys, table = torch.randn(3, 2, 8), torch.randn(500, 2, 8), torch.randperm(500)[:150].view(3, 50)
    call = recorded(score, q, keys, torch.zeros(3, 50), table, torch.tensor([50, 9, 31]))

    assert not related.held_in(call) and len({each["q"].shape for each in varied(call)}) > 2


def gated(x, gate, states, cu_seqlens, slots, has_initial_state):
    assert cu_seqlens[-1] == len(x) and len(slots) == len(cu_seqlens) - 1 and slots.max() < len(states)
    return x + 1


@pytest.mark.parametrize(("at", "is_valid"), [(1, True), (5, True), (2, False)])
def test_a_tensor_that_roles_refer_to_may_become_none(at, is_valid):
    x, offsets, flags = torch.randn(50, 8), torch.tensor([0, 7, 30, 50]), torch.ones(3, dtype=torch.bool)
    call = recorded(gated, x, x + 1, torch.randn(20, 8), offsets, torch.tensor([9, 2, 17]), flags)
    call = with_argument(call, at, in_place_of(call["arguments"][at]) | {"value": None})
    [entry, *_] = variation.entries([call], BUDGET)

    assert bool(made(entry, entry.like_the_suite(resized=False))) == is_valid
