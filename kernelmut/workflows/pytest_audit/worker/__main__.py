"""The processes of a suite's interpreter.

    root (torch, Triton) --fork--> collector (pytest, up to its first use of CUDA) --fork--> workers
                         --fork--> a worker that imports the suite itself, with a mutant in place

A forked child cannot use its parent's CUDA, so the collector becomes a fork server at the moment that the
suite first asks for it. By then the slow imports are usually done, and each worker collects only the rest.
If the suite asks before it imports parts of PyTorch, a second root that has imported those takes over.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import random
import shutil
import sys
import threading
import traceback
from pathlib import Path

from kernelmut.runtime.fork_server import serve_forks
from kernelmut.worker.torch_compat.cuda import before_cuda_starts, count_gpus_safely
from kernelmut.workflows.pytest_audit.messages import SuiteSettings
from kernelmut.workflows.pytest_audit.worker import mutant_import


def main(settings: SuiteSettings, control_fd: int) -> None:
    interpret = os.environ.get("TRITON_INTERPRET", "0") != "0" or not count_gpus_safely()
    if interpret:
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    # These imports come late because Triton reads `TRITON_INTERPRET` as it is imported.
    import pytest

    from kernelmut.workflows.pytest_audit.worker.cuda_needs import emulating
    from kernelmut.workflows.pytest_audit.worker.isolation import seed_everything
    from kernelmut.workflows.pytest_audit.worker.other_plugins import OtherPlugins
    from kernelmut.workflows.pytest_audit.worker.plugin import Plugin

    _warm_up(interpret=interpret)
    # The server removes the temporary folder too, in case the audit was killed before it could.
    remove_scratch = functools.partial(shutil.rmtree, settings["scratch"], ignore_errors=True)
    fork = serve_forks(control_fd, at_exit=remove_scratch)
    plugin = Plugin(settings, interpret=interpret)
    if fork.settings.get("preloads"):
        fork = serve_forks(fork.fd)

    def serve_if_collector() -> None:
        nonlocal fork
        if fork.settings["collects"] and threading.current_thread() is threading.main_thread():
            plugin.survey()
            gc.freeze()
            sys.stdout.flush()
            # Python reseeds `random` in a forked child, so its state is restored by hand.
            state = random.getstate()
            fork = serve_forks(fork.fd)
            random.setstate(state)
            plugin.attach(fork)

    if fork.settings["collects"]:
        before_cuda_starts(serve_if_collector)
        plugin.before_serving = serve_if_collector
    else:
        plugin.attach(fork)
    if mutant := fork.settings["mutant"]:
        mutant_import.serve(
            {mutant["file"]: mutant_import.mutated(settings["sources"][mutant["file"]], mutant)}
        )
    # `--assert=plain` avoids printing tensors, and keeps pytest's import hook from bypassing ours, which
    # loads mutants.
    ours = ["--capture=no", "--assert=plain", "--tb=native", "-o", f"cache_dir={settings['scratch']}/cache"]
    # Every worker must collect the same tests, with the same tensors.
    seed_everything(0)
    plugins = [plugin, OtherPlugins(Path(settings["scratch"]))]
    with emulating(settings["sources"]) if settings["emulates_cuda"] else contextlib.nullcontext():
        pytest.main([*ours, *settings["arguments"]], plugins=plugins)
    # A session that gets as far as running tests never returns.
    plugin.greet(is_collected=False)


def _warm_up(*, interpret: bool) -> None:
    """Do in the server what every worker would otherwise repeat."""
    # Autograd imports this, and SymPy with it, on its first call.
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    from kernelmut.worker.triton_backend import compilation, interpreter

    if interpret:
        interpreter.prepare_interpreter()
    else:
        compilation.hash_compiler()


if __name__ == "__main__":
    try:
        main(json.loads(Path(sys.argv[1]).read_bytes()), int(sys.argv[2]))
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
