"""One candidate and its reference in a worker, with the cases and exact answers of their probes."""

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import TypeVar, cast

from kernelmut.spec.probes.recipe import VIEWS, Probe
from kernelmut.worker.execution.candidate import CandidateExecutor
from kernelmut.worker.low_bit import computable
from kernelmut.worker.oracle.exact import Reference
from kernelmut.worker.oracle.oracle import scale_of
from kernelmut.worker.programs.loading import load
from kernelmut.worker.torch_compat.tf32 import set_tf32
from kernelmut.worker.triton_backend.tuning import pinned_config
from kernelmut.workflows.check.messages import CheckRequest, OpenedCheck
from kernelmut.workflows.check.source import place_in_package
from kernelmut.workflows.check.worker import precision
from kernelmut.workflows.check.worker.answer import ExactAnswer, Kinds
from kernelmut.workflows.check.worker.cache import SizedLruCache
from kernelmut.workflows.check.worker.global_state import GlobalStateGuard
from kernelmut.workflows.check.worker.gpu_needs import GpuNeeds
from kernelmut.workflows.check.worker.invariants import invariants_by_name
from kernelmut.workflows.check.worker.launch_log import LaunchLog
from kernelmut.workflows.check.worker.noise import NoiseSetting, arithmetic_of
from kernelmut.workflows.check.worker.task import CandidateAdapter, Task, TaskCase
from kernelmut.workflows.check.worker.tile_limits import CompiledTiles

_T = TypeVar("_T")
_LOADING_FACTOR = 6
"""The time limit for loading a candidate, as a multiple of a call's. An import may build an extension."""


class LoadedCheck:
    """A loaded candidate and reference. It draws each probe's case and caches its exact answer."""

    adapter: CandidateAdapter

    def __init__(
        self, executor: CandidateExecutor, cache: SizedLruCache, task: Task, request: CheckRequest
    ) -> None:
        self.executor, self.task, self.request, self._cache = executor, task, request, cache
        own = invariants_by_name(task.invariants())
        self.invariants = own | invariants_by_name([name for name in request.invariants if name not in own])
        self._package = place_in_package(request.candidate.path)
        self.global_state = GlobalStateGuard(
            self._package[0] if self._package else request.candidate.path.parent
        )
        self.registers_backward = b"register_autograd" in request.candidate.path.read_bytes()
        self.is_random = task.is_random
        self.allowed_tf32: set[str] = set()
        self.tiles = CompiledTiles()
        self.gpu_needs = GpuNeeds(request.candidate.path, executor.device)

    def load(self, launch_log: LaunchLog) -> Callable[[], CandidateAdapter]:
        """Import and build the candidate."""
        seconds = _LOADING_FACTOR * self.request.timeout
        with (
            self.global_state.of_the_candidate(),
            pinned_config(0, cold=False),
            launch_log.watching(seconds, on_gpu=self.executor.on_gpu),
            self.gpu_needs.pretending(),
        ):
            # Start from PyTorch's defaults: TF32 on for cuDNN, and off for cuBLAS.
            set_tf32(True, False)
            paired = self.task.enter(self._imported(), self.request)
            self.executor.wait()
            self.allowed_tf32 = precision.libraries_allowed_tf32()
        return paired

    def _imported(self) -> ModuleType:
        path = self.request.candidate.path
        if self._package is None:
            return load(path.parent, path, specialised=True)
        module = importlib.import_module(self._package[1])
        if not path.samefile(str(module.__file__)):
            raise ImportError(f"{module.__name__} has already been imported from {module.__file__}")
        return module

    def admit(self, adapter: CandidateAdapter) -> OpenedCheck:
        self.adapter = adapter
        return adapter.opened._replace(invariants=list(self.invariants))

    def _key(self, probe: Probe) -> Hashable:
        """A probe's cache key. It omits the tuner's settings and repeats, which do not affect the answer."""
        plain = dataclasses.replace(probe, config=0, cold_tuner=False, repeats=1)
        tensors = self.task.target.substrate.tensors.values()
        if all(each.is_saved for each in tensors) and probe.edge in ("", VIEWS) and not probe.backward:
            # Every such probe has the example's own values, so one exact answer serves them all.
            plain = dataclasses.replace(plain, values={}, seed=0, weight_seed=0)
        return self.request.resized, self.request.precision, self.adapter.variant, plain.recipe

    def case(self, probe: Probe, *, keep: bool) -> TaskCase:
        def size(case: TaskCase) -> int:
            shared = {id(x) for x in self.task.state}
            return sum(x.untyped_storage().nbytes() for x in case.reference.inputs if id(x) not in shared)

        def bind() -> TaskCase:
            return self.task.bind(probe, self.adapter)

        case = self._cache.get(("case", self._key(probe)), bind, size) if keep else bind()
        return case._replace(probe=probe)

    def answer(
        self, case: TaskCase, reference: Reference, *, keep: bool, fresh: bool, whole: bool
    ) -> ExactAnswer:
        def make() -> ExactAnswer:
            return ExactAnswer(self.executor.device, reference, case.result)

        key = self._key(dataclasses.replace(case.probe, sampled_rows=0) if whole else case.probe)
        return (
            self._cache.get(("answer", key), make, lambda each: each.bytes, fresh=fresh) if keep else make()
        )

    def has_official_sizes(self, probe: Probe) -> bool:
        official = self.task.target.problem.official.get("current")
        return official is not None and dict(probe.sizes) == dict(official.sizes) and not self.request.resized

    def setting(self, case: TaskCase, reference: Reference) -> NoiseSetting:
        def means_infinities() -> bool:
            own = self.task.target.problem.official.get("current")
            is_own = own is not None and case.probe.sizes == own.sizes and case.probe.has_plain_values
            return (is_own and not case.probe.edge) or self._once("infinities", self._gives_infinities)

        def operator_scale() -> float | None:
            key = "scale", case.probe.backward, self.adapter.variant
            return self._once(key, lambda: self._operator_scale(backward=case.probe.backward))

        return NoiseSetting(reference, case.probe, case.declared, operator_scale, means_infinities)

    def narrow_types(self, answer: ExactAnswer, setting: NoiseSetting) -> Kinds:
        """The lower-precision dtypes that the reference itself computes in."""
        key = "types", setting.probe.dtype, setting.probe.backward
        return self._once(key, lambda: precision.kinds_of(arithmetic_of(answer, setting.reference).dtypes))

    def _once(self, key: Hashable, measure: Callable[[], _T]) -> _T:
        if key not in self.task.measured:
            self.task.measured[key] = measure()
        return cast(_T, self.task.measured[key])

    def _gives_infinities(self) -> bool:
        probe = self.task.own_probe()
        outputs = self.task.bind(probe, self.adapter).reference.in_working_dtype() if probe else []
        return any(computable(y).isinf().any() for y in outputs)

    def _operator_scale(self, *, backward: bool) -> float | None:
        if standard := self.task.standard_probe(backward=backward):
            # Normal values may lie outside a problem file's domain.
            with contextlib.suppress(ValueError, IndexError, RuntimeError, AssertionError):
                return scale_of(self.task.bind(standard, self.adapter).reference.exact())
        return None
