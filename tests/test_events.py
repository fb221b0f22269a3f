"""Every command that runs a user's code meets the same events, and none mistakes one for another."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from kernelmut.cli.main import main
from kernelmut.runtime.workers import Worker

KERNEL = (Path(__file__).parent / "fixtures" / "scaled_relu.py").read_text()
PROBLEM = """
import torch
from kernel import suffer
class Model(torch.nn.Module):
    def forward(self, x):
        return suffer(x.relu())
get_inputs, get_init_inputs = lambda: [torch.randn(64)], lambda: []
"""
SUITE = """
import torch
from kernel import reference, scaled_relu
def test_values():
    x, gain = torch.randn(40), torch.randn(40)
    torch.testing.assert_close(scaled_relu(x, gain), reference(x, gain))
"""
SUFFER = """
def suffer(y):
    import ctypes, os, time
    from contextlib import suppress
    if not y.is_meta:
        {}
    return y
"""
EVENTS = {
    "a kill": f"with suppress(FileExistsError): os.mkdir('killed'); os.kill(os.getpid(), {signal.SIGKILL:d})",
    "a hang": "os.mkdir(f'hanging-{os.getpid()}'); time.sleep(600)",
    "a crash": "os.abort()",
    "a stray write": "ctypes.memset(y.data_ptr() + y.nbytes, 1, 4)",
    "another shape": "y = y[None]",
    "no output": "y = None",
}
COMMANDS = {
    "audit": "audit kernel.py -p torch-assert-close --rule drop-store --sample 1",
    "check": "check kernel.py:scaled_relu --reference kernel.py --probes 2 --skip repeatability --skip edges",
    "init": "init kernel.py:scaled_relu --reference kernel.py:reference --example f(*torch.randn(2,40))",
    "pytest": "audit kernel.py --pytest test_kernel.py --rule drop-store --sample 1 --workers 1",
    "cheats": "cheats kernel.py -p torch-assert-close",
    "referee": "referee problem.py",
}
# The exit codes. The code at fault is the candidate for `check`, which fails with 1, and the original for the
# others, which refuse it with 2 or 3. None stands for an event that the command does not claim to see.
EXPECTED = {
    #                 audit check init pytest cheats referee
    "a kill":        (0,    0,    0,   0,     0,     0),
    "a hang":        (3,    1,    3,   3,     3,     3),
    "a crash":       (3,    1,    3,   3,     3,     3),
    "a stray write": (3,    1,    3,   None,  None,  None),
    "another shape": (3,    1,    3,   3,     None,  None),
    "no output":     (3,    1,    2,   3,     None,  3),
}  # fmt: skip
CASES = [
    (event, command, code)
    for event, codes in EXPECTED.items()
    for command, code in zip(COMMANDS, codes, strict=True)
    if code is not None
]


@pytest.fixture
def time_runs_out_on_a_hang(monkeypatch):
    """A worker that says that it hangs reaches its time limit at once."""
    receive = Worker._receive

    def unless_hanging(worker):
        while not worker._connection.poll(0.05):
            if Path(f"hanging-{worker.pid}").exists():
                with monkeypatch.context() as patched:
                    patched.setattr(worker, "timeout", 0)
                    return receive(worker)
        return receive(worker)

    monkeypatch.setattr(Worker, "_receive", unless_hanging)


@pytest.mark.usefixtures("time_runs_out_on_a_hang")
@pytest.mark.parametrize(("event", "command", "code"), CASES)
def test_a_command_meets_an_event(event, command, code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source = KERNEL.replace("    return y\n", "    return suffer(y)\n") + SUFFER.format(EVENTS[event])
    for name, text in {"kernel.py": source, "problem.py": PROBLEM, "test_kernel.py": SUITE}.items():
        Path(name).write_text(text)
    monkeypatch.setattr(sys, "argv", ["kernelmut", *COMMANDS[command].split(), "--device", "cpu", "--json"])
    with pytest.raises(SystemExit) as ended:
        main()
    out, err = capsys.readouterr()
    assert ended.value.code == code, err + out
    assert os.access("killed", os.F_OK) == (event == "a kill")
    assert json.loads(out) if code < 2 else err.startswith("kernelmut: ") or "\nkernelmut: " in err
