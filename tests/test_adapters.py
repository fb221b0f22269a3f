"""PyTorch's operators, played on the bundled kernels."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from lowering_cases import all_cases

pytestmark = pytest.mark.slow

CASES = all_cases()


@pytest.fixture(scope="module")
def played(device):
    command = [sys.executable, "-m", "lowering_cases", device]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parent))


@pytest.mark.parametrize("name", CASES)
def test_it_gives_pytorch_s_answer_on_the_expected_kernels(played, name):
    assert played[name] == list(CASES[name].calls), played[name]
