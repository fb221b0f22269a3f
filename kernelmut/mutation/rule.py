"""The record that describes a rule, and the decorator that makes one."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from kernelmut.support.languages import Language, language_of

if TYPE_CHECKING:
    import libcst as cst

FAMILIES = ("arithmetic", "indexing", "semantic", "boundary", "synchronization", "precision")
HARMLESS = "harmless"

# Each pair is an expression or small statement of the source, and what takes its place.
Changes: TypeAlias = "Iterator[tuple[cst.CSTNode, cst.CSTNode]]"
# A rewrite takes a node and a `Context`, and yields `Changes`. Each language has its own types for these.
Rewrite: TypeAlias = Callable[[Any, Any], Iterator[tuple[Any, Any]]]
Trigger: TypeAlias = "type[cst.CSTNode] | str"


class Scope(enum.Flag):
    """The parts of a file in which a rule looks for sites."""

    KERNEL = enum.auto()  # The body of a Triton function, or of a `__global__` or `__device__` one.
    HOST = enum.auto()  # The body of a launcher, or of a function that it uses. In CUDA, launch sizes.
    MODULE = enum.auto()  # Outside any function: the constants that kernels and launchers use.
    DECORATOR = enum.auto()  # What wraps a Triton function, and the configs and hooks that it uses.


class Example(NamedTuple):
    """A snippet, and one mutant that a rule makes of it."""

    before: str
    after: str


@dataclass(frozen=True)
class Rule:
    """One rewrite that imitates one mistake, with the examples that test and document it."""

    id: str
    family: str
    mistake: str
    examples: tuple[Example, ...]
    near_misses: tuple[str, ...]
    needs_gpu: bool  # Triton's interpreter cannot show the fault.
    race: bool  # The verdict may depend on timing.
    scope: Scope
    triggers: tuple[Trigger, ...]
    rewrite: Rewrite

    @property
    def language(self) -> Language:
        return language_of(self.id)


def rule(
    family: str,
    *,
    on: Iterable[Trigger],
    examples: Mapping[str, str | Sequence[str]],
    near_misses: Sequence[str],
    scope: Scope = Scope.KERNEL,
    needs_gpu: bool = False,
    race: bool = False,
) -> Callable[[Rewrite], Rule]:
    """A decorator that turns a rewrite function into a `Rule`.

    The function's name gives the rule's id, and its docstring describes the mistake. `on` lists the triggers.
    For a node type, the function gets the node. For a function name such as "tl.load", it gets a `Call`.
    A rule whose name starts with `cuda_` edits CUDA. Its triggers are node types, operators and function
    names, and it always gets a node. `examples` maps a snippet to every mutant that the rule makes of it.
    """
    if family not in (*FAMILIES, HARMLESS):
        raise ValueError(f"unknown family '{family}'")
    pairs = tuple(
        Example(before, after)
        for before, afters in examples.items()
        for after in ([afters] if isinstance(afters, str) else afters)
    )

    def make_rule(rewrite: Rewrite) -> Rule:
        return Rule(
            id=rewrite.__name__.replace("_", "-"),
            family=family,
            mistake=" ".join((rewrite.__doc__ or "").split()),
            examples=pairs,
            near_misses=tuple(near_misses),
            needs_gpu=needs_gpu,
            race=race,
            scope=scope,
            triggers=tuple(on),
            rewrite=rewrite,
        )

    return make_rule
