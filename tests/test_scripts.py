"""scripts/install refuses a Python that cannot work, before it downloads anything."""

import os
import shutil
import subprocess
import sys
import venv

import pytest
from manual import ROOT


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    return tmp_path


def refusal(checkout, python):
    environment = os.environ | {"PYTHON": str(python)}
    done = subprocess.run([checkout / "scripts/install"], env=environment, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    return done.stderr


def test_an_old_python_is_refused_and_leaves_no_venv_for_the_next_try(checkout):
    old = checkout / "python3.9"
    pretence = "import sys; sys.version_info = (3, 9); exec(sys.argv[2])"
    old.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{pretence}" "$@"\n')
    old.chmod(0o755)
    assert "needs Python 3.11" in refusal(checkout, old)
    assert not (checkout / ".venv").exists()


def test_a_venv_without_pip_is_named_and_kept(checkout):
    venv.create(checkout / ".venv", symlinks=True)
    assert "Delete it" in refusal(checkout, sys.executable)
    assert (checkout / ".venv/bin/python").exists()
