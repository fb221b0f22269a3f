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
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from kernelmut.suite_audit.inside import Message, importing
from kernelmut.suite_audit.inside.forking import serve_forks


def main(control_fd: int, settings: Message) -> None:
    import torch

    interpret = os.environ.get("TRITON_INTERPRET", "0") != "0" or not torch.cuda.is_available()
    if interpret:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    import pytest

    from kernelmut.suite_audit.inside.plugin import Plugin

    _warm_up(interpret=interpret)
    channel, request = serve_forks(socket.socket(fileno=control_fd))
    plugin = Plugin(settings, interpret=interpret)
    real_init = torch.cuda._lazy_init

    def become_worker() -> None:
        nonlocal channel, request
        if request.get("collector"):
            plugin.swapper.scan()
            gc.freeze()
            sys.stdout.flush()
            channel, request = serve_forks(channel)
        plugin.attach(channel, request)

    def init_cuda() -> Any:
        if request.get("collector") and threading.current_thread() is threading.main_thread():
            become_worker()
        return real_init()

    if request.get("collector"):
        torch.cuda._lazy_init = init_cuda
        plugin.before_serving = lambda: become_worker() if request.get("collector") else None
    else:
        become_worker()
    if mutant := request.get("mutant"):
        importing.serve({mutant["file"]: importing.mutated(settings["sources"][mutant["file"]], mutant)})
    # Plain assertions spare the printing of tensors, and leave test files to the loader that serves mutants.
    ours = ["--capture=no", "--assert=plain", "--tb=native", "-o", f"cache_dir={settings['scratch']}/cache"]
    pytest.main([*ours, *settings["arguments"]], plugins=[plugin])


def _warm_up(*, interpret: bool) -> None:
    """Work that every worker would otherwise repeat."""
    # Autograd imports this, and SymPy with it, on its first call.
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    if not interpret:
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
