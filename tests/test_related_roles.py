import itertools

import pytest
import torch

from kernelmut.worker.related.drawing import PATTERNS
from kernelmut.worker.related.recognition import recognise
from kernelmut.worker.related.redrawing import NoValidValues, may_have_empty_segments, redrawn
from kernelmut.worker.related.roles import Role


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def kinds(roles):
    return {name: role.kind if isinstance(role, Role) else role.how for name, role in roles.items()}


def draws(example, *, adds_empty=False, writes=False, **shapes):
    """Calls like the example, with these other shapes, in every pattern."""
    roles = recognise(example, writes=writes)
    resized = example | {name: torch.empty(shape) for name, shape in shapes.items()}
    for pattern, seed in itertools.product(PATTERNS, range(8)):
        yield resized | redrawn(roles, resized, pattern, seed, adds_empty=adds_empty)


CU = ints(0, 5, 45, 60)
VARLEN = {"q": torch.ones(60, 4, 8), "cu_q": CU, "cu_k": CU.clone(), "seq_lens": CU.diff(), "max_seqlen": 40}
PAGED = {
    "q": torch.ones(3, 2, 8),
    "cache": torch.ones(20, 16, 2, 8),
    "block_table": torch.arange(12, dtype=torch.int32).flip(0).view(3, 4),
    "context_lens": ints(50, 3, 17),
}
SLOTS = {"k": torch.ones(5, 2, 8), "k_cache": torch.zeros(6, 4, 2, 8), "slot_mapping": ints(20, 3, -1, 7, 11)}


def test_what_is_computed_from_offsets_follows_them():
    assert kinds(recognise(VARLEN)) == {
        "cu_q": "offsets",
        "cu_k": "same",
        "seq_lens": "counts",
        "max_seqlen": "longest",
    }
    calls = list(draws(VARLEN, q=(201, 4, 8)))
    for call in calls:
        assert (call["cu_q"][-1], call["cu_q"].dtype) == (201, torch.int32) and call["cu_k"].equal(
            call["cu_q"]
        )
        assert call["seq_lens"].equal(call["cu_q"].diff()) and call["max_seqlen"] == call["seq_lens"].max()
    assert {len(call["seq_lens"]) for call in calls} == {1, 3}
    assert min(call["seq_lens"].min() for call in calls) == 1


def test_empty_segments_come_only_on_request_and_never_for_lengths():
    assert any(call["seq_lens"].min() == 0 for call in draws(VARLEN, adds_empty=True))
    assert (may_have_empty_segments(recognise(VARLEN)), may_have_empty_segments(recognise(PAGED))) == (
        True,
        False,
    )


def test_a_named_maximum_limits_the_segments_and_a_state_gives_their_number():
    example = {"x": torch.ones(60, 8), "cu": CU, "state": torch.ones(3, 8), "max_len": 48}
    for call in draws(example, x=(200, 8), state=(5, 8)):
        assert (len(call["cu"]), call["cu"][-1], call["max_len"]) == (6, 200, 48) and call[
            "cu"
        ].diff().max() <= 48
    with pytest.raises(NoValidValues):
        next(draws(example, x=(200, 8)))


def test_keys_stay_as_long_as_their_queries():
    example = {"q": torch.ones(60, 8), "k": torch.ones(90, 8), "cu_q": CU, "cu_k": ints(0, 9, 70, 90)}
    for swapped in (example, dict(reversed(example.items()))):
        for call in draws(swapped, adds_empty=True, q=(17, 8), k=(31, 8)):
            assert (call["cu_k"].diff() >= call["cu_q"].diff().clamp(min=1)).all() and call["cu_k"][-1] == 31


def test_lengths_fit_their_pages_and_the_pages_fit_the_cache():
    assert kinds(recognise(PAGED)) == {"block_table": "page table", "context_lens": "lengths"}
    for call in draws(PAGED, q=(5, 2, 8), cache=(23, 7, 2, 8)):
        table, lengths = call["block_table"], call["context_lens"]
        assert table.shape == (5, 4) and len(table.unique()) == 20 and table.max() < 23
        assert len(lengths) == 5 and lengths.min() >= 1 and lengths.max() == 28


