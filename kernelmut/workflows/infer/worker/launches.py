"""Record the launches that a launcher makes, with or without running them."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from kernelmut.worker.cuda_backend.calls import CudaLaunch
from kernelmut.worker.tensor_descriptors import describes_unaligned_rows
from kernelmut.worker.triton_backend.launches import KernelCall, LaunchObserver, observing


class RecordedLaunch(NamedTuple):
    """One launch of a kernel."""

    kernel: str
    grid: tuple[int, ...]
    constants: dict[str, int]
    """The launch's integer `constexpr` arguments, or the sizes of a CUDA kernel's block."""
    configs: int
    """How many configs the kernel's autotuner had to choose from, or 0 if there was no choice."""
    has_unaligned_rows: bool


class _Recorder(LaunchObserver):
    def __init__(self, *, run_them: bool) -> None:
        self.launches: list[RecordedLaunch] = []
        self.skips_launches, self._configs = not run_them, 0

    def on_cuda_launch(self, launch: CudaLaunch) -> None:
        constants = {f"BLOCK_{axis}": size for axis, size in zip("XYZ", launch.block, strict=True)}
        self.launches.append(RecordedLaunch(launch.name, launch.grid, constants, 0, False))

    def on_tuner(self, kernel: str, configs: int, pinned: str) -> None:
        self._configs = configs

    def on_call(self, call: KernelCall) -> Any:
        values = call.with_defaults
        fixed = (name for name, each in call.parameters.items() if "constexpr" in str(each.annotation))
        constants = {name: values[name] for name in fixed if type(values.get(name)) is int}
        self.launches.append(
            RecordedLaunch(
                call.name,
                tuple(map(int, call.grid())),
                constants,
                self._configs,
                describes_unaligned_rows(call),
            )
        )
        self._configs = 0
        return call.run() if call.is_warm_up or not self.skips_launches else None


@contextlib.contextmanager
def recording_launches(*, run_them: bool) -> Iterator[list[RecordedLaunch]]:
    """Yield a list to which each launch in the block is appended."""
    with observing(recorder := _Recorder(run_them=run_them)):
        yield recorder.launches
