"""Keep the form of a padding mask or a causal mask, on which a kernel may rely."""

from dataclasses import replace

import torch

from kernelmut.spec.probes.recipe import Values
from kernelmut.substrate import Tensor
from kernelmut.workflows.infer.draft import SHAPE, Draft, plain_data
from kernelmut.workflows.infer.worker.generators import generated
from kernelmut.workflows.infer.worker.trials import SchemaTrials

_PREFIX = "mask_"
_LEAST_TELLING, _MOST_EXAMINED, _MOST_TRIED = 4, 2**26, 2**20
_LEAST_WIDTH = 128


def formed_like(name: str, x: torch.Tensor) -> Tensor | None:
    """A tensor of two values that keeps a start, or an end, of each row, if `x` does."""
    is_plain = x.dtype == torch.bool or (x.is_floating_point() and x.itemsize > 1)
    if not (is_plain and x.dim() and x.shape[-1] >= _LEAST_TELLING and x.numel() <= _MOST_EXAMINED):
        return None
    values = x.detach().double()
    low, high = float(values.min()), float(values.max())
    if not (low < high and ((values == low) | (values == high)).all()):
        return None
    # The run that every row starts with may hold either value, since True may mean keep or hide.
    for flips in (False, True):
        rows = values.flip(-1) if flips else values
        first = float(rows.flatten()[0])
        run = rows == first
        if run[..., 0].all() and (run[..., 1:] <= run[..., :-1]).all():
            pattern = _pattern(run) + ".flip(-1)" * flips
            both = ", ".join(map(plain_data, (first, high if first == low else low)))
            lines = ["import torch", f"shape = {SHAPE}", f"run = {pattern}"]
            tensor = generated(f"{_PREFIX}{name}", x, *lines, f"return torch.where(run, {both})")
            if (low, high) != (0, 1):
                return tensor
            return replace(tensor, domain="mask", dtype=None if x.dtype == torch.bool else tensor.dtype)
    return None


def _pattern(run: torch.Tensor) -> str:
    """The code of a mask like `run`, each of whose rows is true up to some length."""
    if run.dim() > 1 and run.shape[-2] > 1:
        rows, cols = run.shape[-2:]
        for code, offset in (("0", 0), ("max(0, shape[-1] - shape[-2])", max(0, cols - rows))):
            causal, triangle = torch.ones_like(run).tril(offset), f"torch.ones(shape).tril({code}).bool()"
            if run.equal(causal):
                return triangle
            if run.dim() > 2 and run.equal(causal & run[..., -1:, :]):
                return f"({triangle} & {_padding(run[..., -1:, :])})"
    return f"{_padding(run)}.expand(shape)"


def _padding(run: torch.Tensor) -> str:
    """The code of rows of random lengths. They are equal along the axes that those of `run` are."""
    varies = [at == 0 or not run.equal(run.narrow(at, 0, 1).expand_as(run)) for at in range(run.dim() - 1)]
    axes = ", ".join([*(f"shape[{at}]" if each else "1" for at, each in enumerate(varies)), "1"])
    return f"(torch.arange(shape[-1]) <= torch.randint(shape[-1], [{axes}], generator=rng))"


def widen_masks(trials: SchemaTrials, draft: Draft) -> Draft:
    """Let each such mask be random, if the kernel is right on a random one that spans several blocks."""
    for name, tensor in draft.tensors.items():
        if tensor.generator != f"{_PREFIX}{name}" or tensor.domain != "mask":
            continue
        blocks = (size for each in trials.launches(draft) or () for size in each.constants.values())
        size = 2 * max([_LEAST_WIDTH, *blocks]) + 3
        least = {own: dim.nearest_legal(max(dim.minimum, 2)) for own, dim in draft.dims.items()}
        last = draft.shape_of(name)[-1]
        wide = draft.with_tensor(name, Tensor((), "mask", dtype=tensor.dtype), Values("normal"))
        long = wide.at(least | ({last: draft.dims[last].nearest_legal(size)} if last in draft.dims else {}))
        if long.elements <= _MOST_TRIED and all(
            trials.of(each.allowing_for_its_sums()).agrees for each in (wide, long)
        ):
            draft = wide
    return draft
