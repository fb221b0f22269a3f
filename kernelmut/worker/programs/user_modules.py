"""Import a separate copy of the user's modules for each program, under their real names.

The user's files are never modified.
"""

import contextlib
import importlib
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from kernelmut.spec.targets.project_code import EntryPoint
from kernelmut.worker.cuda_backend.extensions import LoadedExtension, recording_extensions
from kernelmut.worker.cuda_backend.request import reading_copies
from kernelmut.worker.programs.plain_operators import PlainOperators
from kernelmut.worker.programs.user_calls import Callee


class UserModules:
    """One program's copies of the user's modules, which are in `sys.modules` only inside `active()`.

    The project's other modules, which are not in `copies`, are imported once and shared by all programs.
    """

    def __init__(
        self, roots: Sequence[Path], copies: Mapping[Path, Path], loaded: Callable[[types.ModuleType], None]
    ) -> None:
        self.roots, self.copies, self.loaded = roots, copies, loaded
        self.own: dict[str, types.ModuleType] = {}
        self.operators = PlainOperators()
        self.extensions: list[LoadedExtension] = []
        """The extensions that the modules built when they were imported."""
        self._is_active = False

    def callee(self, entry: EntryPoint) -> Callee:
        with self.active(), recording_extensions() as loaded:
            module = importlib.import_module(entry.module)
        self.extensions += loaded
        if Path(module.__file__ or "").resolve() != entry.file:
            raise ImportError(f"{entry.file.name} has the name of a module that is already in use")
        return Callee.named(module, entry.name)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        if self._is_active:
            yield
            return
        path, wrote_bytecode = list(sys.path), sys.dont_write_bytecode
        sys.path[:0], sys.dont_write_bytecode, self._is_active = map(str, self.roots), True, True
        sys.meta_path.insert(0, self)
        # In a check, the candidate may have imported the same files under the same names.
        displaced = {name: sys.modules[name] for name in self.own if name in sys.modules}
        sys.modules.update(self.own)
        for members, child, name in self._in_shared_packages():
            members[child] = self.own[name]
        try:
            with reading_copies(self.copies):
                yield
        finally:
            for members, child, _ in self._in_shared_packages():
                members.pop(child, None)
            self.own = {name: sys.modules.pop(name) for name in self.own if name in sys.modules}
            sys.modules.update(displaced)
            for members, child, name in self._in_shared_packages():
                members.update({child: displaced[name]} if name in displaced else {})
            sys.meta_path.remove(self)
            sys.path[:], sys.dont_write_bytecode, self._is_active = path, wrote_bytecode, False

    def forget_shared(self) -> None:
        """Unload the project's shared modules, so that another project can reuse their names."""
        tops = {path.relative_to(r).parts[0] for r in self.roots for path in self.copies if r in path.parents}
        # In site-packages, unload only this project's packages, since the others belong to other projects.
        own = [
            str(place)
            for root in self.roots
            for place in ([root / top for top in tops] if root.name.endswith("-packages") else [root])
        ]
        for name, module in list(sys.modules.items()):
            origin = getattr(getattr(module, "__dict__", {}).get("__spec__"), "origin", None) or ""
            if origin.startswith(tuple(own)) and not name.startswith("kernelmut"):
                places = (str(root.joinpath(*name.split("."))) for root in self.roots)
                if origin.removesuffix(".py").removesuffix("/__init__") in places:
                    del sys.modules[name]

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin is None and name.rpartition(".")[0] in self.own:
            # A namespace package looks up its parent in `sys.modules`, so it must come and go with it.
            spec.loader = _Namespace(self)
            spec.submodule_search_locations = list(spec.submodule_search_locations or ())
            return spec
        if spec is None or spec.origin is None or Path(spec.origin) not in self.copies:
            return None
        spec.loader = _FromCopy(name, spec.origin, self)
        return spec

    def adopt(self, module: types.ModuleType) -> None:
        """Make a module that is being imported one of this program's own."""
        self.own[module.__name__] = module
        # Attach the submodules that are already imported. Python does that only on their first import.
        for name, shared in list(sys.modules.items()) if hasattr(module, "__path__") else ():
            if name.rpartition(".")[0] == module.__name__:
                setattr(module, name.rpartition(".")[2], shared)

    def _in_shared_packages(self) -> Iterator[tuple[dict[str, Any], str, str]]:
        """Yield `(parent's namespace, attribute, module name)` for each own module in a shared package.

        A top package with no `__init__.py` is one object for all programs, so its attributes must be swapped.
        """
        for name in self.own:
            parent, _, child = name.rpartition(".")
            if parent not in self.own and parent in sys.modules:
                yield vars(sys.modules[parent]), child, name


class _Namespace(Loader):
    def __init__(self, modules: UserModules) -> None:
        self._modules = modules

    def exec_module(self, module: types.ModuleType) -> None:
        self._modules.adopt(module)


class _FromCopy(SourceFileLoader):
    def __init__(self, name: str, path: str, modules: UserModules) -> None:
        super().__init__(name, path)
        self._modules = modules

    def exec_module(self, module: types.ModuleType) -> None:
        self._modules.adopt(module)
        # Compile under the copy's path, since Triton reads a kernel's source from its code's file name.
        copy = self._modules.copies[Path(self.path)]
        exec(compile(copy.read_bytes(), str(copy), "exec", dont_inherit=True), vars(module))
        self._modules.loaded(module)
