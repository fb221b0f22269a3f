"""Run a user's own generator of one input tensor."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernelmut.errors import InputError
from kernelmut.substrate import Tensor


def generated(
    tensor: Tensor,
    shape: Sequence[int],
    sizes: Mapping[str, int],
    earlier: Mapping[str, torch.Tensor],
    seed: int,
) -> torch.Tensor:
    """The tensor that the generator returns. It must have the declared `shape`."""
    on_host = {name: x.to("cpu", copy=True) for name, x in earlier.items()}
    try:
        # The global generator is seeded too, in case the function ignores the one that it is given.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(seed)
            function = _function(tensor.generator_code, tensor.generator)
            result = torch.as_tensor(function(dict(sizes), on_host, torch.Generator().manual_seed(seed)))
    except Exception as error:
        raise InputError(f"the generator {tensor.generator} raised at {dict(sizes)}: {error!r}") from error
    if list(result.shape) != list(shape):
        shapes = f"{list(result.shape)}, not the declared {list(shape)}"
        raise InputError(f"the generator {tensor.generator} gave the shape {shapes}")
    return result


@functools.cache
def _function(code: str, name: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {}
    exec(compile(code, f"<generator {name}>", "exec", dont_inherit=True), namespace)
    function: Callable[..., Any] = namespace[name]
    return function
