"""How a worker ends: what the run learns of it, and that nothing it started is left."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from kernelmut.runtime.messages import Job, WorkerConfig, WorkerFailed
from kernelmut.runtime.workers import ForkServer, Worker, WorkerLost

PATIENCE = 120
SLEEPERS = """
import subprocess
plain = subprocess.Popen(["sleep", "600"]).pid
in_a_session = subprocess.Popen(["sleep", "600"], start_new_session=True).pid
orphan = int(subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True))
answer = [plain, in_a_session, orphan]
"""


@dataclass
class Script(Job):
    source: str

    def answers(self, config):
        names = {"os": os, "signal": signal, "time": time, "answer": True}
        exec(self.source, names)
        yield names["answer"]


@pytest.fixture(scope="module")
def server():
    server = ForkServer(interpret=True)
    yield server
    server.close()


def ask(worker, source, patience=PATIENCE):
    [answer] = worker.stream(Script(source), patience)
    return answer


def running(pids):
    return [pid for pid in pids if Path(f"/proc/{pid}").exists()]


@pytest.mark.parametrize(
    ("source", "number", "exit_code", "from_outside"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", signal.SIGKILL, None, True),
        ("os.kill(os.getpid(), signal.SIGTERM)", signal.SIGTERM, None, True),
        ("os.kill(os.getpid(), signal.SIGSEGV)", signal.SIGSEGV, None, False),
        ("os._exit(7)", None, 7, False),
        ("raise SystemExit", None, 0, False),
        ("os.fork() or time.sleep(600); os.abort()", signal.SIGABRT, None, False),
        ("os.system('sleep 600 &'); os.abort()", signal.SIGABRT, None, False),
    ],
)
def test_a_lost_worker_says_how_it_ended(server, source, number, exit_code, from_outside):
    with pytest.raises(WorkerLost) as raised:
        ask(Worker(server, WorkerConfig()), source)
    loss = raised.value
    assert (loss.signal, loss.exit_code, loss.hung) == (number, exit_code, False)
    assert loss.from_outside == from_outside


def test_a_silent_worker_was_not_killed_from_outside(server):
    with pytest.raises(WorkerLost) as raised:
        ask(Worker(server, WorkerConfig()), "time.sleep(600)", patience=0.1)
    assert (raised.value.hung, raised.value.signal, raised.value.from_outside) == (True, None, False)


@pytest.mark.parametrize(("error", "out_of_memory"), [("MemoryError", True), ("ValueError", False)])
def test_an_exception_that_a_worker_lets_out_has_its_cause(server, error, out_of_memory):
    with pytest.raises(WorkerFailed) as raised:
        ask(Worker(server, WorkerConfig()), f"raise {error}('why')")
    assert (raised.value.cause, raised.value.out_of_memory) == (f"{error}: why", out_of_memory)


def test_a_workers_descendants_end_with_it_and_with_no_other(server):
    first, second = Worker(server, WorkerConfig()), Worker(server, WorkerConfig())
    of_first, of_second = ask(first, SLEEPERS), ask(second, SLEEPERS)
    first.end()
    assert running(of_first + of_second) == of_second
    with pytest.raises(WorkerLost):
        ask(second, "os.abort()")
    assert not running(of_second)


def test_descendants_end_with_the_run():
    server = ForkServer(interpret=True)
    sleepers = ask(Worker(server, WorkerConfig()), SLEEPERS)
    assert running(sleepers) == sleepers
    server.close()
    assert not running(sleepers)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_command_removes_its_temporary_folders(number, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    target = Path(__file__).parent / "fixtures" / "scaled_relu.py"
    command = [sys.executable, "-m", "kernelmut", "run", target, "--device", "cpu", "--out", tmp_path / "out"]
    with subprocess.Popen(
        command,
        env=os.environ | {"TMPDIR": str(scratch)},
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        while not any(scratch.glob("kernelmut-*")):
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(0.1)
        process.send_signal(number)
        complaint = process.communicate()[1]
    assert process.returncode == 4
    assert "interrupted" in complaint
    assert not any(scratch.glob("kernelmut-*"))
