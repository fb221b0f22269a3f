"""The 16 correct entries, the 10 faulty twins, and the cases that gpuemu's strategies give each."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelmut.mutation.catalogue import select_rules
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.mutants import edits_of
from kernelmut.runtime.probe_jobs import Program
from kernelmut.spec.protocols.protocol import Procedure
from kernelmut.spec.protocols.protocol_file import built_in
from kernelmut.spec.targets.target import Target, resolve
from kernelmut.support import hashing
from kernelmut.workflows.census.plan import write_program

_FOLDER = Path(__file__).parent
_Sizes = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class Site:
    """Picks one of the engine's edits."""

    rule: str
    function: str
    becomes: str
    """A part of the edited line that tells it from the rule's other edits of that function."""


@dataclass(frozen=True)
class Twin:
    fault: str
    made_by: Site | Path
    sizes: _Sizes = field(default_factory=dict)
    """Where the corpus's lists for it differ from those of the correct entry."""


@dataclass(frozen=True)
class Entry:
    """A correct entry, with its twin if it has one."""

    name: str
    twin: Twin | None = None
    judged_as: str | None = None
    """The protocols name bundled substrates only, so a NumPy entry takes the settings of one."""
    sizes: _Sizes = field(default_factory=dict)
    """Where the corpus's lists for it differ from those."""

    @functools.cached_property
    def target(self) -> Target:
        targets = resolve([str(_FOLDER / "numpy_entries.py") if self.judged_as else "gpuemu"])
        return next(target for target in targets if target.id == f"gpuemu/{self.name}")

    @functools.cached_property
    def edit(self) -> Edit | None:
        if not self.twin or not isinstance(site := self.twin.made_by, Site):
            return None
        edits = edits_of(self.target, select_rules([site.rule]))
        found = [edit for edit in edits if edit.function == site.function and site.becomes in edit.after]
        if len(found) != 1:
            raise LookupError(f"{site} picks {len(found)} edits of {self.target.id}, and must pick one")
        return found[0]

    def program(self, scratch: Path, *, faulty: bool) -> Program:
        key = hashing.key(self.name, faulty)
        if faulty and self.twin and isinstance(self.twin.made_by, Path):
            return Program(key, self.twin.made_by)
        return write_program(scratch, key, self.target, self.edit if faulty else None)

    def procedure(self, strategy: str, *, faulty: bool) -> Procedure:
        substrate = self.judged_as or self.target.substrate.name
        procedure = built_in(strategy).procedure(substrate)
        [inputs], [usual] = procedure.inputs, built_in("gpuemu").procedure(substrate).inputs
        # A strategy that sets a list of sizes sets it for every entry alike.
        if inputs.sizes != usual.sizes:
            return procedure
        sizes = {**inputs.sizes, **self.sizes, **(self.twin.sizes if faulty and self.twin else {})}
        return dataclasses.replace(procedure, inputs=[dataclasses.replace(inputs, sizes=sizes)])


_ZERO_PADDING, _NO_ROOT = "Padding holds 0 for -Inf", "No square root"
_NO_WIDTH_OF_ONE = {"last": (3, 256, 1025)}

ENTRIES = (
    Entry(
        "attention",
        Twin("Scores not divided by the root of the depth", Site("drop-factor", "_scores", "query = ")),
    ),
    Entry(
        "flash_attention",
        Twin("Accumulator not rescaled", Site("drop-rescale", "_flash_kernel", "mixture = mixture +")),
    ),
    Entry(
        "matmul",
        Twin("Accumulator overwritten", Site("overwrite-accumulator", "_matmul_kernel", "total = ")),
    ),
    Entry(
        "softmax", Twin(_ZERO_PADDING, Site("wrong-fill", "_softmax_kernel", "other=0.0"), _NO_WIDTH_OF_ONE)
    ),
    Entry("rms_norm", Twin(_NO_ROOT, Site("drop-sqrt", "_rms_norm_kernel", ", mean_square + eps"))),
    Entry("l2_norm", Twin(_NO_ROOT, Site("drop-sqrt", "_l2_norm_kernel", ", squared_length + eps"))),
    Entry("gelu", Twin("No factor of one half", Site("drop-factor", "_gelu_kernel", ", x * gate"))),
    Entry(
        "silu", Twin("Sigmoid's argument doubled", Site("double-gate-argument", "_silu_kernel", "2.0 * x"))
    ),
    Entry(
        "leaky_relu",
        Twin("Slope of 0.1 for 0.01", Site("misplace-decimal-point", "_leaky_relu_kernel", "0.1 * x")),
    ),
    Entry(
        "numpy_softmax",
        Twin(_ZERO_PADDING, _FOLDER / "numpy_twin.py", _NO_WIDTH_OF_ONE),
        judged_as="gpuemu_softmax",
    ),
    Entry("numpy_layer_norm", judged_as="gpuemu_rms_norm"),
    Entry("numpy_matmul", judged_as="gpuemu_matmul", sizes={"m": (1, 2, 7, 128), "k": (1, 3, 16, 127, 256)}),
    Entry("relu"),
    Entry("elu"),
    Entry("sigmoid"),
    Entry("tanh"),
)
