import contextlib
import functools
import os
import signal
import subprocess
import sys

import pytest
from fixtures import warm_servers

from kernelmut.runtime import runtime

# The tests use every core through processes, and PyTorch's threads would only fight them.
os.environ["OMP_NUM_THREADS"] = "1"
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@functools.cache
def has_gpu():
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="leave out the tests that are slow or start a worker"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = [
            each for each in items if not (each.get_closest_marker("slow") or "device" in each.fixturenames)
        ]


@pytest.fixture(scope="session", autouse=True)
def shared_servers(request):
    """Commands fork their servers from warm ones. With `--quick`, a test that starts Python is skipped."""
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        if request.config.getoption("quick"):
            patch.setattr(subprocess.Popen, "__init__", _skipping_python(subprocess.Popen.__init__))
        else:
            patch.setenv(warm_servers.FOLDER_VARIABLE, stack.enter_context(warm_servers.roots()))
            patch.setattr(runtime, "start_server", warm_servers.start_server)
        yield


def _skipping_python(start):
    def unless_python(process, command, *args, **kwargs):
        if {sys.executable, "bash"} & set(map(str, command)):
            pytest.skip("it starts a process")
        start(process, command, *args, **kwargs)

    return unless_python


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("no NVIDIA GPU")


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def checker(device):
    from kernelmut import api

    with api.Checker(device) as warm:
        yield warm
