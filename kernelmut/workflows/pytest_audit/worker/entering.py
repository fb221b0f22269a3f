"""Describe a call from the frame that it enters, so that it can be made again."""

import contextlib
import functools
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch

from kernelmut.workflows.pytest_audit.messages import Argument, EntryDefinition, RecordedCall, key_of
from kernelmut.workflows.pytest_audit.worker.arguments import Unrecordable, import_of, members_of
from kernelmut.workflows.pytest_audit.worker.mutant_import import real_path
from kernelmut.workflows.pytest_audit.worker.related import IntegerTensors

_Passed = list[tuple[Argument, Any]]
"""The arguments of a call: how each is passed, and its value."""
_NO_DEFAULT = inspect.Parameter.empty


class Constructions:
    """The arguments from which a test builds its objects, for classes that derive from one in `files`."""

    def __init__(self, files: Collection[str]) -> None:
        self._is_audited = functools.cache(lambda cls: any(_file_of(base) in files for base in cls.__mro__))
        self._built: dict[int, tuple[weakref.ref[Any], _Passed]] = {}

    def note(self, frame: types.FrameType) -> None:
        """Note a call of `__init__`, unless it comes from a subclass's."""
        # The interpreter builds an object at every operation, and reading a frame's locals is slow.
        if not frame.f_globals["__name__"].startswith("triton."):
            instance = frame.f_locals[frame.f_code.co_varnames[0]]
            cls: Any = type(instance)
            if self._is_audited(cls) and inspect.unwrap(cls.__init__).__code__ is frame.f_code:
                self._built[id(instance)] = weakref.ref(instance), list(_passed(frame, 1))

    def of(self, instance: object) -> _Passed:
        """The arguments for an object's constructor, or its attributes if it was built before the test."""
        built, passed = self._built.get(id(instance), (lambda: None, []))
        if built() is instance:
            return passed
        passed = []
        for name, parameter in inspect.signature(type(instance)).parameters.items():
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                if (value := getattr(instance, name, parameter.default)) is _NO_DEFAULT:
                    raise Unrecordable
                # A flag such as `bias` often becomes a parameter, or None, of the same name.
                is_flag = type(parameter.default) is bool and type(value) is not bool
                passed.append(({"name": name, "keyword": True}, value is not None if is_flag else value))
        return passed


class EnteringCall:
    """A call as it enters a function. Raises `Unrecordable` if it could not be made again."""

    def __init__(self, frame: types.FrameType, entry: EntryDefinition, constructions: Constructions) -> None:
        passed, name = list(_passed(frame, entry["skip"])), entry["name"] or ""
        if entry["is_method"]:
            instance = frame.f_locals[frame.f_code.co_varnames[0]]
            cls, method = type(instance), entry["function"]
            self.record = _record(cls.__module__, f"{cls.__qualname__}.{method}") | {"method": method}
            if inspect.unwrap(getattr(cls, method)).__code__ is not frame.f_code:
                raise Unrecordable  # An override has called this through `super()`.
            init: _Passed = [
                (how | {"role": "init", "keyword": True}, x) for how, x in constructions.of(instance)
            ]
            if any(how.get("positional") for how, _ in init):
                raise Unrecordable
            arguments = [*_described(passed, getattr(cls, method)), *_described(init, cls)]
            arguments += _described(_state(instance), None)
        else:
            self.record = _record(frame.f_globals["__name__"], name)
            if is_autograd := name.endswith(".apply"):
                passed = [(how | {"positional": True}, value) for how, value in passed]
            function = operator.attrgetter(name)(sys.modules[self.record["module"]])
            arguments = _described(passed, None if is_autograd else function)
        if not any("shape" in argument and "role" not in argument for argument, _ in arguments):
            raise Unrecordable
        self.record["arguments"] = [argument for argument, _ in arguments]
        self._integers = IntegerTensors(self.record, {key_of(each): value for each, value in arguments})

    def finished(self) -> RecordedCall:
        """The record, once the call has returned."""
        self._integers.add_roles()
        return self.record


def _record(module: str, name: str) -> RecordedCall:
    return {"module": module, "name": name, "arguments": [], "folder": import_of(module, name)["folder"]}


def _file_of(cls: type) -> str:
    file: str = real_path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")
    return file


def _passed(frame: types.FrameType, skipped: int) -> Iterator[tuple[Argument, Any]]:
    """The arguments of the call that has just entered a frame, with defaults filled in."""
    code, (names, variadic, keywords, values) = frame.f_code, inspect.getargvalues(frame)
    extra = values[variadic] if variadic else ()
    for at, name in list(enumerate(names[: code.co_argcount]))[skipped:]:
        how = Argument(name=name, keyword=False)
        yield how | {"positional": True} if extra or at < code.co_posonlyargcount else how, values[name]
    for at, value in enumerate(extra):
        yield {"name": f"{variadic}{at}", "keyword": False, "positional": True}, value
    named = {name: values[name] for name in names[code.co_argcount :]} | (
        values[keywords] if keywords else {}
    )
    for name, value in named.items():
        yield {"name": name, "keyword": True}, value


def _state(instance: object) -> _Passed:
    """A module's mode, parameters and saved buffers."""
    if not isinstance(instance, torch.nn.Module):
        return []
    state = {"training": instance.training, **instance.state_dict(keep_vars=True)}
    return [({"name": name, "keyword": True, "role": "state"}, value) for name, value in state.items()]


def _described(passed: _Passed, function: Any) -> _Passed:
    """Describe these arguments. One that cannot be described is left out, if it is the function's default."""
    defaults = {}
    with contextlib.suppress(TypeError, ValueError):
        defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
    arguments: _Passed = []
    follows_a_gap = False
    for how, value in passed:
        is_default = value is defaults.get(how["name"], _NO_DEFAULT) and not how.get("positional")
        try:
            members = members_of(how["name"], value)
        except Unrecordable:
            if not is_default:
                raise
            follows_a_gap = True
        else:
            passing = how | {"keyword": how["keyword"] or follows_a_gap}
            passing |= Argument(default=True) if is_default else Argument()
            arguments += [(passing | member, x) for member, x in members]
    return arguments
