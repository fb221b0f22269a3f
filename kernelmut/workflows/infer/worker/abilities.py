"""What the kernel takes beyond the example: other values, dtypes and layouts, and a backward pass."""

import re
from collections.abc import Callable
from dataclasses import replace

import torch

from kernelmut.spec.probes.recipe import Values
from kernelmut.substrate import Backward, Tensor
from kernelmut.substrate.tensors import INTEGER_DTYPES
from kernelmut.support.python_text import fresh_name
from kernelmut.worker.launcher_calls import with_first_config
from kernelmut.worker.programs.user_functions import run_apart
from kernelmut.workflows.infer.draft import Draft
from kernelmut.workflows.infer.schema import left_out_in_words
from kernelmut.workflows.infer.worker.launches import recording_launches
from kernelmut.workflows.infer.worker.sums import output_shapes
from kernelmut.workflows.infer.worker.trials import OTHER_OUTPUTS, SchemaTrials, TrialEnding, TrialFailure

_POSITIVE_BY_NATURE = re.compile(r"scale|(^|_)(dt|sf|s)(_|$)|delta|beta|decay|var|std|prob|temp|max|sq", re.I)
"""The names of tensors that a kernel may rely on being positive, if they are so in the example."""
_NORMAL = Values("normal")
_LAYOUTS = ("strided", "padded", "transposed", "broadcast")


def widen_domains(trials: SchemaTrials, draft: Draft, note: Callable[[str], None]) -> Draft:
    """Let each tensor that is positive or zero in the example take any value, if the kernel stays right."""
    for name, tensor in draft.tensors.items():
        is_result = tensor.domain == "zero" and name in (*draft.writes, *draft.overwrites)
        if tensor.domain in ("positive", "zero") and not is_result and tensor.dtype not in INTEGER_DTYPES:
            # One right answer would not show that the kernel takes all values of the other sign.
            if trials.keeps_faults and tensor.domain == "positive" and _POSITIVE_BY_NATURE.search(name):
                continue
            initialiser = "zeros" if tensor.domain == "zero" else tensor.initialiser
            wide = draft.with_tensor(name, replace(tensor, domain="real", initialiser=initialiser), _NORMAL)
            # A one-element tensor may be drawn positive by chance, so negative values are tried too.
            negative = wide.with_tensor(name, wide.tensors[name], Values("uniform", -1, -0.5))
            trial = trials.of(wide)
            if trial.is_wrong and trials.keeps_faults and _POSITIVE_BY_NATURE.search(name):
                continue
            is_meant = trials.keeps_faults and _is_positive_on_purpose(draft.values[name])
            if is_meant and (trial.is_wrong or trials.of(negative).is_wrong):
                note(left_out_in_words(f"{name} of either sign"))
                continue
            if trial.is_legal and (trial := trials.of(negative)).is_taken:
                draft = wide
            elif trial.ending == TrialEnding.WRONG:
                draft = draft.having_erred(f"{name} of either sign", trial.detail)
    return draft


def _is_positive_on_purpose(values: Values) -> bool:
    """Whether an example's positive values are not those of a plain `torch.rand`, as `rand + 0.5` is not."""
    high = values.offset + values.scale
    return values.distribution == "uniform" and (high > 1.01 or values.offset > high / 4)


def find_claims(
    trials: SchemaTrials, draft: Draft, note: Callable[[str], None]
) -> tuple[Draft, tuple[str, ...]]:
    """Try half types and strides. Returns the draft with any mistakes found, and what the kernel supports."""
    claims = []
    if trials.uses_descriptors or "descriptor(" in draft.substrate().call_text:
        # Which rows are aligned depends on the dtype and the layout.
        return draft, ()
    dtypes = {each.dtype for each in draft.tensors.values()}
    if draft.precision in (None, "tf32") and dtypes.isdisjoint(("float32", "float64")):
        for dtype in ("float16", "bfloat16") if trials.device.type == "cuda" else ("float16",):
            if (trial := trials.of(draft, dtype=dtype)).agrees:
                claims.append(dtype)
            # A kernel that always returns fp32 has made no mistake. It just does not claim this dtype.
            elif trial.ending == TrialEnding.WRONG and not trial.detail.startswith(OTHER_OUTPUTS):
                draft = draft.having_erred(dtype, trial.detail)
    if not (draft.writes or draft.overwrites):
        failed = next(((n, t) for n in _LAYOUTS if not (t := trials.of(draft, layout=n)).is_taken), None)
        if failed is None:
            claims.append("strides")
        elif failed[1].ending == TrialEnding.WRONG:
            note(f"On {failed[0]} inputs it raises nothing and is wrong, so only dense ones are probed.")
    return draft, tuple(claims)