def test_a_call_that_may_append_keeps_the_room_of_its_example():
    assert max(call["context_lens"].max() for call in draws(PAGED, writes=True)) == 50


def test_slots_stay_distinct_and_keep_their_sentinel():
    calls = list(draws(SLOTS, k=(9, 2, 8), k_cache=(3, 4, 2, 8)))
    for slots in (call["slot_mapping"] for call in calls):
        assert len(slots) == 9 and len(slots[slots >= 0].unique()) == (slots >= 0).sum() and slots.max() < 12
    assert any(call["slot_mapping"].min() == -1 for call in calls)


def test_routing_permutations_and_labels():
    routed = {"x": torch.ones(3, 32), "w": torch.ones(4, 32, 16), "topk_ids": ints([0, 3], [2, 1], [3, 1])}
    for call in draws(routed, x=(50, 32), w=(9, 32, 16)):
        assert (
            call["topk_ids"].shape == (50, 2) and call["topk_ids"].diff().all() and call["topk_ids"].max() < 4
        )
    for call in draws({"x": torch.ones(6, 9), "p": ints(3, 1, 0, 5, 4, 2)}, x=(11, 9)):
        assert sorted(call["p"].tolist()) == list(range(11))
    labelled = {"logits": torch.ones(4, 10), "labels": ints(1, -100, 9, 3)}
    assert {y for call in draws(labelled, logits=(30, 3)) for y in call["labels"].tolist()} == {-100, 0, 1, 2}


@pytest.mark.parametrize(
    "example",
    [
        VARLEN | {"chunk_indices": ints([0, 0], [1, 0], [1, 1], [2, 0])},
        VARLEN | {"mask": torch.ones(3, 40, dtype=torch.bool)},
        PAGED | {"slot_mapping": ints(177, 115, 33)},
        {"x": torch.ones(61, 8), "cu_seqlens": CU},
        {"x": torch.ones(96, 8), "offs": ints(32, 48, 96)},
        {"x": torch.ones(70, 8), "start_loc": ints(0, 20, 40), "seq_lens": ints(5, 20, 9)},
        PAGED | {"total_tokens": 70},
        {"x": torch.ones(8, 8), "position_ids": torch.arange(8)},
        {"x": torch.ones(6, 9), "perm": ints(3, 1, 0, 5, 4, 2), "inverse": ints(2, 1, 5, 0, 4, 3)},
    ],
)
def test_a_call_with_any_integer_in_doubt_has_no_roles(example):
    assert recognise(example) == {}


def test_starts_without_the_total_and_ends_without_the_zero():
    for name, given in (("b_start_loc", ints(0, 5, 45)), ("cu_tokens", ints(5, 45, 60))):
        seen = set()
        for call in draws({"x": torch.ones(60, 8), name: given}, x=(33, 8)):
            edges = [*call[name].tolist(), 33] if name == "b_start_loc" else [0, *call[name].tolist()]
            assert (edges[0], edges[-1]) == (0, 33) and edges == sorted(set(edges))
            seen.add(tuple(edges))
        assert len(seen) > 5


def test_starts_whose_last_equals_an_axis_are_not_taken_for_offsets():
    example = {"x": torch.ones(60, 32), "b_start_loc": ints(0, 5, 32), "b_seq_len": ints(5, 27, 28)}
    assert kinds(recognise(example)) == {"b_seq_len": "counts", "b_start_loc": "starts"}


def test_a_page_list_stays_inside_its_pool_and_its_offsets_end_with_it():
    example = {"pool": torch.ones(70, 8), "kv_indptr": CU, "kv_indices": torch.arange(60).flip(0)}
    for call in draws(example, adds_empty=True, pool=(41, 8)):
        pages = call["kv_indices"]
        assert call["kv_indptr"][-1] == len(pages) == len(pages.unique()) and pages.max() < 41
        assert call["kv_indptr"].diff().min() > 0


