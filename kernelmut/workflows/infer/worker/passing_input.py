"""Find one input like the example on which the kernel agrees with its reference. All trials start from it."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from kernelmut.errors import BaselineError, IncompleteError, InputError
from kernelmut.spec.probes.recipe import Values
from kernelmut.substrate import Precision
from kernelmut.worker.failures import describe_error
from kernelmut.worker.programs.user_functions import run_apart
from kernelmut.workflows.infer.draft import Draft
from kernelmut.workflows.infer.worker.launches import recording_launches
from kernelmut.workflows.infer.worker.trials import SchemaTrials, TrialEnding, TrialFailure, TrialOutcome

_FIRST_CAPS, _CAPS = (64, 32, 16, 8), (64, 256)
_QUICK_ELEMENTS = 2**17
"""The most elements that count as a quick trial. The interpreter takes seconds on more."""
_MOST_INTERPRETED = 2**22
_WIDE_VALUES = Values("normal", 100)
_HALVES: tuple[Precision, ...] = ("float16", "bfloat16")


def find_passing_input(trials: SchemaTrials, draft: Draft, *, keeps_dtypes: bool) -> Draft:
    """A draft on which the kernel agrees with its reference, at small sizes if possible.

    Half types give way to fp32 if the kernel takes that, unless `keeps_dtypes` is set.
    """
    draft = replace(draft, precision="tf32" if _may_use_tf32(trials) else None)
    endings: list[TrialOutcome] = []
    for sizes in small_first(draft):
        if endings and trials.device.type != "cuda" and draft.at(sizes).elements > _MOST_INTERPRETED:
            continue
        choices = list(_dtype_choices(draft.at(sizes), on_gpu=trials.device.type == "cuda"))
        for typed in choices[-1:] if keeps_dtypes else choices:
            watched = _with_writes(trials, typed)
            if isinstance(watched, TrialFailure):
                endings.append(TrialOutcome(TrialEnding.REFUSED, watched.detail, watched.needs_a_gpu))
                continue
            for candidate in _precisions(trials, watched):
                endings.append(trials.of(candidate))
                if endings[-1].agrees:
                    return candidate
    if endings[-1].needs_a_gpu:
        raise IncompleteError(f"{draft.function} may need a GPU: {endings[-1].detail}")
    if trials.device.type != "cuda" and any(each.dtype == "bfloat16" for each in draft.tensors.values()):
        raise IncompleteError(f"the interpreter cannot run bfloat16, and in fp32: {endings[-1].detail}")
    # Report a wrong answer at any size in preference to the last trial's refusal.
    raise _failure_on_example(
        draft, next((e for e in reversed(endings) if e.ending == TrialEnding.WRONG), endings[-1])
    )


def as_the_example(trials: SchemaTrials, draft: Draft) -> Draft:
    """The draft with nothing varied, for `check` to judge a kernel that fails on input like the example."""
    *_, typed = _dtype_choices(draft, on_gpu=trials.device.type == "cuda")
    watched = _with_writes(trials, typed)
    return typed if isinstance(watched, TrialFailure) else watched


def require_right_on_example(trials: SchemaTrials, draft: Draft) -> None:
    """Raise if the kernel is wrong at the example's full size.

    The full size is tried only if that is quick, or if the inferred dimensions exclude it.
    """
    whole = draft.at(draft.example_sizes)
    is_legal = all(
        dim.nearest_legal(whole.sizes[name]) == whole.sizes[name] for name, dim in draft.dims.items()
    )
    is_quick = trials.device.type == "cuda" or whole.elements <= _QUICK_ELEMENTS
    if (is_quick or not is_legal) and not (trial := trials.of(whole.allowing_for_its_sums())).is_taken:
        raise _failure_on_example(draft, trial)


def _failure_on_example(draft: Draft, trial: TrialOutcome) -> BaselineError:
    if draft.strided:
        return BaselineError(
            f"{draft.function} cannot be judged: it fails on input like the example's but with a dense"
            f" {' and '.join(draft.strided)}: {trial.detail}. If it needs another layout, wrap it in a"
            " function that makes that"
        )
    what = {TrialEnding.WRONG: "disagrees with its reference", TrialEnding.UNJUDGED: "cannot be judged"}
    verdict = what.get(trial.ending, "cannot be run")
    return BaselineError(f"{draft.function} {verdict} on input like the example's: {trial.detail}")


def small_first(draft: Draft) -> Iterator[Mapping[str, int]]:
    """Sizes like the draft's, from small ones to its own."""
    sizes, choices = draft.sizes, []

    def at_most(cap: int) -> dict[str, int]:
        return {name: size if draft.is_frozen(name) else min(size, cap) for name, size in sizes.items()}

    # Tensors of many axes are large even with short ones.
    first = next((cap for cap in _FIRST_CAPS if draft.at(at_most(cap)).elements <= _QUICK_ELEMENTS), _CAPS[0])
    for capped in map(at_most, (first, *_CAPS)):
        choices += [capped, *({**capped, name: size} for name, size in sizes.items())]
    distinct = {tuple(each.values()): each for each in choices if each != sizes}
    yield from (*distinct.values(), sizes)