def find_backward(trials: SchemaTrials, draft: Draft, note: Callable[[str], None]) -> Draft:
    """Add a backward pass to the draft, if outputs have gradients and computing them launches a kernel."""
    real = [name for name, each in draft.tensors.items() if each.is_real and name not in draft.writes]
    wanted = [name for name in real if name in draft.wants_gradients] or real

    def differentiate(*inputs: torch.Tensor) -> list[torch.Tensor]:
        """Run the backward pass, and return two tensors of flags.

        The first says which wanted inputs got a gradient, and is all false if no kernel was launched. The
        second says which inputs, and then which upstream gradients, were overwritten.
        """
        launcher = trials.functions(draft).launcher
        leaves = {
            n: x.detach().requires_grad_(n in wanted) for n, x in zip(draft.tensors, inputs, strict=True)
        }
        before = [x.detach().clone() for x in inputs]
        context = getattr(trials.loaded(draft.substrate()), draft.launcher).context
        with (
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),
            context(trials.device),
        ):
            outputs = launcher(*leaves.values())
            upstream = [torch.full_like(y, 0.75) for y in outputs]
            with recording_launches(run_them=True) as launches:
                found = torch.autograd.grad(outputs, [leaves[n] for n in wanted], upstream, allow_unused=True)
        changed = [not torch.equal(x, y) for x, y in zip(inputs, before, strict=True)]
        changed += [bool((each != 0.75).any()) for each in upstream]
        return [torch.tensor(flags) for flags in ([bool(launches) and g is not None for g in found], changed)]

    def examine() -> list[list[bool]]:
        return [
            flags.tolist()
            for flags in run_apart(with_first_config(differentiate), trials.functions(draft).inputs)
        ]

    found = (
        trials.attempt(examine, "backward", draft)
        if wanted and draft.reference
        else TrialFailure("no reference")
    )
    if isinstance(found, TrialFailure) or not any(found[0]):
        if draft.wants_gradients:
            why = found.detail if isinstance(found, TrialFailure) else "no kernel is launched on the way back"
            note(f"Gradients are not judged: {why}.")
        return draft
    if (shapes := output_shapes(trials, draft)) is None:
        note("Gradients are not judged: a schema cannot express the shapes of its outputs.")
        return draft

    of, taken = (
        tuple(n for n, has in zip(wanted, found[0], strict=True) if has),
        {*draft.tensors, *draft.options},
    )
    upstream: dict[str, Tensor] = {}
    half = draft.precision if any(each.dtype == draft.precision for each in draft.tensors.values()) else None
    for shape in shapes:
        upstream[fresh_name("dy", {*taken, *upstream})] = Tensor(shape, dtype=half)
    changed = [name for name, flag in zip([*draft.tensors, *upstream], found[1], strict=True) if flag]
    shared = [n for n in draft.dims if n not in draft.reduces and any(n not in draft.shape_of(x) for x in of)]
    both = replace(
        draft,
        backward=Backward(of, upstream, tuple(shared)),
        overwrites=tuple(dict.fromkeys([*draft.overwrites, *changed])),
    )
    if (trial := trials.of(both)).agrees:
        return both
    if trial.ending == TrialEnding.WRONG:
        return draft.having_erred("backward", trial.detail)
    note(f"Gradients are not judged: {trial.detail}.")
    return draft
