"""The actors of one run: place them on the nodes, and hand them shards through Ray's actor pool."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util import ActorPool
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from kernelmut.errors import IncompleteError, InputError, KernelmutError
from kernelmut.workflows.census.cluster.actor import ActorSetup, MeasuredShard, ShardRunner, Step
from kernelmut.workflows.census.cluster.transfer import SourceBundle
from kernelmut.workflows.census.run import CensusRequest

_START_SECONDS = 180.0
_REPLY_SECONDS = 30.0
_POLL_SECONDS = 0.5
_POLLING = "polling"

Actor = Any
"""A handle on a remote `ShardRunner`."""


def placements(nodes: Iterable[dict[str, Any]], device: str) -> tuple[str, list[str]]:
    """The device to run on, and the id of each actor's node: one actor per GPU, or else one per node."""
    resources = {node["NodeID"]: node["Resources"] for node in nodes if node["Alive"]}
    per_gpu = [node for node, has in resources.items() for _ in range(int(has.get("GPU", 0)))]
    if per_gpu and device != "cpu":
        return "cuda", per_gpu
    if device == "cuda":
        raise IncompleteError("the Ray cluster has no GPU; `--device cpu` uses the interpreter")
    if per_node := [node for node, has in resources.items() if has.get("CPU")]:
        return "cpu", per_node
    raise IncompleteError("no node of the Ray cluster offers a CPU")


def common_setup(setups: Sequence[ActorSetup], mutants_digest: str) -> ActorSetup:
    """The setup that all actors share. Raises if their versions or devices differ."""
    first = setups[0]
    for setup in setups:
        if setup.mutants_digest != mutants_digest:
            raise InputError(f"{setup.host} has another version of kernelmut than this machine")
        if setup.environment != first.environment:
            raise InputError(
                f"one matrix cannot mix devices or versions: {first.host} has {first.environment}, "
                f"and {setup.host} has {setup.environment}"
            )
        if setup.capacity != first.capacity:
            raise InputError(
                f"the GPUs of {first.host} and {setup.host} differ in memory, so they could not run the "
                "same sizes"
            )
    return first


class Actors:
    """The Ray actors of one run. Use it as a context manager, while connected to Ray."""

    def __init__(self, device: str) -> None:
        self.device, nodes = placements(ray.nodes(), device)
        runner: Any = ray.remote(concurrency_groups={_POLLING: 1})(ShardRunner)
        self.actors: list[Actor] = [
            runner.options(
                num_cpus=0,
                num_gpus=int(self.device == "cuda"),
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            ).remote()
            for node in nodes
        ]
        self._polls: dict[Actor, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        # After an error an actor may be deep in a shard, and `close` would queue behind it.
        if error_type is None:
            self._ask(lambda actor: actor.close.remote(), _REPLY_SECONDS)
        for actor in self.actors:
            ray.kill(actor)

    def start(self, request: CensusRequest, sources: SourceBundle) -> list[ActorSetup]:
        """Start the actors and return their setups.

        An actor that does not start is dropped, as happens when another job holds its GPU.
        """
        setups, failure = self._ask(lambda actor: actor.start.remote(request, sources), _START_SECONDS)
        if not setups:
            raise IncompleteError(f"no node of the Ray cluster could start kernelmut: {failure}")
        return setups

    def measure(
        self, shards: Iterable[int], submit: Callable[[Actor, int], Any], waiting: Callable[[], None]
    ) -> Iterator[MeasuredShard]:
        """Yield each shard's result as it arrives. Shards go unmeasured only if every actor is lost."""
        pending = set(shards)
        while pending and self.actors:
            pool = ActorPool(self.actors)
            for shard in sorted(pending):
                pool.submit(submit, shard)
            while pool.has_next():
                waiting()
                try:
                    measured = pool.get_next_unordered(timeout=_POLL_SECONDS)
                except RayTaskError as error:
                    raise _unwrapped(error) from None
                except (TimeoutError, RayError):
                    continue
                pending.remove(measured.shard)
                yield measured
            # Ray's pool drops a dead actor without retrying its shard, so the remaining actors get another
            # round.
            if pending:
                self._ask(lambda actor: actor.ping.remote(), _REPLY_SECONDS)

    def poll(self, interrupted: bool) -> Step | None:
        """Pass on an interruption, and return some actor's latest step. This never waits for a node."""
        steps = []
        for actor in self.actors:
            if actor in self._polls:
                try:
                    steps.append(ray.get(self._polls[actor], timeout=0))
                except GetTimeoutError:
                    continue
                except RayError:
                    pass
            self._polls[actor] = actor.poll.options(concurrency_group=_POLLING).remote(interrupted)
        return next(filter(None, steps), None)

    def _ask(self, call: Callable[[Actor], Any], seconds: float) -> tuple[list[Any], str]:
        """Call every actor, and kill those that do not reply. Returns the replies and the last failure."""
        calls = {actor: call(actor) for actor in self.actors}
        ray.wait(list(calls.values()), num_returns=len(calls), timeout=seconds)
        replies, failure = [], ""
        for actor, reply in calls.items():
            try:
                replies.append(ray.get(reply, timeout=0))
            except RayTaskError as error:
                raise _unwrapped(error) from None
            except RayError as error:
                timed_out = isinstance(error, GetTimeoutError)
                failure = (
                    f"no answer in {seconds:.0f} s" if timed_out else str(error).strip().splitlines()[-1]
                )
                self.actors.remove(actor)
                ray.kill(actor)
        return replies, failure


def _unwrapped(error: RayTaskError) -> BaseException:
    """The error to raise when an actor raised one. An unexpected error keeps the node's traceback."""
    return error.cause if isinstance(error.cause, KernelmutError) else error
