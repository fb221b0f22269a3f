"""The cases that look for a validity ceiling: one draw at each scale, with one sign and with both."""

import dataclasses

from kernelmut.spec.probes.recipe import Values
from kernelmut.spec.protocols.cases import ProtocolInputs
from kernelmut.spec.protocols.protocol import Procedure, Protocol

SCALES = (0.01, 0.1, 1.0, 10.0, 100.0, 1e3, 1e4)
SIGNS = {"same": Values("uniform"), "mixed": Values("normal")}
MOST_ELEMENTS = 2**22
"""The size that a sweep's inputs shrink towards. Reductions keep their length, which sets their error."""


def sweep_of(protocol: Protocol) -> Protocol:
    """A protocol with the same reference and comparison, and the sweep's cases.

    Only correct programs run it.
    """
    return dataclasses.replace(
        protocol.changed(swept),
        name=f"{protocol.name}-sweep",
        description=f"{protocol.name} on inputs scaled by {SCALES[0]:g} to {SCALES[-1]:g}",
    )


def swept(procedure: Procedure) -> Procedure:
    """A procedure with the sweep's cases in place of its own.

    The cases take no seed, size or tolerance from it, so protocols can share their cells.
    """
    dtypes = {case.dtype for case in procedure.cases}
    inputs = [
        ProtocolInputs(
            seeds=(0,) * len(SCALES),
            revision=procedure.inputs[0].revision,
            values=values,
            scales=SCALES,
            dtypes=("float32" if "float32" in dtypes else min(dtypes),),
            most_elements=MOST_ELEMENTS,
        )
        for values in SIGNS.values()
    ]
    return dataclasses.replace(procedure, inputs=inputs, meets="none")
