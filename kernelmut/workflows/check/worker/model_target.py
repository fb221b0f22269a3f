"""Describe a problem file as a target, from which probes are planned."""

import math
from collections.abc import Sequence
from typing import Any

from kernelmut.spec.targets.lowered_model import MODEL_SUBSTRATE, WEIGHTS, Draw
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.spec.targets.target import Target
from kernelmut.substrate import Dim, Official, Option, Problem, Substrate, Tensor
from kernelmut.workflows.check.messages import (
    TRAINING,
    TRANSPOSED,
)
from kernelmut.workflows.check.worker.dimensions import Dimensions
from kernelmut.workflows.check.worker.fixed_inputs import FixedInputs

_EXACT_IN_FLOAT32 = 2**24
"""An `index` is drawn through fp32, so a wider range is drawn as 64 random bits and then reduced."""


def target_of(
    file: ModelFile, draws: Sequence[Draw], dimensions: Dimensions, held: FixedInputs, batch: str | None
) -> Target:
    """The target whose tensors are the draws of `get_inputs`. Slices along `batch` are independent."""
    official = dimensions.official
    names = dimensions.spellings()
    by_size = {size: name for name, size in official.items() if size > 2}
    tensors = {}
    for at, draw in enumerate(draws):
        shape = [names.get((at, axis), str(size)) for axis, size in enumerate(draw.shape)]
        # Integers whose upper bound is an axis's size probably index that axis.
        axis = held.follows_an_axis(at) and by_size.get(draw.choices)
        tensor = Tensor(shape, "index", axis or str(draw.choices)) if draw.choices else Tensor(shape)
        is_wide = draw.choices > _EXACT_IN_FLOAT32 and not held.follows_an_axis(at)
        tensors[f"x{at + 1}"] = Tensor(shape, "code", dtype="int64") if is_wide else tensor
    normal: Any = {
        name: "normal" for name, draw in zip(tensors, draws, strict=True) if draw.distribution == "normal"
    }
    inputs = sum(math.prod(map(int, draw.shape)) for draw in draws)
    share = max(1, sum(map(math.prod, dimensions.outputs or ()))) / inputs if inputs else 1.0
    current = {"current": Official(official, exceptions=normal)}
    problem = Problem(file.id, file.title, current, output_share=share)
    dims = {name: Dim(independent=name == batch) for name in official}
    tensors[WEIGHTS] = Tensor((), initialiser="ones")
    options: dict[str, Option] = {TRAINING: True, TRANSPOSED: False}
    return Target(
        problem, Substrate(MODEL_SUBSTRATE, "Model", "Model", dims, tensors, options), file.path, ""
    )
