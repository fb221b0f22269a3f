"""Find one input like the example on which the kernel agrees with its reference. All trials start from it."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from kernelmut.errors import BaselineError, IncompleteError, InputError
from kernelmut.execution.loading import describe_error
from kernelmut.execution.project_loading import run_apart
from kernelmut.inference.draft import Draft
from kernelmut.inference.trials import (
    BEYOND_THE_INTERPRETER,
    Ending,
    Failure,
    Trial,
    Trials,
    recording_launches,
)
from kernelmut.substrate.schema import Precision

_CAPS = (64, 256)
_QUICK_ELEMENTS = 2**17
"""The interpreter takes seconds over more."""
_HALVES: tuple[Precision, ...] = ("float16", "bfloat16")


def find_footing(trials: Trials, draft: Draft) -> Draft:
    """In fp32 and at small sizes, if it allows."""
    draft = replace(draft, precision="tf32" if _may_use_tf32(trials) else None)
    endings: list[Trial] = []
    for sizes in _small_first(draft.sizes):
        for typed in _dtype_choices(draft.at(sizes), on_gpu=trials.device.type == "cuda"):
            watched = _with_writes(trials, typed)
            if isinstance(watched, Failure):
                endings.append(Trial(Ending.REFUSED, watched.detail))
                continue
            for candidate in _precisions(trials, watched):
                endings.append(trials.of(candidate))
                if endings[-1].agrees:
                    return candidate
    if endings[-1].detail.startswith(BEYOND_THE_INTERPRETER):
        raise IncompleteError(f"{draft.launcher.rpartition(':')[2]} may need a GPU: {endings[-1].detail}")
    if trials.device.type != "cuda" and any(each.dtype == "bfloat16" for each in draft.tensors.values()):
        raise IncompleteError(f"the interpreter cannot run bfloat16, and in fp32: {endings[-1].detail}")
    # A wrong answer at any size says more than a refusal at the last.
    raise failure_on_example(
        draft, next((e for e in reversed(endings) if e.ending == Ending.WRONG), endings[-1])
    )


def require_right_on_example(trials: Trials, draft: Draft) -> None:
    """At its full size, where that is quick, or where the guessed sizes would leave it out."""
    whole = draft.at(draft.example_sizes)
    is_legal = all(
        dim.nearest_legal(whole.sizes[name]) == whole.sizes[name] for name, dim in draft.dims.items()
    )
    is_quick = trials.device.type == "cuda" or whole.elements <= _QUICK_ELEMENTS
    # Longer sums need a wider allowance than a trial's.
    lenient = replace(whole, reduces=(str(max([1024, *whole.sizes.values()])),))
    if (is_quick or not is_legal) and not (trial := trials.of(lenient)).is_taken:
        raise failure_on_example(draft, trial)


def failure_on_example(draft: Draft, trial: Trial) -> BaselineError:
    name = draft.launcher.rpartition(":")[2]
    what = {Ending.WRONG: "disagrees with its reference", Ending.UNJUDGED: "cannot be judged"}
    integers = [name for name, tensor in draft.tensors.items() if tensor.domain == "index"]
    drawn = f" ({', '.join(integers)} held random indices)" if integers else ""
    return BaselineError(
        f"{name} {what.get(trial.ending, 'cannot be run')} on input like the example's{drawn}: {trial.detail}"
    )


def _small_first(sizes: Mapping[str, int]) -> Iterator[Mapping[str, int]]:
    choices = []
    for cap in _CAPS:
        capped = {name: min(size, cap) for name, size in sizes.items()}
        choices += [capped, *({**capped, name: size} for name, size in sizes.items())]
    distinct = {tuple(each.values()): each for each in choices if each != sizes}
    yield from (*distinct.values(), sizes)


def _dtype_choices(draft: Draft, *, on_gpu: bool) -> Iterator[Draft]:
    floats = {name: each for name, each in draft.tensors.items() if "float" in (each.dtype or "")}
    # A mask that the example holds in floats must stay in floats.
    free = {
        name: replace(each, dtype="float32" if each.domain == "mask" else None)
        for name, each in floats.items()
    }
    yield replace(draft, tensors={**draft.tensors, **free})
    halves = [half for half in _HALVES if any(each.dtype == half for each in floats.values())]
    if halves and (on_gpu or "bfloat16" not in halves):
        yield replace(draft, precision=halves[-1])


def _precisions(trials: Trials, draft: Draft) -> Iterator[Draft]:
    """A lower one is an excuse only for code that names it."""
    yield draft
    named = {node.attr for node in _nodes(trials) if isinstance(node, ast.Attribute)}
    if draft.precision is None and any(name.startswith(("conv", "allow_tf32")) for name in named):
        yield replace(draft, precision="tf32")
    for half in _HALVES:
        if draft.precision not in _HALVES and named & {half, "half" if half == "float16" else half}:
            yield replace(draft, precision=half)


def _may_use_tf32(trials: Trials) -> bool:
    """From the source, since the interpreter's products are exact and a GPU's are not."""

    def asks_for_fp32(keyword: ast.keyword) -> bool:
        exact = {"input_precision": ("ieee", "tf32x3"), "allow_tf32": (False,)}.get(keyword.arg or "", ())
        return isinstance(keyword.value, ast.Constant) and keyword.value.value in exact

    dots = (
        node
        for node in _nodes(trials)
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "dot"
    )
    return any(
        ast.unparse(dot.func) != "torch.dot" and not any(map(asks_for_fp32, dot.keywords)) for dot in dots
    )


def _nodes(trials: Trials) -> Iterator[ast.AST]:
    return (node for statement in trials.code.launcher_statements for node in ast.walk(statement))


def _with_writes(trials: Trials, draft: Draft) -> Draft | Failure:
    """What both functions write to is a result. What only one does is its scratch memory."""
    names = list(draft.tensors)

    def watch() -> tuple[list[list[str]], list[int], int]:
        launcher, reference, inputs = trials.functions(replace(draft, writes=names))
        try:
            theirs = reference(*inputs)
        except Exception as error:
            if draft.reference:
                raise ValueError(f"the reference raises {describe_error(error)}") from None
            raise
        with recording_launches(run_them=True) as launches:
            ours = run_apart(launcher, inputs)
        written = [
            [
                name
                for name, x, y in zip(names, inputs, each[-len(names) :], strict=True)
                if not torch.equal(x, y)
            ]
            for each in (ours, theirs)
        ]
        return written, [len(each) - len(names) for each in (ours, theirs)], len(launches)

    if isinstance(found := trials.attempt(watch, "writes", draft), Failure):
        return Failure(found.detail.removeprefix("ValueError: "))
    (ours, theirs), (returned, expected), launches = found
    name, both = draft.launcher.rpartition(":")[2], tuple(each for each in ours if each in theirs)
    if not launches:
        return Failure("it launches no Triton kernel")
    if returned != expected:
        raise InputError(
            f"{name} returns {returned} tensors and its reference {expected}: they must be alike"
        )
    if not returned and not both:
        return Failure("it returns no tensor, and writes to none that its reference writes to")
    return replace(draft, writes=both, overwrites=tuple(n for n in names if (n in ours) != (n in theirs)))