def test_a_token_table_with_requests_and_a_cached_prefix():
    example = {
        "q": torch.ones(14, 2, 8),
        "k": torch.ones(110, 2, 8),
        "req_to_tokens": torch.arange(100).view(5, 20),
        "b_req_idx": ints(4, 0, 2),
        "b_start_loc": ints(0, 3, 10),
        "b_seq_len": ints(9, 7, 15),
        "b_prompt_cache_len": ints(6, 0, 11),
    }
    assert kinds(recognise(example))["b_prompt_cache_len"] == "prefix"
    for call in draws(example, q=(25, 2, 8), k=(130, 2, 8)):
        new = call["b_seq_len"] - call["b_prompt_cache_len"]
        assert new.sum() == 25 and (new.cumsum(0) - new).equal(call["b_start_loc"].long())
        assert call["b_prompt_cache_len"].min() >= 0 and call["b_seq_len"].max() <= 20
        assert len(call["b_req_idx"].unique()) == 3 and call["b_req_idx"].max() < 5


def test_queries_with_starts_stay_packed_beside_a_page_table():
    example = PAGED | {"q": torch.ones(14, 2, 8), "q_start_loc": ints(0, 9, 11), "q_lens": ints(9, 2, 3)}
    for call in draws(example, q=(30, 2, 8)):
        assert call["q_lens"].sum() == 30 and (call["context_lens"] >= call["q_lens"]).all()
        assert call["context_lens"].max() <= 64


def test_a_flag_for_each_sequences_initial_state_is_no_padding_mask():
    example = {"x": torch.ones(60, 8), "cu_seqlens": CU, "has_initial_state": torch.ones(3, dtype=torch.bool)}
    offsets = [call["cu_seqlens"].tolist() for call in draws(example, x=(33, 8))]
    assert {(len(each), each[-1]) for each in offsets} == {(4, 33)}


def test_the_tokens_vary_alone_where_they_equal_the_width_of_a_head():
    packed = {"q": torch.ones(60, 4, 60), "cu_q": CU, "head_dim": 60}
    assert {int(call["cu_q"][-1]) for call in draws(packed, q=(201, 4, 60))} == {201}
    written = SLOTS | {"k": torch.ones(5, 2, 5), "k_cache": torch.zeros(6, 4, 2, 5)}
    assert {len(call["slot_mapping"]) for call in draws(written, writes=True, k=(9, 2, 5))} == {9}


def test_both_axes_of_a_square_bias_count_tokens():
    example = {"q": torch.ones(60, 4, 8), "bias": torch.ones(4, 60, 60), "cu_q": CU}
    with pytest.raises(NoValidValues):
        list(draws(example, q=(70, 4, 8), bias=(4, 70, 60)))


def test_only_a_call_that_writes_to_the_cache_keeps_room_and_distinct_pages():
    example = PAGED | {"block_table": PAGED["block_table"] // 2}
    for intact, distinct, longest in ((["cache"], None, 64), (["q"], "all", 50)):
        roles = recognise(example, writes=True, intact=intact)
        assert roles["block_table"].relation.distinct == distinct
        assert roles["context_lens"].relation.bound == longest


def test_a_token_table_holds_pages_only_if_the_page_size_and_the_lengths_show_it():
    example = {key: x for key, x in PAGED.items() if key != "block_table"}
    example |= {"req_to_token": PAGED["block_table"][..., None], "page_size": 16}
    for call in draws(example, q=(5, 2, 8)):
        assert call["req_to_token"].shape == (5, 4, 1) and call["context_lens"].max() == 64
    assert (
        recognise(example | {"page_size": 32}) == recognise(example | {"context_lens": ints(4, 3, 1)}) == {}
    )


def test_slot_0_is_padding_only_where_an_argument_says_so():
    example = SLOTS | {"slot_mapping": ints(20, 3, 7, 0, 0)}
    assert recognise(example) == recognise(example | {"pad_slot_id": -1}) == {}
    assert recognise(example | {"null_block_id": 0})["slot_mapping"].relation.sentinel == 0
    unpadded = SLOTS | {"slot_mapping": ints(20, 3, 7, 1, 2), "null_block_id": 0}
    assert min(call["slot_mapping"].min() for call in draws(unpadded)) == 1
