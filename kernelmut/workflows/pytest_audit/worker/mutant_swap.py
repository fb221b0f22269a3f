"""Put a mutant into a live process, and take it out again.

The objects stay the same and only their code changes, so every name that was imported sees the mutant.
"""

import collections
import contextlib
import copy
import linecache
import types
from collections.abc import Iterable, Iterator
from typing import Any

from kernelmut.worker.triton_backend.kernels import is_kernel, is_launchable, is_tritons_own
from kernelmut.worker.triton_backend.swapping import Assignment, with_current_source, with_empty_caches
from kernelmut.workflows.pytest_audit.messages import MutantEdit
from kernelmut.workflows.pytest_audit.worker.mutant_import import mutated, real_path, show_source


class CannotSwap(Exception):
    """This mutant cannot be swapped into a live process, and must be in place when its file is imported."""


class Swapper:
    """Replaces the code of live functions and kernels with a mutant's, and restores it."""

    def __init__(self, sources: dict[str, str]) -> None:
        self.kernels: dict[int, Any] = {}
        self._sources = sources
        self._wrappers: dict[int, Any] = {}
        """The project's own wrappers around kernels, which may keep binaries to launch them faster."""
        self._functions: dict[int, types.FunctionType] = {}
        self._prepared: MutantEdit | None = None
        self._slots: list[Assignment] = []
        """The attributes that the prepared mutant changes, each with the value to swap in next."""
        self._in_place = False

    @property
    def kernel_mutant(self) -> str | None:
        """The id of the mutant that is in place, if it edits a kernel. Otherwise None."""
        mutant = self._prepared if self._in_place else None
        return mutant["id"] if mutant and mutant["in_kernel"] else None

    @property
    def namespaces(self) -> list[dict[str, Any]]:
        """The globals of the mutated files that have been imported."""
        return [each.__globals__ for each in self._functions.values()]

    def notice(self, objects: Iterable[Any], *, after_tests: bool = False) -> None:
        known = len(self.kernels) + len(self._wrappers)
        for each in objects:
            if type(each) is types.FunctionType:
                # A tuner may keep the grid of its last launch, and never calls it again.
                is_spent = after_tests and each.__qualname__.endswith("<locals>.<lambda>")
                if real_path(each.__code__.co_filename) in self._sources and not is_spent:
                    self._functions[id(each)] = each
            elif is_kernel(each) and not (each.fn.__module__ or "").startswith("triton."):
                self.kernels[id(each)] = each
            elif is_launchable(each) and not (is_kernel(each) or is_tritons_own(each)):
                self._wrappers[id(each)] = each
        if len(self.kernels) + len(self._wrappers) > known:
            # The prepared mutant would leave the new kernels' caches in place.
            self.use(None)
            self._prepared = None

    def use(self, mutant: MutantEdit | None) -> None:
        """Put a mutant in place, or the original if `mutant` is None.

        Switching between the original and the latest mutant keeps the compiled kernels of both.
        """
        if self._in_place and mutant != self._prepared:
            self._exchange()
        if mutant and mutant != self._prepared:
            self._slots, self._prepared = self._slots_of(mutant), mutant
        if mutant and not self._in_place:
            self._exchange()

    def _exchange(self) -> None:
        leaving = [(owner, name, getattr(owner, name)) for owner, name, _ in self._slots]
        for slot in self._slots:
            setattr(*slot)
        self._slots, self._in_place = leaving, not self._in_place

    def _slots_of(self, mutant: MutantEdit) -> list[Assignment]:
        if not mutant["definition"]:
            raise CannotSwap
        first, last = mutant["definition"]
        inside = [
            function
            for function in self._functions.values()
            if real_path(function.__code__.co_filename) == mutant["file"]
            and first <= function.__code__.co_firstlineno <= last
        ]
        source = mutated(self._sources[mutant["file"]], mutant)
        if not mutant["in_kernel"]:
            # A closure that the function has already made would keep the original's code.
            if not inside or any(function.__code__.co_firstlineno != first for function in inside):
                raise CannotSwap
            return [(function, "__code__", _code_in(source, function.__code__)) for function in inside]
        edited = [kernel for kernel in self.kernels.values() if kernel.fn in inside]
        if not edited:
            raise CannotSwap
        slots = [_source_slot(kernel, source) for kernel in edited]
        slots += [slot for wrapper in self._wrappers.values() for slot in _without_binaries(wrapper)]
        # Any other kernel may call the edited one.
        return [*slots, *(slot for kernel in self.kernels.values() for slot in with_empty_caches(kernel))]


def _without_binaries(wrapper: object) -> Iterator[Assignment]:
    """The assignments that empty a wrapper's caches: dictionaries, or one for each device.

    A cache that this misses shows as a stale launch, and each mutant is then imported in a new worker.
    """

    def emptied(cache: dict[Any, Any]) -> dict[Any, Any]:
        (empty := copy.copy(cache)).clear()
        return empty

    for name, value in getattr(wrapper, "__dict__", {}).items():
        if "cache" in name and type(value) in (dict, collections.defaultdict):
            yield wrapper, name, emptied(value)
        elif "cache" in name and type(value) in (tuple, list) and all(type(each) is dict for each in value):
            yield wrapper, name, type(value)(map(emptied, value))


def _code_in(source: str, old: types.CodeType) -> types.CodeType:
    codes = [compile(source, old.co_filename, "exec", dont_inherit=True)]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        if (code.co_name, code.co_firstlineno) == (old.co_name, old.co_firstlineno):
            if code.co_freevars != old.co_freevars:
                break
            return code
    raise CannotSwap


def _source_slot(kernel: Any, source: str) -> Assignment:
    with _showing(kernel.fn.__code__.co_filename, source):
        if slot := with_current_source(kernel):
            return slot
    raise CannotSwap


@contextlib.contextmanager
def _showing(file: str, source: str) -> Iterator[None]:
    show_source(file, source)
    try:
        yield
    finally:
        del linecache.cache[file]
