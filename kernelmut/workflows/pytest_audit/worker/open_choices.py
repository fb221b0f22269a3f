"""Apply the oracle's rule for discrete outputs to a varied call that has a reference.

It sees ties that no change of the inputs shows, such as probabilities that underflow, or the order of an
unsorted top-k. Neither the original nor a mutant is blamed for a difference that it allows.
"""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from kernelmut.worker import standalone as helpers
from kernelmut.workflows.pytest_audit.messages import VariedCall
from kernelmut.workflows.pytest_audit.worker.calls import Outputs, split_arguments, value_of

if TYPE_CHECKING:
    from kernelmut.worker.oracle.discrete import OpenChoices


def open_choices(reference: Callable[..., Any], probe: VariedCall, dtype: str) -> "OpenChoices | None":
    """The reference's open choices on this call, kept on the host. None if it makes no choice."""
    # The oracle needs Python 3.11, and a suite that has no reference may run on an older one.
    from kernelmut.substrate import Substrate, Tensor
    from kernelmut.worker.oracle.choices import exact_answer
    from kernelmut.worker.oracle.discrete import OpenChoices
    from kernelmut.worker.oracle.exact import Reference

    values = list(map(value_of, probe["arguments"]))
    inputs = {at: x.detach() for at, x in enumerate(values) if torch.is_tensor(x)}

    def function(*tensors: torch.Tensor) -> Outputs:
        # The reference may write to its arguments, and is run many times.
        copies = {at: x.clone() for at, x in zip(inputs, tensors, strict=True)}
        args, kwargs = split_arguments(probe, [copies.get(at, x) for at, x in enumerate(values)])
        return helpers.outputs(reference(*args, **kwargs))

    terms = max((x.shape[-1] for x in inputs.values() if x.dim()), default=1)
    schema = Substrate("", "", "", {}, {f"x{at}": Tensor(()) for at in inputs}, reduces=[str(terms)])
    bound = Reference(function, schema, list(inputs.values()), {})
    with helpers.uncompiled(), torch.no_grad():
        exact, has_choices = exact_answer(bound)
        if not has_choices:
            return None
        torch.save(OpenChoices(bound, exact, dtype), saved := io.BytesIO())
    on_host: OpenChoices = torch.load(io.BytesIO(saved.getvalue()), map_location="cpu", weights_only=False)
    return on_host


def settled(choices: "OpenChoices | None", outputs: Outputs) -> Outputs:
    """The outputs, less the errors that open choices explain."""
    if choices is None:
        return outputs
    return [y.to(was.dtype) for y, was in zip(choices.settled(outputs), outputs, strict=True)]