def _dtype_choices(draft: Draft, *, on_gpu: bool) -> Iterator[Draft]:
    floats = {name: each for name, each in draft.tensors.items() if each.dtype in ("float32", *_HALVES)}
    # A mask that the example holds in floats must stay in floats.
    free = {
        name: replace(each, dtype="float32" if each.domain == "mask" else None)
        for name, each in floats.items()
    }
    yield replace(draft, tensors={**draft.tensors, **free})
    halves = [half for half in _HALVES if any(each.dtype == half for each in floats.values())]
    if halves and (on_gpu or "bfloat16" not in halves):
        yield replace(draft, precision=halves[-1])


def _precisions(trials: SchemaTrials, draft: Draft) -> Iterator[Draft]:
    """The draft at each precision to try. A lower precision is tried only if the code mentions it."""
    yield draft
    named = {node.attr for node in trials.code.launcher_nodes if isinstance(node, ast.Attribute)}
    if draft.precision is None and "allow_tf32" in named:
        yield replace(draft, precision="tf32")
    for half in _HALVES:
        if draft.precision not in _HALVES and named & {half, "half" if half == "float16" else half}:
            yield replace(draft, precision=half)


def _may_use_tf32(trials: SchemaTrials) -> bool:
    """Whether the source has a `dot` that does not ask for full fp32 precision.

    This is read from the source because the interpreter never uses TF32, so no trial there would show it.
    """

    def asks_for_fp32(keyword: ast.keyword) -> bool:
        exact = {"input_precision": ("ieee", "tf32x3"), "allow_tf32": (False,)}.get(keyword.arg or "", ())
        return isinstance(keyword.value, ast.Constant) and keyword.value.value in exact

    dots = (
        node
        for node in trials.code.launcher_nodes
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] == "dot"
    )
    return any(
        ast.unparse(dot.func) != "torch.dot" and not any(map(asks_for_fp32, dot.keywords)) for dot in dots
    )


def _with_writes(trials: SchemaTrials, draft: Draft) -> Draft | TrialFailure:
    """Run the launcher and the reference, and add to the draft the arguments that they write to.

    An argument that both write to is a result. An argument that only one writes to is scratch memory.
    """
    names = list(draft.tensors)

    def watch(drawn: Draft) -> tuple[list[list[str]], list[int], int, bool]:
        launcher, reference, inputs = trials.functions(replace(drawn, writes=names))
        try:
            theirs = reference(*inputs)
        except Exception as error:
            if draft.reference:
                raise BaselineError(f"the reference raises {describe_error(error)}") from error
            raise
        with recording_launches(run_them=True) as launches:
            ours = run_apart(launcher, inputs)
        written = [
            [
                name
                for name, x, y in zip(names, inputs, each[-len(names) :], strict=True)
                if not torch.equal(x.double(), y.double())
            ]
            for each in (ours, theirs)
        ]
        masks = any(y.double().isneginf().any() for y in theirs)
        return written, [len(each) - len(names) for each in (ours, theirs)], len(launches), masks

    if isinstance(found := trials.attempt(lambda: watch(draft), "writes", draft), TrialFailure):
        return found
    (ours, theirs), (returned, expected), launches, masks = found
    # An in-place clamp or ReLU may leave the example's values unchanged, so wider values are tried too.
    real = {name: replace(each, domain="real") for name, each in draft.tensors.items() if each.is_real}
    wide = replace(draft, tensors={**draft.tensors, **real}, values=dict.fromkeys(names, _WIDE_VALUES))
    if not isinstance(further := trials.attempt(lambda: watch(wide), "writes", wide), TrialFailure):
        ours, theirs = ours + further[0][0], theirs + further[0][1]
    both = tuple(name for name in names if name in ours and name in theirs)
    if not launches:
        return TrialFailure("it launches no Triton or CUDA kernel")
    if returned != expected:
        raise InputError(
            f"{draft.function} returns {returned} tensors and its reference {expected}: they must be alike"
        )
    if not returned and not both:
        return TrialFailure("it returns no tensor, and writes to none that its reference writes to")
    scratch = tuple(name for name in names if (name in ours) != (name in theirs))
    # A census judges only finite answers.
    return replace(draft, writes=both, overwrites=scratch, masks_outputs=masks and trials.is_for_check)
