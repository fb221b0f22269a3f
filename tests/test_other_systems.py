"""Where Triton has no wheel, all that needs no kernel works, and the rest says why it does not."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from fixtures.runs import FIXTURES, OFFICIAL

from kernelmut.cli.main import app
from kernelmut.support.files import sole_writer

COMMANDS = {command.name or command.callback.__name__ for command in app.registered_commands}
ON_STORED_DATA = [
    "list problems",
    "mutate scaled_relu.py --out mutants",
    f"audit -p {OFFICIAL} --matrix m",
    "synth --matrix m --out suite.json",
    "audit -p suite.json --matrix m",
    "league --matrix m",
    f"compare {OFFICIAL} kernelbench-v0.1 --matrix m",
    f"tolerance -p {OFFICIAL} --matrix m",
    f"calibrate -p {OFFICIAL} --problem L1/19 --out calibrated.toml",
    f"cheats -p {OFFICIAL} --matrix m",
    "show L2/900:9ffdd0d4b1@linear.1 --matrix m",
    "referee L1/23",
    "merge m --out merged",
    "mend damaged",
    "doctor",
    *(
        f"report --matrix m --format {kind} --out r.{kind}"
        for kind in ("html", "sarif")
        if "report" in COMMANDS
    ),
]
NEED_KERNELS = [
    "run scaled_relu.py --out new",
    f"audit scaled_relu.py -p {OFFICIAL}",
    f"audit small_network.py -p {OFFICIAL}",
    f"tolerance scaled_relu.py -p {OFFICIAL}",
    "cheats scaled_relu.py",
    "referee small_network.py",
    "replay witness.json",
]
LOCKED_OUT = "merge m --out busy"


@pytest.fixture(scope="module", params=["darwin", "win32"])
def results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    for name in ("m", "damaged"):
        shutil.copytree(FIXTURES / "format-4/matrix", folder / name)
    min(folder.glob("damaged/margins/*")).write_bytes(b"")
    for name in ("scaled_relu.py", "small_network.py", "format-1/witness.json"):
        shutil.copy(FIXTURES / name, folder)
    python = [sys.executable, "-X", "warn_default_encoding"]
    commands = [*ON_STORED_DATA, *NEED_KERNELS, LOCKED_OUT]
    with sole_writer(folder / "busy"):
        done = subprocess.run(
            [*python, "-P", FIXTURES / "without_posix.py", request.param, *commands],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("command", ON_STORED_DATA)
def test_a_command_on_stored_data_works(results, command):
    code, out, err = results[command]
    assert (code, err) == (0, "")
    assert out


@pytest.mark.parametrize("command", NEED_KERNELS)
def test_a_command_that_runs_kernels_says_that_it_needs_linux(results, command):
    code, out, err = results[command]
    assert (code, out) == (4, "")
    [line] = err.splitlines()
    assert "running kernels needs Linux" in line


def test_doctor_says_so_beforehand(results):
    assert "needs Linux" in " ".join(results["doctor"][1].split())


def test_a_second_writer_is_kept_out(results):
    assert results[LOCKED_OUT][::2] == [2, "kernelmut: another run is writing to busy\n"]
