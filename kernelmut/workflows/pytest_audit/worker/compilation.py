"""Record the binaries that the original launches, and tell whether a mutant changes one, with no test run."""

import functools
import inspect
import os
import pickle
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch

from kernelmut.worker.triton_backend import launches, recompilation
from kernelmut.worker.triton_backend.launches import KernelCall, LaunchObserver
from kernelmut.worker.triton_backend.recompilation import Compilation, Specialisation
from kernelmut.workflows.pytest_audit.messages import Line
from kernelmut.workflows.pytest_audit.worker.mutant_import import real_path
from kernelmut.workflows.pytest_audit.worker.mutant_swap import Swapper

Lines = set[Line]


class Compiler(LaunchObserver):
    """Observes every compilation and launch in this process, from the moment it is created.

    `announce` is called with True when the compiler starts, and with False when it stops.
    """

    def __init__(
        self, folder: Path, files: Collection[str], swapper: Swapper, announce: Callable[[bool], None]
    ) -> None:
        self.launches = 0
        self.launched: dict[int, Any] = {}
        self.storages: list[set[int]] | None = None
        """If this is a list, each launch adds the addresses of the storages of its tensors."""
        self.stale = False
        """Whether a launch used a binary of code that is not in place, from a cache of the project's own."""
        self.refused_cpu_tensors = False
        """Whether a compiled kernel was given only tensors on the CPU, and its launch raised."""
        self._folder, self._files, self._swapper, self._announce = folder, files, swapper, announce
        self._known: dict[str, tuple[Lines, Specialisation]] = {}
        recompilation.intercept_compiler(self._compile)
        launches.install(Compiler)
        LaunchObserver.active = self

    def on_call(self, call: KernelCall) -> Any:
        self.launches += call.is_interpreted
        if self.storages is not None:
            tensors = (x for x in call.arguments.values() if isinstance(x, torch.Tensor))
            self.storages.append({x.untyped_storage().data_ptr() for x in tensors})
        try:
            return call.run()
        except Exception:
            self.refused_cpu_tensors |= not call.is_interpreted and {x.is_cpu for x in call.tensors} == {True}
            raise

    def on_binary_used(self, binary: Any) -> None:
        self.launches += 1
        request, mutant = getattr(binary, "kernelmut_origin", (None, None))
        if request and request.kernel:
            self.launched[id(binary)] = binary
            self.stale |= (
                id(request.kernel) in self._swapper.kernels and mutant != self._swapper.kernel_mutant
            )

    def launched_functions(self) -> list[Callable[..., object]]:
        return [binary.kernelmut_origin[0].kernel.fn for binary in self.launched.values()]

    def has_launched_new(self) -> bool:
        """Whether a binary was launched that the original has never needed, and so had to be compiled."""
        keys = map(recompilation.cache_key, self.launched.values())
        return not all((self._folder / key).exists() for key in keys)

    def specialisations(self) -> dict[str, list[Line]]:
        """The source lines of each binary that the original has launched, by the binary's key.

        This also saves how each binary was compiled, so that any worker can compile it for a mutant.
        """
        binaries = {recompilation.cache_key(binary): binary for binary in self.launched.values()}
        for key, binary in binaries.items():
            if not (self._folder / key).exists():
                temporary = self._folder / f"{key}.{os.getpid()}"
                temporary.write_bytes(pickle.dumps(self._describe(binary)))
                temporary.replace(self._folder / key)
        return {key: sorted(lines) for key in binaries if (lines := self._load(key)[0])}

    def precisions(self) -> set[str]:
        """The least precision in each launched binary. Call `specialisations` first."""
        return {self._load(recompilation.cache_key(each))[1].precision for each in self.launched.values()}

    def changes(self, key: str) -> bool:
        """Whether the mutant that is in place compiles to another binary than the original did."""
        return self._load(key)[1].differs_now(self._swapper.kernels.values())

    def _load(self, key: str) -> tuple[Lines, Specialisation]:
        if key not in self._known:
            lines, *fields = pickle.loads((self._folder / key).read_bytes())
            self._known[key] = lines, Specialisation(*fields)
        return self._known[key]

    def _compile(self, request: Compilation, compile_it: Callable[[], Any]) -> Any:
        self._announce(True)
        try:
            binary = compile_it()
        finally:
            self._announce(False)
        if id(request.kernel) in self._swapper.kernels or not self._swapper.kernel_mutant:
            binary.kernelmut_origin = request, self._swapper.kernel_mutant
        return binary

    def _describe(self, binary: Any) -> tuple[object, ...]:
        lines: Lines = set()

        def note(function: Any, line: int) -> None:
            if (file := real_path(function.__code__.co_filename)) in self._files:
                lines.add((file, _def_line(function) + line))

        request: Compilation = binary.kernelmut_origin[0]
        return lines, *request.describe(binary, note)


@functools.cache
def _def_line(function: Callable[..., object]) -> int:
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if line.lstrip().startswith("def "))
