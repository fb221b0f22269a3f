"""What the census must find by itself on a GPU, at KernelBench's real sizes."""

import pytest

from kernelmut import api

pytestmark = pytest.mark.gpu
OFFICIAL = "kernelbench-official"


def test_the_official_check_accepts_a_broken_softmax_and_rejects_a_correct_convolution(tmp_path):
    api.run(["L1/23", "L1/50"], tmp_path, protocols=OFFICIAL, device="cuda", rules="drop-store")
    [score] = api.audit(OFFICIAL, matrix=tmp_path).protocols
    assert not score.scaled
    [all_zeros] = score.misses
    assert (all_zeros.id.partition(":")[0], all_zeros.cause) == ("L1/23", "tolerance")
    assert api.replay(all_zeros.id, matrix=tmp_path, device="cuda").reproduced
    [convolution] = [each for each in score.falsely_rejected if each.id == "L1/50:original"]
    assert convolution.tolerance_needed > 1e-4 > convolution.tolerance_needed_no_tf32


def test_a_small_card_completes_the_largest_problems(tmp_path):
    """Softsign has the most temporaries. The Frobenius norm cannot shrink, so its references take turns."""
    problems = ["L1/30", "L1/37", "L1/94"]
    api.run(
        problems,
        tmp_path,
        protocols=OFFICIAL,
        device="cuda",
        rules="swap-add-subtract",
        gpu_memory=24 * 2**30,
    )
    [score] = api.audit(OFFICIAL, matrix=tmp_path).protocols
    assert (score.not_run, score.false_rejections) == (0, 0)
    assert {name: rate.scaled for name, rate in score.problems.items() if rate.scored} == {
        "L1/30": True,
        "L1/37": False,
        "L1/94": False,
    }
