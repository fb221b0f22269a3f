"""The pytest plugin. It takes over the session's loop, and runs what the audit asks for."""

import contextlib
import gc
import json
import os
import platform
import signal
import sys
import time
import traceback
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn, cast

import pytest
import torch
import triton
from _pytest.skipping import evaluate_xfail_marks

from kernelmut.runtime.fork_server import Fork
from kernelmut.worker.torch_compat.cuda import has_captured_kernels
from kernelmut.workflows.pytest_audit.messages import (
    REQUESTS,
    AnswerKind,
    BuildBinary,
    CallGate,
    Describe,
    DrawRelated,
    GatesAnswer,
    MeasureGates,
    MutantEdit,
    Request,
    RunCall,
    RunCoverage,
    RunTest,
    RunTestAnswer,
    SuiteDescription,
    SuiteSettings,
    WorkerAnswer,
    WorkerRole,
)
from kernelmut.workflows.pytest_audit.worker import cuda_needs, mutant_import
from kernelmut.workflows.pytest_audit.worker.compilation import Compiler
from kernelmut.workflows.pytest_audit.worker.failures import failure
from kernelmut.workflows.pytest_audit.worker.isolation import Isolation
from kernelmut.workflows.pytest_audit.worker.mutant_swap import CannotSwap, Swapper
from kernelmut.workflows.pytest_audit.worker.other_plugins import run_protocol
from kernelmut.workflows.pytest_audit.worker.prober import Prober
from kernelmut.workflows.pytest_audit.worker.recording import Recording
from kernelmut.workflows.pytest_audit.worker.related import draw_related
from kernelmut.workflows.pytest_audit.worker.snapshot import Snapshot
from kernelmut.workflows.pytest_audit.worker.start_up import LibraryImports, SourceBlocks


