"""Have a problem's programs compiled ahead of their runs, and record what came of it."""

from collections.abc import Iterator

from kernelmut import hashing
from kernelmut.census.plan import Plan
from kernelmut.execution.executor import Executor
from kernelmut.execution.messages import Build, BuildTask
from kernelmut.matrix.rows import BuildRow
from kernelmut.mutation.edit import Edit


class Builds:
    """Compilation starts when this is made, and goes on while earlier problems run."""

    def __init__(self, plan: Plan, executor: Executor) -> None:
        self._plan = plan
        results, scopes = plan.results, plan.scopes
        # A mutant that an earlier run built is built for new sizes too, or its class would be unknown.
        wanted = {*plan.selected}
        wanted |= {at for at, row in enumerate(results.mutants) if (row.key, scopes[0].key) in results.builds}
        missing = {
            index: lacking
            for index in sorted(wanted)
            if (lacking := [s for s in scopes if (results.mutants[index].key, s.key) not in results.builds])
        }
        if missing:
            missing[results.original] = scopes
        self._futures = {
            index: executor.build(
                BuildTask(
                    plan.subject,
                    plan.program(index),
                    lacking,
                    executor.device.capability,
                    executor.on_gpu,
                    trace=index == results.original,
                )
            )
            for index, lacking in sorted(missing.items())
        }

    def __len__(self) -> int:
        return len(self._futures)

    def __iter__(self) -> Iterator[list[BuildRow]]:
        """Each program's rows, waiting for them as needed."""
        plan = self._plan
        if not self._futures:
            return
        traces = {build.scope: build for build in self._futures[plan.results.original].result()}
        for index, future in self._futures.items():
            edit, key = plan.edits[index], plan.results.mutants[index].key
            yield [
                BuildRow(
                    key, build.scope, _code(build, edit), _reaches(traces[build.scope], edit), build.error
                )
                for build in future.result()
            ]


def _code(build: Build, edit: Edit | None) -> int | None:
    """Equal binaries mean equal programs only when the code that launches them is equal too."""
    host_edit = edit.id if edit and not edit.in_kernel else None
    return hashing.key(build.code, host_edit) if build.code else None


def _reaches(original: Build, edit: Edit | None) -> bool:
    if edit is None or original.code is None:
        return True
    if edit.in_kernel:
        function = edit.function.rpartition(".")[2]
        return (function, edit.statement_line - edit.function_line) in original.kernel_lines
    return not original.host_lines.isdisjoint({edit.statement_line, edit.line})
