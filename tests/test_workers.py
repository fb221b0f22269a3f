"""How a worker ends: what the run learns of it, and that nothing it started is left."""

import itertools
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from kernelmut.runtime.exits import Cause, Phase, WorkerFailed, WorkerLost
from kernelmut.runtime.jobs import Job
from kernelmut.runtime.runtime import Runtime

TIMEOUT = 120
SLEEPERS = """
import subprocess
plain = subprocess.Popen(["sleep", "600"]).pid
in_a_session = subprocess.Popen(["sleep", "600"], start_new_session=True).pid
orphan = int(subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True))
answer = [plain, in_a_session, orphan]
"""


@dataclass
class Script(Job):
    handler = "test_workers:run_script"
    source: str


def run_script(job, _):
    names = {"os": os, "signal": signal, "time": time, "answer": True}
    yield Phase.CANDIDATE
    exec(job.source, names)
    yield names["answer"]


@pytest.fixture(scope="module")
def pool():
    with Runtime("cpu") as runtime:
        yield runtime.runners(2, None, retire_after=2)


def ask(worker, source, timeout=TIMEOUT):
    [answer] = worker.stream(Script(source), timeout)
    return answer


def running(pids):
    return [pid for pid in pids if Path(f"/proc/{pid}").exists()]


@pytest.mark.parametrize(
    ("source", "cause", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", Cause.KILLED, -signal.SIGKILL),
        ("os.kill(os.getpid(), signal.SIGTERM)", Cause.KILLED, -signal.SIGTERM),
        ("os.kill(os.getpid(), signal.SIGSEGV)", Cause.CRASH, -signal.SIGSEGV),
        ("signal.setitimer(signal.ITIMER_REAL, 0.01); time.sleep(600)", Cause.ALARM, -signal.SIGALRM),
        ("os._exit(7)", Cause.CRASH, 7),
        ("raise SystemExit", Cause.CRASH, 0),
        ("os.fork() or time.sleep(600); os.abort()", Cause.CRASH, -signal.SIGABRT),
        ("os.system('sleep 600 &'); os.abort()", Cause.CRASH, -signal.SIGABRT),
    ],
)
def test_a_lost_worker_says_how_and_when_it_ended(pool, source, cause, status):
    with pytest.raises(WorkerLost) as raised, pool.lease(None) as worker:
        ask(worker, source)
    assert (raised.value.cause, raised.value.status, raised.value.phase) == (cause, status, Phase.CANDIDATE)


def test_a_silent_worker_has_hung(pool):
    with pytest.raises(WorkerLost) as raised, pool.lease(None) as worker:
        ask(worker, "time.sleep(600)", timeout=0.1)
    assert (raised.value.cause, raised.value.status, worker.alive) == (Cause.HANG, None, False)


def test_the_time_that_a_run_was_suspended_is_no_hang(pool, monkeypatch):
    with pool.lease(None) as worker:
        # Each reading of the clock is an hour after the last, as if the machine had been frozen in between.
        with monkeypatch.context() as patched:
            patched.setattr(time, "monotonic", itertools.count(time.monotonic(), 3600).__next__)
            assert ask(worker, "time.sleep(0.5)")
        assert worker.alive


@pytest.mark.parametrize(
    ("error", "cause"), [("MemoryError", Cause.OUT_OF_MEMORY), ("ValueError", Cause.INTERNAL)]
)
def test_an_exception_that_a_worker_lets_out_has_its_cause(pool, error, cause):
    with pytest.raises(WorkerFailed) as raised, pool.lease(None) as worker:
        ask(worker, f"raise {error}('why')")
    assert (raised.value.summary, raised.value.cause) == (f"{error}: why", cause)


def test_a_workers_descendants_end_with_it_and_with_no_other(pool):
    with pool.lease(1) as first, pool.lease(2) as second:
        of_first, of_second = ask(first, SLEEPERS), ask(second, SLEEPERS)
        first.end()
        assert running(of_first + of_second) == of_second
        with pytest.raises(WorkerLost):
            ask(second, "os.abort()")
    assert not running(of_second)


def test_descendants_end_with_the_run():
    with Runtime("cpu") as runtime:
        with runtime.runners(1, None, retire_after=1).lease(None) as worker:
            sleepers = ask(worker, SLEEPERS)
        assert running(sleepers) == sleepers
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


SERVER_WITH_A_SPY = """
import os
import torch

def is_available():
    assert os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK"), "this would start CUDA"
    return False

torch.cuda.is_available = is_available
from kernelmut.worker import service

for prepare in (service.warm_up, service.prepare_compiler, service.import_for_models):
    prepare()
"""


def test_a_fork_server_asks_for_no_gpu_since_its_workers_could_then_use_none():
    done = subprocess.run([sys.executable, "-c", SERVER_WITH_A_SPY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