class Plugin:
    """The pytest plugin of a worker. It answers the audit's requests in place of the session's loop."""

    def __init__(self, settings: SuiteSettings, *, interpret: bool) -> None:
        self._swapper, self._snapshot = Swapper(settings["sources"]), Snapshot()
        self.before_serving: Callable[[], None] = lambda: None
        self._settings, self._on_gpu = settings, not interpret
        self._scratch = Path(settings["scratch"])
        self._compiler = Compiler(
            Path(settings["specialisations"]), settings["sources"], self._swapper, self._announce
        )
        self._isolation = Isolation(on_gpu=self._on_gpu)
        self._prober = Prober(Path(settings["expected"]), settings["reference"], self._reset_for_a_probe)
        self._channel: Connection | None = None
        self._imported_mutant: MutantEdit | None = None
        self._items: dict[str, pytest.Item] = {}
        self._errors: list[str] = []
        self._machine_failure: WorkerAnswer | None = None
        self._is_serving = False
        self._result = WorkerAnswer(outcome="passed")
        self._has_collected = False
        self._launched_on_import = False
        self._modules_surveyed = 0
        self._root = ""
        self._may_emulate = interpret and not settings["emulates_cuda"]
        self._wants_cuda = self._needs_gpu = False
        self._launches_before = 0
        self._imports, self._blocks = LibraryImports(), SourceBlocks(self._scratch / "blocks.json")

    def attach(self, fork: Fork) -> None:
        """Make this process a worker."""
        role: WorkerRole = fork.settings
        self._channel, self._imported_mutant, self._process = fork.connection(), role["mutant"], os.getpid()
        self._isolation.unshare_locks()
        self._blocks.load()
        # pytest would turn Ctrl-C into an exit code, which would look like a mutant's crash.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def survey(self) -> None:
        """Find the functions, kernels and tensors that imports have created.

        The collector must call this before `gc.freeze`, which hides objects from `gc.get_objects`.
        """
        self._modules_surveyed = len(sys.modules)
        gc.collect()
        objects = gc.get_objects()
        self._swapper.notice(objects, after_tests=self._has_collected)
        if not self._has_collected:
            self._snapshot.notice(objects)
            self._isolation.notice(objects)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_load_initial_conftests(self) -> Generator[None, Any, None]:
        if raised := (yield).excinfo:
            self._note_cuda(raised[1], None)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped and isinstance(report.longrepr, tuple):
            file, _, reason = report.longrepr
            self._note_cuda(pytest.skip.Exception(reason), Path(file))
        if report.failed:
            last_line = report.longreprtext.strip().rpartition("\n")[2].removeprefix("E").strip()
            self._errors.append(f"{report.nodeid}: {last_line}")
            print(report.longreprtext, flush=True)

    def pytest_exception_interact(self, call: pytest.CallInfo[object]) -> None:
        if call.when == "collect" and call.excinfo:
            self._note_cuda(call.excinfo.value, None)
            failed = failure(call.excinfo.value)
            self._machine_failure = failed if failed["outcome"] == "no-memory" else self._machine_failure

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        """Serve the audit in place of pytest's default loop. The suite's own hooks have run by now."""
        self._serve(session)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, None]:
        """If the suite has a loop of its own, the audit takes over at that loop's first test."""
        if not self._is_serving:
            self._serve(item.session)
        yield

    def greet(self, *, is_collected: bool) -> None:
        """Tell the audit that this worker is ready, or else which phase of its start failed."""
        if self._wants_cuda:
            # A `conftest.py` may have ended the collector's session, and only a worker can say why.
            self.before_serving()
        if not self._channel:
            return
        if self._on_gpu:
            try:
                torch.zeros(1, device="cuda").item()
            except Exception as error:
                detail = f"CUDA does not start: {failure(error)['detail']}"
                self._machine_failure = {"outcome": "no-memory", "detail": detail}
        outcome: AnswerKind = "ready" if is_collected and not self._errors else "uncollected"
        greeting = WorkerAnswer(outcome=outcome, detail=next(iter(self._errors), None))
        self._send(self._machine_failure or greeting | {"wants_cuda": self._wants_cuda})

    def _note_cuda(self, error: BaseException, test_file: Path | None) -> None:
        self._wants_cuda |= self._may_emulate and cuda_needs.may_want_cuda(error, test_file)

    def _serve(self, session: pytest.Session) -> NoReturn:
        self._is_serving = True
        self.before_serving()
        assert self._channel
        self._items = {_name(item): item for item in session.items}
        self._launched_on_import = self._compiler.launches > 0 or has_captured_kernels()
        self._root = str(session.config.rootpath)
        self.survey()
        self._snapshot.keep([*self._swapper.namespaces, *_namespaces_of_tests(session)])
        self._snapshot.take()
        self._has_collected = True
        self._blocks.save()
        self.greet(is_collected=True)
        with contextlib.suppress(ConnectionError, EOFError):
            while True:
                kind, fields, mutant = json.loads(self._channel.recv_bytes())
                self._send(self._answer(REQUESTS[kind](**fields), mutant))
        os._exit(0)

    def pytest_sessionfinish(self) -> None:
        """Print the collection errors. A session reaches this hook only if it never began to serve."""
        for error in self._errors:
            print(f"ERROR: {error}", flush=True)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if not call.excinfo or hasattr(report, "wasxfail"):
            return
        self._note_cuda(call.excinfo.value, item.path)
        if report.failed and "detail" not in self._result:
            self._result = failure(call.excinfo.value)
            self._needs_gpu = self._settings["emulates_cuda"] and cuda_needs.may_need_a_gpu(
                call.excinfo.value, has_launched=self._compiler.launches > self._launches_before
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if "detail" in self._result:
            return
        if hasattr(report, "wasxfail"):
            self._result = {"outcome": "xfail"}
        elif report.failed:
            self._result = {
                "outcome": "failed",
                "detail": report.longreprtext.strip().rpartition("\n")[2][:200],
            }
        elif report.skipped and not hasattr(report, "context"):
            self._result = {"outcome": "skipped"}

    def _send(self, message: WorkerAnswer | bool) -> None:
        assert self._channel
        self._channel.send_bytes(json.dumps(message).encode())

    def _announce(self, compiling: bool) -> None:
        """Tell the parent that the compiler starts or stops, so that no time limit counts it."""
        if self._channel and self._items and os.getpid() == self._process:
            self._send(compiling)

    def _reset_for_a_probe(self, seed: int) -> None:
        self._isolation.reset(seed)
        self._snapshot.restore(plain=True)

    def _answer(self, request: Request[Any], mutant: MutantEdit | None) -> WorkerAnswer:
        sys.stdout.flush()
        with contextlib.suppress(OSError):
            os.ftruncate(1, 0)
            os.lseek(1, 0, os.SEEK_SET)
        self._compiler.launched.clear()
        if mutant and self._modules_surveyed != len(sys.modules):
            self.survey()
            self._snapshot.keep(self._swapper.namespaces)
        try:
            self._swapper.use(None if self._imported_mutant else mutant)
        except CannotSwap:
            return {"outcome": "cannot-swap"}
        try:
            answer = self._carry_out(request, mutant)
        except Exception as error:
            answer = failure(error)
            if answer["outcome"] == "failed":
                answer = {"outcome": "error", "detail": traceback.format_exc()}
        if not isinstance(request, BuildBinary):
            try:
                answer["leaks"] = not self._isolation.release() or answer.get("leaks", False)
            except Exception as error:
                return failure(error) | {"outcome": "crashed"}
        return {"outcome": "stale"} if self._compiler.stale else answer

    def _carry_out(self, request: Request[Any], mutant: MutantEdit | None) -> WorkerAnswer:
        match request:
            case Describe():
                return self._describe()
            case BuildBinary(key):
                return self._build(key)
            case RunTest():
                return self._run_test(request, mutant)
            case DrawRelated():
                return draw_related(request)
            case MeasureGates():
                return self._measure_gates(request)
            case RunCall():
                start, answer = time.perf_counter(), self._prober.attempt(request)
                answer["seconds"] = time.perf_counter() - start
                answer["compiled"] = self._compiler.has_launched_new()
                return answer
        raise TypeError(request)

    def _describe(self) -> SuiteDescription:
        gpu = torch.cuda.get_device_properties(0) if self._on_gpu else None
        versions = {"python": platform.python_version(), "pytest": pytest.__version__}
        return {
            "outcome": "described",
            "tests": list(self._items),
            "xfails": [name for name, item in self._items.items() if _expects_failure(item)],
            "device": gpu.name if gpu else "cpu (Triton interpreter)",
            "memory": gpu.total_memory if gpu else 0,
            "versions": versions | {"torch": str(torch.__version__), "triton": triton.__version__},
            "launches_on_import": self._launched_on_import,
            "bad_reference": self._prober.load_reference(),
            "wants_cuda": self._wants_cuda,
            "root": self._root,
            "path": [entry for entry in sys.path if not entry.startswith(str(self._scratch))],
            "namesakes": [copy for file in self._settings["named"] for copy in _namesakes(file)],
        }

    def _build(self, key: str) -> WorkerAnswer:
        try:
            return {"outcome": "differs" if self._compiler.changes(key) else "same"}
        except Exception as error:
            failed = failure(error)
            return failed | {"outcome": "unviable"} if failed["outcome"] == "failed" else failed

    def _run_test(self, request: RunTest, mutant: MutantEdit | None) -> RunTestAnswer:
        item = self._items.get(request.test)
        if not item:
            # This worker lacks the test, whose id must depend on the mutated file or on the clock.
            return {"outcome": "skipped"}
        sources, launches = self._settings["sources"], self._compiler.launches
        self._launches_before, self._needs_gpu, self._compiler.refused_cpu_tensors = launches, False, False
        self._result, attributes = {"outcome": "passed"}, set(vars(item))
        self._isolation.reset(0)
        self._snapshot.restore(plain=False)
        recording = self._recording() if request.record else None
        with contextlib.ExitStack() as stack:
            if recording or request.spawns:
                served = (
                    {mutant["file"]: mutant_import.mutated(sources[mutant["file"]], mutant)} if mutant else {}
                )
                stack.enter_context(mutant_import.ordering_children(served, sources, self._marker))
            if recording:
                stack.enter_context(recording.running())
            stack.enter_context(self._isolation.for_a_test())
            start = time.perf_counter()
            self._run(item)
            seconds = time.perf_counter() - start
        item._report_sections.clear()
        # Drop attributes that plugins added to the item. A traceback there would keep the test's tensors
        # alive.
        for name in vars(item).keys() - attributes:
            delattr(item, name)
        memory = torch.cuda.max_memory_reserved() if self._on_gpu else 0
        answer = cast(RunTestAnswer, self._result | {"wants_cuda": self._wants_cuda})
        answer |= {"needs_gpu": self._needs_gpu, "needs_interpreter": self._compiler.refused_cpu_tensors}
        answer |= {"seconds": seconds, "memory": memory, "launches": self._compiler.launches > launches}
        if recording and answer["outcome"] == "passed":
            answer.update(cast(RunTestAnswer, self._reach(recording)))
            answer["calls"] = list(recording.calls.values())
            answer |= {"spawns": self._marker.exists(), "copies": has_captured_kernels()}
            answer["imports"] = self._imports.names()
        return answer

    def _run(self, item: pytest.Item) -> None:
        try:
            run_protocol(item)
        except Exception as error:
            # Plain pytest would end its session here. Fixtures may still be set up, so the worker must be
            # replaced.
            failed = failure(error)
            failed["detail"] = f"a hook of the suite raised {failed['detail']}"
            self._result = (self._result if "detail" in self._result else failed) | {"leaks": True}

    def _measure_gates(self, request: MeasureGates) -> GatesAnswer:
        gates: list[CallGate | None] = []
        for call in request.calls:
            self._compiler.launched.clear()
            recording = self._recording(entries=False)
            self._compiler.storages = []
            with recording.running():
                first = self._prober.run_original(
                    call, self._compiler.storages, by_reference=request.by_reference
                )
            self._compiler.storages = None
            reach = cast(CallGate, self._reach(recording)) | {"tuned": self._has_tuned()}
            gate = None
            if first:
                inner = self._compiler.precisions()
                gate = self._prober.gate(
                    call, first, inner, is_plain=not gates, by_reference=request.by_reference
                )
            if not gate and not gates:
                break  # The other calls need the first call's outputs as their scale.
            gates.append(gate | reach if gate else None)
        return {"outcome": "gated", "gates": gates}

    def _has_tuned(self) -> bool:
        """Whether a tuner chose a config for the last call. A project's own cache may launch it directly."""
        tuning = self._isolation.tuning
        return tuning.has_tuned or not tuning.functions.isdisjoint(self._compiler.launched_functions())

    @property
    def _marker(self) -> Path:
        return self._scratch / f"{self._process}.imported"

    def _recording(self, *, entries: bool = True) -> Recording:
        self._marker.unlink(missing_ok=True)
        recorded = self._settings["entries"] if entries else {}
        return Recording(self._settings["sources"], recorded, self._compiler, self._marker)

    def _reach(self, recording: Recording) -> RunCoverage:
        return {"lines": sorted(recording.lines), "specialisations": self._compiler.specialisations()}


def _namespaces_of_tests(session: pytest.Session) -> list[dict[str, Any]]:
    """The globals of the test files and of the `conftest.py` files."""
    plugins = session.config.pluginmanager.get_plugins()
    conftests = [each for each in plugins if str(getattr(each, "__file__", "")).endswith("conftest.py")]
    modules = {getattr(item, "module", None) for item in session.items}
    return [vars(each) for each in (*conftests, *modules) if each]


def _name(item: pytest.Item) -> str:
    """A test's id, as it would be typed in this folder."""
    return "".join([os.path.relpath(item.path), *item.nodeid.partition("::")[1:]])


def _expects_failure(item: pytest.Item) -> bool:
    with contextlib.suppress(Exception, pytest.fail.Exception):
        return evaluate_xfail_marks(item) is not None
    return False


def _namesakes(file: str) -> list[str]:
    """Other copies of the file that the suite has imported."""
    path = Path(file)
    found = set()
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2] == path.stem and (other := getattr(module, "__file__", None)):
            found.add(mutant_import.real_path(other))
    return [] if file in found else sorted(found)
