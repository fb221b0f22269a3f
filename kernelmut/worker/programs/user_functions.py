"""Wrap the user's functions to be called as a substrate's are: tensors by position, options by keyword."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence

import torch

from kernelmut.matrix.rows import Memory
from kernelmut.runtime.project_programs import ProjectProgram
from kernelmut.spec.targets.project_code import EntryPoint
from kernelmut.substrate import Option
from kernelmut.worker.inputs import distinct_elements
from kernelmut.worker.launcher_calls import with_first_config, without_tf32
from kernelmut.worker.memory.arena import AllocatingIn, Arena, ArenaFull
from kernelmut.worker.oracle.exact import flatten_outputs
from kernelmut.worker.programs.user_calls import call_as_declared
from kernelmut.worker.programs.user_modules import UserModules
from kernelmut.worker.torch_compat.cuda_emulation import emulate_cuda
from kernelmut.worker.torch_compat.dispatch import without_dispatch_modes
from kernelmut.worker.triton_backend.interpreter import is_interpreting

_LEAST_ARENA_BYTES = 2**24
_Prepare = Callable[[types.ModuleType], None]


class UserFunction:
    def __init__(
        self, program: ProjectProgram, entry: EntryPoint, modules: UserModules, *, is_reference: bool = False
    ) -> None:
        self._program, self._modules, self._is_reference = program, modules, is_reference
        # Import for a real device even in a compile-only worker, since a module may need real tensors.
        with self.context(torch.device("cpu" if is_interpreting() else "cuda")):
            self.callee = modules.callee(entry)
        self.name = entry.name.partition(".")[0]
        self.namespace, self.extensions = vars(modules.own[entry.module]), modules.extensions

    @contextlib.contextmanager
    def context(self, device: torch.device) -> Iterator[None]:
        """Activate the program's modules, and any CUDA emulation and custom operators that it needs.

        A backward pass must run in this context too.
        """
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._modules.active())
            if self._program.asks_for_cuda:
                files = {str(copy) for copy in self._modules.copies.values()}
                stack.enter_context(emulate_cuda(device, files))
            if self._program.registers_operators:
                stack.enter_context(self._modules.operators.installed())
            yield

    def __call__(self, *tensors: torch.Tensor, **options: Option) -> list[torch.Tensor]:
        substrate = self._program.substrate
        with self.context(tensors[0].device):
            result = call_as_declared(
                self.callee, substrate, tensors, options, is_reference=self._is_reference
            )
            outputs = [
                torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in flatten_outputs(result)
            ]
        for name, output in zip(
            substrate.backward.upstream if substrate.backward else (), outputs, strict=False
        ):
            if name in substrate.overwrites and output.requires_grad:
                output.register_hook(torch.clone)
        return outputs


def load_project(program: ProjectProgram, prepare: _Prepare) -> types.ModuleType:
    """Load a user's project as a module that has the substrate's launcher, and if unmutated its reference.

    `prepare` is called on each of the program's own modules after it is imported.
    """
    substrate, original = program.substrate, _original_of(program, prepare)
    # Import the original first, so that the modules shared by all programs never bind a mutant's code.
    unchanged = launcher = UserFunction(program, program.launcher, original)
    if program.changed:
        own = UserModules(original.roots, {**program.copies, **program.changed}, prepare)
        launcher = UserFunction(program, program.launcher, own)
    loaded = types.ModuleType(substrate.name)
    setattr(loaded, substrate.launcher, launcher)
    if not program.changed and program.reference:
        setattr(
            loaded, substrate.reference, UserFunction(program, program.reference, original, is_reference=True)
        )
    elif not program.changed:
        setattr(loaded, substrate.reference, _as_reference(unchanged, program))
    return loaded


_originals: dict[_Prepare, UserModules] = {}


def _original_of(program: ProjectProgram, prepare: _Prepare) -> UserModules:
    for other in [modules for modules in _originals.values() if modules.copies != program.copies][:1]:
        other.forget_shared()
        _originals.clear()
    roots = list(dict.fromkeys(each.root for each in (program.launcher, program.reference) if each))
    return _originals.setdefault(prepare, UserModules(roots, program.copies, prepare))


def _as_reference(original: UserFunction, program: ProjectProgram) -> Callable[..., object]:
    """Wrap the unmutated code as the reference, for a kernel that has none.

    It runs in the kernel's own dtypes, even when it is given fp64 inputs.
    """

    def reference(*tensors: torch.Tensor, **options: Option) -> list[torch.Tensor]:
        with without_dispatch_modes():
            narrow = [
                x.to(getattr(torch, tensor.dtype or "float32")) if x.dtype == torch.float64 else x
                for x, tensor in zip(tensors, program.substrate.tensors.values(), strict=True)
            ]
            call = with_first_config(original)
            if any(x.dtype == torch.float64 for x in tensors):
                call = without_tf32(call, program.substrate)
            return run_apart(functools.partial(call, **options), narrow)

    return reference


_arena_on = functools.cache(Arena)


def run_apart(function: Callable[..., object], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Run a function in an arena of its own, where a stray store harms nothing, and return its outputs."""
    arena = _arena_on(torch.device(inputs[0].device.type))
    capacity = max(arena.capacity, _LEAST_ARENA_BYTES)
    while True:
        arena.clear(capacity, Memory.ZEROS)
        try:
            placed = list(map(arena.allocate, inputs))
            for tensor, values in zip(placed, inputs, strict=True):
                distinct_elements(tensor).copy_(distinct_elements(values))
            with AllocatingIn(arena):
                outputs = flatten_outputs(function(*placed))
            return [output.detach().clone() for output in outputs]
        except ArenaFull as full:
            capacity = 2 * full.needed
