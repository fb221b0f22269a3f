"""Inference counts towards a run's time limit."""

import pytest

from kernelmut import api
from kernelmut.errors import IncompleteError

ENDLESS = """
import time


def endless(x):
    time.sleep(3600)
"""


def test_a_time_limit_ends_an_inference_that_would_outlast_it(tmp_path, device):
    (file := tmp_path / "slow.py").write_text(ENDLESS)
    with pytest.raises(
        IncompleteError, match=r"inputs of slow\.py:endless were being inferred, so no mutant"
    ):
        api.run(f"{file}:endless", tmp_path / "m", example="f(torch.randn(8))", device=device, time_limit=3)
