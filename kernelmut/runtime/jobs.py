"""What every job has in common, and the job that describes the device."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple


class WorkerConfig(NamedTuple):
    """The device and the memory that one worker may use."""

    device: str | None = None
    """`cuda` or `cpu` for a worker that runs kernels, and None for one that compiles."""
    memory: int | None = None
    """The most GPU memory that the worker may use for tensors, in bytes."""


class Job:
    """A request that the parent pickles and sends to a worker.

    It names its handler as text, so that the parent never imports the code that carries it out.
    """

    handler: ClassVar[str]
    """A `module:function` that takes the job and the `WorkerConfig`, and yields the answers."""


class StillBuilding:
    """A worker's sign that it waits for a compiler. It starts the parent's time limit again."""


class Device(NamedTuple):
    """The device that runs kernels, and the versions of the workers' libraries."""

    name: str
    capability: int
    memory: int
    """The GPU's memory in bytes, or 0 for the interpreter."""
    torch: str
    triton: str


@dataclass(frozen=True)
class DescribeJob(Job):
    """Asks for the `Device`. There is no answer if `cuda` is set and no GPU is visible."""

    handler = "kernelmut.worker.service:describe"
    cuda: bool
