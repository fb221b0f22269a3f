"""The processes of a suite's interpreter.

    root (torch, Triton) --fork--> collector (pytest, up to its first use of CUDA) --fork--> workers
                         --fork--> a worker that imports the suite itself, with a mutant in place

A forked child cannot use its parent's CUDA, so the collector becomes a fork server at the moment that the
suite first asks for it. By then the slow imports are usually done, and each worker collects only the rest.
"""

import contextlib
import gc
import importlib
import json
import os
import random
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from kernelmut.workflows.pytest_audit.worker import Message, mutant_import
from kernelmut.workflows.pytest_audit.worker.forking import serve_forks


def main(control_fd: int, settings: Message) -> None:
    import torch

    interpret = os.environ.get("TRITON_INTERPRET", "0") != "0" or not _count_gpus(torch._C)
    if interpret:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    import pytest

    from kernelmut.workflows.pytest_audit.worker.isolation import seed_everything
    from kernelmut.workflows.pytest_audit.worker.other_plugins import OtherPlugins
    from kernelmut.workflows.pytest_audit.worker.plugin import Plugin

    _warm_up(interpret=interpret)
    channel, request = serve_forks(socket.socket(fileno=control_fd), settings["scratch"])
    plugin = Plugin(settings, interpret=interpret)
    real_init = getattr(torch._C, "_cuda_init", None)

    def become_worker() -> None:
        nonlocal channel, request
        if request.get("collector"):
            plugin.survey()
            gc.freeze()
            sys.stdout.flush()
            # Python seeds a fork anew.
            state = random.getstate()
            channel, request = serve_forks(channel)
            random.setstate(state)
        plugin.attach(channel, request)

    def init_cuda() -> Any:
        if request.get("collector") and threading.current_thread() is threading.main_thread():
            become_worker()
        return real_init and real_init()

    if request.get("collector"):
        vars(torch._C).update({"_cuda_init": init_cuda} if real_init else {})
        plugin.before_serving = lambda: become_worker() if request.get("collector") else None
    else:
        become_worker()
    if mutant := request.get("mutant"):
        mutant_import.serve(
            {mutant["file"]: mutant_import.mutated(settings["sources"][mutant["file"]], mutant)}
        )
    # Plain assertions spare the printing of tensors, and leave test files to the loader that serves mutants.
    ours = ["--capture=no", "--assert=plain", "--tb=native", "-o", f"cache_dir={settings['scratch']}/cache"]
    # Every worker must collect the same tests, with the same tensors.
    seed_everything(0)
    pytest.main([*ours, *settings["arguments"]], plugins=[plugin, OtherPlugins(Path(settings["scratch"]))])
    # A session that gets as far as running tests never returns.
    plugin.greet(is_collected=False)


def _count_gpus(core: Any) -> int:
    """To ask the driver would leave CUDA unusable in forks, so a child asks, and its answer stands."""
    if not hasattr(core, "_cuda_getDeviceCount"):
        return 0
    if not (child := os.fork()):
        try:
            os._exit(core._cuda_getDeviceCount())
        finally:
            os._exit(0)
    gpus = max(0, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    core._cuda_getDeviceCount = lambda: gpus
    return gpus


def _warm_up(*, interpret: bool) -> None:
    """Work that every worker would otherwise repeat."""
    # Autograd imports this, and SymPy with it, on its first call.
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    if interpret:
        from kernelmut.worker.standalone import read_constexpr_under_any_alias

        read_constexpr_under_any_alias()
    else:
        with contextlib.suppress(AttributeError):
            importlib.import_module("triton.runtime.cache").triton_key()


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text(encoding="utf-8")))
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
