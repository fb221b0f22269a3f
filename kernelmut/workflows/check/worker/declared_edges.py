"""Find the edge inputs of a substrate's reference: its edge values, and axes longer than its problem's."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from kernelmut.spec.probes.pool import INITIAL, probe_of
from kernelmut.spec.probes.recipe import VIEWS, Probe, Values
from kernelmut.spec.probes.shapes import Sizes, broad_sizes
from kernelmut.spec.targets.target import Target
from kernelmut.worker.edges import EdgeValues, as_views, declared_edge_values
from kernelmut.worker.inputs import blank_inputs, draw_inputs, keyword_options
from kernelmut.worker.models.bounds import CheckingBounds
from kernelmut.worker.oracle.exact import flatten_outputs
from kernelmut.workflows.check.messages import SMALL_ELEMENTS
from kernelmut.workflows.check.worker.long_axes import long_shapes
from kernelmut.workflows.check.worker.model_calls import BeyondMeta


class DeclaredSizes:
    """The sizes that a schema allows."""

    def __init__(self, target: Target) -> None:
        self._target, current = target, target.problem.official.get("current")
        self.official = dict(current.sizes) if current else target.legal_sizes(broad_sizes(target))

    def elements(self, sizes: Sizes) -> int:
        return self._target.elements(sizes)

    def takes(self, sizes: Mapping[str, int]) -> bool:
        is_enough = all(size >= self._target.minimum(name) for name, size in sizes.items())
        return is_enough and self._target.legal_sizes(sizes) == sizes

    def settled(self, start: Sizes, wishes: Mapping[str, Iterable[int]]) -> Sizes:
        """`start`, with each dimension in `wishes` set to the first of its sizes that is legal."""
        legal = {name: [n for n in sizes if self.takes({name: n})] for name, sizes in wishes.items()}
        return {**start, **{name: sizes[0] for name, sizes in legal.items() if sizes}}


class DeclaredEdges:
    """The edge inputs that a substrate's reference gives a meaning to."""

    def __init__(self, target: Target, reference: Callable[..., object], device: torch.device) -> None:
        self._target, self._substrate, self._reference, self._device = (
            target,
            target.substrate,
            reference,
            device,
        )

    @functools.cached_property
    def values(self) -> EdgeValues:
        return declared_edge_values(self._target, self._reference, self._device)

    def drawn(self, probe: Probe) -> list[torch.Tensor]:
        """A probe's tensors, with its edge values or views."""
        substrate = self._substrate
        if probe.edge == VIEWS:
            tensors = draw_inputs(substrate, dataclasses.replace(probe, layout="dense"), self._device)
            dense = [
                at
                for at, (name, tensor) in enumerate(substrate.tensors_for(backward=probe.backward).items())
                if name not in substrate.tensors
                or name in (*substrate.writes, *substrate.overwrites)
                or tensor.initialiser
                or tensor.is_related
            ]
            return as_views(tensors, probe.layout, dense)
        tensors = draw_inputs(substrate, probe, self._device)
        return self.values.applied(probe.edge, tensors, probe.seed) if probe.edge else tensors

    def long_shapes(self, start: Sizes) -> list[Sizes]:
        return long_shapes(DeclaredSizes(self._target), self._work, start, self._device)

    def _probe(self, sizes: Sizes) -> Probe:
        return probe_of(self._target, sizes, Values("normal"), INITIAL)

    def _run(self, tensors: Sequence[torch.Tensor], probe: Probe) -> list[torch.Tensor]:
        return flatten_outputs(self._reference(*tensors, **keyword_options(self._substrate, probe)))

    def _work(self, sizes: Sizes) -> list[int] | None:
        """The number of elements in each result of the reference's operators, or None if it does not run."""
        probe = self._probe(sizes)
        if probe.sizes != sizes:
            return None
        # A reference that reads values needs real tensors, which are drawn only if they are small.
        ways = [functools.partial(blank_inputs, device="meta")]
        ways += [functools.partial(draw_inputs, device=self._device)] * (
            self._target.elements(sizes) <= SMALL_ELEMENTS
        )
        for make in ways:
            with contextlib.suppress(Exception):
                tensors = make(self._substrate, probe)
                with CheckingBounds(), BeyondMeta() as operators:
                    self._run(tensors, probe)
                return list(operators.results)
        return None
