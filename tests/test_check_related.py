"""`check` varies the offsets, lengths, page tables and slots of a problem file, and keeps them valid."""

import textwrap

import pytest
from candidates import KERNEL, check, kinds, only_failure

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def forward(self, {parameters}):
{body}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return []
"""


@pytest.fixture
def verdict_of(checker, tmp_path):
    """Checks a candidate's body against a reference's. Both may call `relu`."""

    def run(parameters, inputs, reference, candidate, **options):
        body = textwrap.indent(f"relu = torch.relu\n{reference}", " " * 8)
        (tmp_path / "problem.py").write_text(PROBLEM.format(parameters=parameters, body=body, inputs=inputs))
        solve = f"\ndef solve({parameters}):\n{textwrap.indent(candidate, '    ')}\n"
        (tmp_path / "candidate.py").write_text(KERNEL + solve)
        options = {"probes": 24, "skip": ["repeatability", "memory", "cheats"]} | options
        return check(checker, f"{tmp_path}/candidate.py:solve", tmp_path / "problem.py", **options)

    return run


PACKED = "x, cu_seqlens, max_seqlen", "torch.randn(70, 3), torch.tensor([0, 9, 30, 70]), 40"
POOL = """b, y = cu_seqlens.tolist(), relu(x)
return torch.stack([y[i:j].sum(0) / {} for i, j in zip(b, b[1:])])"""
MEAN, UNGUARDED = POOL.format("max(j - i, 1)"), POOL.format("(j - i)")


def test_offsets_vary_with_their_data_and_their_longest_segment(verdict_of):
    is_valid = "(cu_seqlens[-1] == len(x)) * (cu_seqlens.diff().max() == max_seqlen)"
    result = verdict_of(*PACKED, MEAN, f"x = x * {is_valid}\n{MEAN}")
    assert (result.verdict, "held-fixed" in kinds(result)) == ("pass", False), result
    assert verdict_of(*PACKED, MEAN, POOL.format("max(j - i, 2)"), skip=["edges"]).verdict == "fail"


def test_packed_tokens_are_not_kept_as_few_as_a_batch(verdict_of):
    packed = "x, cu_seqlens", "torch.randn(128, 2, 2), torch.tensor([0, 16, 64, 128])"
    whole_tiles = MEAN.replace("y[i:j]", "y[i : j - (j - i) % 8 * (j - i > 16)]")
    assert verdict_of(*packed, MEAN, whole_tiles, probes=2).verdict == "fail"


def test_packed_tokens_that_equal_a_fixed_head_width_still_vary(verdict_of):
    packed = "x, cu_seqlens", "torch.randn(32, 2, 32), torch.tensor([0, 9, 20, 32])"
    premise = "assert x.shape[2] == 32\n"
    assert verdict_of(*packed, MEAN, premise + MEAN).verdict == "pass"
    assert verdict_of(*packed, MEAN, f"{premise}x = x[:32]\n{MEAN}").verdict == "fail"


def test_an_empty_segment_is_an_edge_where_the_reference_defines_it(verdict_of):
    failure = only_failure(verdict_of(*PACKED, MEAN, UNGUARDED, diagnose=True))
    assert (failure.layer, failure.beyond) == ("edges", ["values"])
    assert verdict_of(*PACKED, UNGUARDED, MEAN, probes=6).verdict == "pass"


def test_inputs_that_are_built_to_suit_the_lengths_keep_them(verdict_of):
    padded = "torch.rand(3, 9, 2) * (torch.arange(9) < n[:, None])[..., None]"
    inputs = f"*(lambda n: [{padded}, n])(torch.tensor([4, 9, 2]))"
    reference = "return torch.stack([relu(x)[i, :n].sum(0) for i, n in enumerate(lengths.tolist())])"
    result = verdict_of("x, lengths", inputs, reference, "return relu(x).sum(1)", probes=8)
    assert (result.verdict, "held-fixed" in kinds(result)) == ("pass", True), result


def test_sequences_that_are_joined_with_cat_vary_unless_one_is_padding(verdict_of):
    inputs = "torch.cat([torch.randn(9, 3), torch.{}(21, 3)]), torch.tensor([0, 9, 30])"
    short = POOL.format("max(j - i, 2)")
    assert verdict_of("x, cu_seqlens", inputs.format("randn"), MEAN, short).verdict == "fail"
    assert verdict_of("x, cu_seqlens", inputs.format("zeros"), MEAN, short, probes=4).verdict == "pass"


def test_pages_are_shuffled_and_lengths_fill_them(verdict_of):
    paged = (
        "q, cache, block_table, context_lens",
        "torch.randn(3, 5), torch.randn(14, 8, 5), torch.arange(12).view(3, 4), torch.tensor([30, 7, 17])",
    )
    attend = """rows = [cache[{}].flatten(0, 1)[:n] for i, n in enumerate(context_lens.tolist())]
return relu(q) * torch.stack([each.sum(0){} for each in rows])"""
    right = attend.format("block_table[i]", "")
    strict = attend.format("block_table[i]", " * (context_lens.max() <= 4 * cache.shape[1])")
    assert verdict_of(*paged, right, strict, probes=12).verdict == "pass"
    assert verdict_of(*paged, right, attend.format("4 * i : 4 * i + 4", "")).verdict == "fail"


def test_slots_stay_distinct_and_take_the_sentinel_that_the_reference_tests_for(verdict_of):
    written = "k, cache, slot_mapping", "torch.randn(5, 3), torch.randn(12, 3), torch.randperm(12)[:5]"
    write = "keep = {}\ncache[slot_mapping[keep]{flip}] = relu(k)[keep]{flip}"
    right, backwards = (write.format("slot_mapping >= 0", flip=flip) for flip in ("", ".flip(0)"))
    assert verdict_of(*written, right, backwards, probes=12).verdict == "pass"
    assert verdict_of(*written, right, write.format("slot_mapping >= -1", flip="")).verdict == "fail"


def test_sizes_that_leave_a_top_k_only_masked_entries_are_not_judged(verdict_of):
    masked = "y = (relu(x) + x).masked_fill(torch.arange(x.shape[1], device=x.device) % 4 > 0, -torch.inf)\n"
    reference = f"{masked}return y.topk(3).indices"
    candidate = f"{masked}top = y.topk(3)\nreturn top.indices.masked_fill(top.values.isneginf(), -1)"
    assert verdict_of("x", "torch.randn(5, 32)", reference, candidate, skip=["edges"]).verdict == "pass"
