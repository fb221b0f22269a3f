"""`replay --script` writes a program that fails until the bug is fixed, or says why it cannot."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from candidates import LINEAR, check, function, model, only_failure, problem, with_backward

from kernelmut import api
from kernelmut.errors import InputError

LAST_TILE = ("triton.cdiv(x.numel(), 256)", "x.numel() // 256")


def saved(checker, candidate, reference, folder):
    return only_failure(check(checker, candidate, reference, out=folder / "failures")).artefact


def run(script, device):
    """Runs it from another folder, where kernelmut cannot be imported."""
    code = "import runpy, sys; sys.modules['kernelmut'] = None; sys.path.insert(0, sys.argv[2]);"
    code += "runpy.run_path(sys.argv[1], run_name='__main__')"
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [sys.executable, "-B", "-c", code, script, script.parent]
    return subprocess.run(command, cwd="/", env=environment, capture_output=True, text=True)


def as_function(folder, *, is_fixed):
    return function(folder, edit=("", "") if is_fixed else LAST_TILE), "relu"


def as_model(folder, *, is_fixed):
    layers = "self.w, self.b = nn.Parameter(torch.randn(features, 24)), nn.Parameter(torch.zeros(24))"
    return model(folder, layers, "relu(x @ self.w + self.b)" if is_fixed else "relu(x @ self.w)"), problem(
        folder, **LINEAR
    )


def as_gradient(folder, *, is_fixed):
    return with_backward(folder, "dy * (x > 0)" if is_fixed else "dy.clone()"), problem(folder)


@pytest.mark.parametrize("written", [as_function, as_model, as_gradient])
def test_the_script_fails_until_the_candidate_is_fixed(written, checker, device, tmp_path):
    candidate, reference = written(tmp_path, is_fixed=False)
    script = tmp_path / "report" / "repro.py"
    replay = api.replay(saved(checker, candidate, reference, tmp_path), script=script, device=device)
    assert replay.script == str(script) and [*script.parent.iterdir()] == [script]
    done = run(script, device)
    assert done.returncode == 1 and "elements are wrong" in done.stderr, done.stderr

    fixed, _ = written(tmp_path, is_fixed=True)
    Path(str(fixed).partition(":")[0]).replace(str(candidate).partition(":")[0])
    if Path(reference).is_file():
        Path(reference).unlink()
    done = run(script, device)
    assert done.returncode == 0, done.stderr


def test_a_failure_that_no_script_shows_is_refused_and_nothing_is_written(checker, device, tmp_path):
    stray = function(tmp_path, edit=("0.0), mask=at < n", "0.0)"))
    failure, script = Path(saved(checker, stray, problem(tmp_path), tmp_path)), tmp_path / "repro.py"
    with pytest.raises(InputError, match=r"cannot show this failure.*writes outside"):
        api.replay(failure, script=script, device=device)
    record = json.loads(failure.read_text())
    failure.write_text(json.dumps(record | {"step": record["step"] | {"rehearsed": True}}))
    with pytest.raises(InputError, match="series of calls"):
        api.replay(failure, script=script, device=device)
    assert not script.exists()

    script.write_text("mine = 1\n")
    with pytest.raises(InputError, match="did not write it"):
        api.replay(failure, script=script, device=device)
    with pytest.raises(InputError, match="is not one"):
        api.replay("0123abcd", script=tmp_path / "other.py")
