"""Record which lines of the mutated files run, and the calls that enter them from outside."""

import contextlib
import json
import os
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kernelmut.workflows.pytest_audit.messages import EntryDefinition, RecordedCall, is_public, title_of
from kernelmut.workflows.pytest_audit.thresholds import largest_sizes
from kernelmut.workflows.pytest_audit.worker.compilation import Compiler, Lines
from kernelmut.workflows.pytest_audit.worker.entering import Constructions, EnteringCall
from kernelmut.workflows.pytest_audit.worker.mutant_import import real_path

_MOST_CALLS = 16
"""How many calls of one test are recorded at each depth."""
_DEEPEST = 2


class _Open(NamedTuple):
    """A call that has not returned. A backward pass has no record."""

    frame: types.FrameType
    call: EnteringCall | None
    launches: int


class Recording:
    """Records which lines run, and the calls of `entries` that launch a kernel.

    The entries are keyed by their file, and then by the number of their first line. A call that another
    recorded call makes is recorded too, in case the outer one cannot be varied.
    """

    def __init__(
        self,
        files: Collection[str],
        entries: Mapping[str, Mapping[str, EntryDefinition]],
        compiler: Compiler,
        marker: Path,
    ) -> None:
        self.lines: Lines = set()
        self.calls: dict[str, RecordedCall] = {}
        self._files, self._entries = files, entries
        self._compiler, self._marker, self._process = compiler, marker, os.getpid()
        self._open: list[_Open] = []
        self._constructions = Constructions(entries.keys())

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        previous = sys.gettrace()
        # On autograd's own threads the tracer would not see the backward pass.
        with torch.autograd.set_multithreading_enabled(False):
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(previous)

    def _on_call(self, frame: types.FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        if code.co_name == "__init__" and self._entries:
            with contextlib.suppress(Exception):
                self._constructions.note(frame)
        if (file := real_path(code.co_filename)) not in self._files:
            if self._open:
                self._note_limits(frame, file)
            if file not in self._entries:
                return None
        frame.f_trace_lines = file in self._files
        if os.getpid() != self._process:
            self._marker.touch()
        entry = self._entries.get(file, {}).get(str(code.co_firstlineno))
        if entry and entry["function"] == code.co_name:
            # If a call cannot be recorded, those that it makes are recorded in its place.
            with contextlib.suppress(Exception):
                self._enter(frame, entry)
        return self._on_line

    def _note_limits(self, frame: types.FrameType, file: str) -> None:
        """Give the open calls the sizes that a function of their package names, as a heuristic does.

        Source would not tell which functions those are, since a library may look them up in a registry.
        """
        code, names = frame.f_code, frame.f_globals
        for call in (each.call.record for each in self._open if each.call):
            # The file counts and not the module's name, since a library may import a backend under any name.
            if file.startswith(f"{call['folder']}{os.sep}{call['module'].partition('.')[0]}{os.sep}"):
                named = (names.get(name) for name in code.co_names if name.isupper())
                if sizes := largest_sizes([*call.get("limits", ()), *code.co_consts, *named]):
                    call["limits"] = sizes

    def _enter(self, frame: types.FrameType, entry: EntryDefinition) -> None:
        outer = [each.call.record for each in self._open if each.call]
        if len(outer) < len(self._open):
            return
        call = None
        if name := entry["name"]:
            # A public function is varied in its own right where a method or a private function calls it.
            is_own = not entry["is_method"] and is_public({"module": "", "name": name, "arguments": []})
            within = [title_of(each) for each in outer if is_public(each) or not is_own]
            alike = sum(len(each["within"]) == len(within) for each in self.calls.values())
            if len(within) <= _DEEPEST and alike < _MOST_CALLS:
                call = EnteringCall(frame, entry, self._constructions)
                call.record["within"] = within
        self._open.append(_Open(frame, call, self._compiler.launches))

    def _on_line(self, frame: types.FrameType, event: str, _: object) -> Any:
        if event == "line":
            self.lines.add((real_path(frame.f_code.co_filename), frame.f_lineno))
        elif event == "return" and self._open and self._open[-1].frame is frame:
            _, entering, launches = self._open.pop()
            if entering and self._compiler.launches > launches:
                with contextlib.suppress(Exception):
                    call = entering.finished()
                    outline = [each.get("shape", each) for each in call["arguments"]]
                    self.calls.setdefault(json.dumps([title_of(call), call["within"], outline]), call)
        return self._on_line
