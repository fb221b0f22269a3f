"""Lower a model at its official sizes, and find by trial which input axes can change size."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import torch

from kernelmut.errors import BaselineError
from kernelmut.spec.targets.lowered_model import Draw, Lowering, Signature, digest_of_file
from kernelmut.worker.lowering import flow
from kernelmut.worker.lowering.forward import FunctionalForward
from kernelmut.worker.lowering.tape import Tape
from kernelmut.worker.models.problem_file import ProblemFile

_Axis = tuple[int, int]
"""An input axis: the index of a random tensor that `get_inputs` draws, and an axis of that tensor."""
_Changes = Mapping[_Axis, int]

_META = torch.device("meta")
_POOL_ELEMENTS = 2**21
"""A pool probe gets the largest batch size at which the model computes at most this many elements."""
_RAGGED_BATCHES, _EVEN_BATCHES = (131, 37, 11, 5, 3), (128, 64, 32, 16, 8, 4, 2)


def survey(problem: ProblemFile) -> tuple[Lowering, dict[str, list[Signature]]]:
    """Lower a model. Return its `Lowering`, and the layouts and options that each kernel call is given.

    One call may have several of those, since the model is recorded at three sizes.
    """
    trials = _Trials(problem)
    official = trials.official
    if not official.calls:
        left = ", ".join(flow.left_in_pytorch(official)) or "it has none"
        raise BaselineError(f"none of its operators has a kernel in fp32 ({left})")
    dims, ragged = _free_dims(trials)
    miniature = _miniature(trials, list(dims.values()))
    names = {axis: name for name, axes in dims.items() for axis in axes}

    def sizes(changes: _Changes) -> dict[str, int]:
        return {name: changes.get(axes[0], trials.size(axes[0])) for name, axes in dims.items()}

    lowering = Lowering(
        digest=digest_of_file(problem.path),
        draws=[
            draw._replace(shape=[names.get((at, axis), size) for axis, size in enumerate(draw.shape)])
            for at, draw in enumerate(trials.draws)
        ],
        official=sizes({}),
        miniature=sizes(miniature),
        ragged=sizes(ragged),
        calls=flow.calls_of(official),
        left=flow.left_in_pytorch(official),
        footprint=flow.footprint_of(official, *trials.inputs),
    )
    tapes = [tape for changes in ({}, miniature, ragged) if (tape := trials.tape(changes))]
    signatures = {
        site: list(dict.fromkeys(flow.signature_of(tape, tape.steps[tape.calls[site]]) for tape in tapes))
        for site in official.calls
    }
    return lowering, signatures


class _Trials:
    def __init__(self, problem: ProblemFile) -> None:
        self._problem = problem
        try:
            self._model = problem.model(0, _META)
        except (RuntimeError, NotImplementedError):
            # The model's constructor reads tensor values, which meta tensors lack.
            self._model = problem.model(0, torch.device("cpu"))
        self.draws: list[Draw] = []
        forward = self._forward({}, self.draws)
        self.inputs = len(forward.arguments), len(forward.arguments) + len(forward.state)
        self.official = forward.tape()
        self._tapes: dict[frozenset[tuple[_Axis, int]], Tape | None] = {frozenset(): self.official}
        # Batch norm over a few values magnifies rounding until no probe is valid, so such a model is shrunk
        # less.
        self.pools_batch = any(step.operator == "native_batch_norm" for step in self.official.steps)

    def size(self, axis: _Axis) -> int:
        return int(self.draws[axis[0]].shape[axis[1]])

    def tape(self, changes: _Changes) -> Tape | None:
        """The model's tape with these axes resized.

        None if the model then fails, makes different kernel calls, or loses its batch axis.
        """
        key = frozenset(change for change in changes.items() if change[1] != self.size(change[0]))
        if key not in self._tapes:
            try:
                tape = self._forward(changes, []).tape()
                self._tapes[key] = tape if self._means_the_same(tape, changes) else None
            except Exception:
                self._tapes[key] = None
        return self._tapes[key]

    def _means_the_same(self, tape: Tape, changes: _Changes) -> bool:
        """Whether a resized tape makes the same kernel calls, and still has one output for each sample.

        A `view(-1, n)` can silently merge several samples into one.
        """
        before, after = (
            [each.layouts[slot].shape[:1] for slot in each.outputs] for each in (self.official, tape)
        )
        batch = self.batch_axis
        batches = (self.size(batch),), (changes.get(batch, self.size(batch)),)
        keeps_batch = all(
            new == batches[1] for old, new in zip(before, after, strict=True) if old == batches[0]
        )
        return keeps_batch and list(tape.calls) == list(self.official.calls)

    @property
    def batch_axis(self) -> _Axis:
        return next(at for at, draw in enumerate(self.draws) if draw.shape), 0

    def _forward(self, changes: _Changes, seen: list[Draw]) -> FunctionalForward:
        def supply(draw: Draw) -> torch.Tensor:
            shape = [changes.get((len(seen), axis), int(size)) for axis, size in enumerate(draw.shape)]
            seen.append(draw)
            dtype = torch.int64 if draw.distribution == "integers" else torch.float32
            return torch.empty(shape, dtype=dtype, device=_META)

        return FunctionalForward(self._model, self._problem.arguments(0, _META, supply))


def _free_dims(trials: _Trials) -> tuple[dict[str, list[_Axis]], _Changes]:
    """Find the input axes that can change size, either alone or together with other axes of equal size.

    Returns those groups of axes by name, and ragged (mostly odd) sizes at which the model works.
    """
    by_size: dict[int, dict[int, list[_Axis]]] = defaultdict(lambda: defaultdict(list))
    for at, draw in enumerate(trials.draws):
        for axis, size in enumerate(draw.shape):
            by_size[int(size)][axis].append((at, axis))
    # Never resize an axis of size 1, or one whose size equals the range of an integer input. Those integers
    # probably index the axis, and the meta device does not check bounds.
    for size in (1, *(draw.choices for draw in trials.draws if draw.choices > 2)):
        by_size.pop(size, None)
    free: list[list[_Axis]] = []
    changes: dict[_Axis, int] = {}

    def varies(axes: Sequence[_Axis]) -> bool:
        for size in _ragged_sizes(trials, axes[0], set(changes.values())):
            if trials.tape(changes | dict.fromkeys(axes, size)):
                changes.update(dict.fromkeys(axes, size))
                free.append(sorted(axes))
                return True
        return False

    for alike in by_size.values():
        if len(tied := [axes for axes in alike.values() if not varies(axes)]) > 1:
            varies(sorted(itertools.chain(*tied)))
    dims = {f"x{axes[0][0] + 1}_axis{axes[0][1]}": axes for axes in sorted(free)}
    return dims, _with_batch(trials, sorted(free), changes, _RAGGED_BATCHES)


def _ragged_sizes(trials: _Trials, axis: _Axis, taken: set[int]) -> Iterator[int]:
    """Sizes to try for an axis, smallest first. Odd sizes that are not in `taken` are preferred."""
    size = trials.size(axis)
    if axis == trials.batch_axis or size < 9:
        yield next(each for each in itertools.count(5, 2) if each != size and each not in taken)
        return
    for least in dict.fromkeys([min(size // 3, 72 if trials.pools_batch else 36), size // 3]):
        yield next(each for each in itertools.count(least | 1, 2) if each not in taken)
    yield size // 2


def _miniature(trials: _Trials, dims: Sequence[Sequence[_Axis]]) -> _Changes:
    """Small sizes for the model, made by repeatedly halving the official ones so that they stay round."""
    changes: dict[_Axis, int] = {}
    for axes in (axes for axes in dims if axes[0] != trials.batch_axis):
        halves = [trials.size(axes[0])]
        while halves[-1] > (128 if trials.pools_batch else 48):
            halves.append(halves[-1] // 2)
        tried = (changes | dict.fromkeys(axes, size) for size in reversed(halves))
        changes = next(each for each in tried if trials.tape(each))
    return _with_batch(trials, dims, changes, _EVEN_BATCHES)


def _with_batch(
    trials: _Trials, dims: Sequence[Sequence[_Axis]], changes: _Changes, batches: Sequence[int]
) -> _Changes:
    if not dims or dims[0][0] != trials.batch_axis or not (tape := trials.tape(changes)):
        return changes
    official = trials.size(dims[0][0])
    each_slice = flow.footprint_of(tape, *trials.inputs).computed / changes.get(dims[0][0], official)
    *larger, least = batches[: -1 if trials.pools_batch else None]
    fitting = [size for size in larger if size <= official and size * each_slice <= _POOL_ELEMENTS]
    tried = ({**changes, **dict.fromkeys(dims[0], size)} for size in (*fitting, least))
    return next((each for each in tried if trials.tape(each)), changes)
