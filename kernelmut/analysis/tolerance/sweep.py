"""The sweep: cases at growing input scales, which find the scale at which correct programs start to fail.

Each scale has one input with positive values and one with mixed signs.
"""

import dataclasses

from kernelmut.spec.probes.recipe import Values
from kernelmut.spec.protocols.cases import ProtocolInputs
from kernelmut.spec.protocols.protocol import Procedure, Protocol

SCALES = (0.01, 0.1, 1.0, 10.0, 100.0, 1e3, 1e4)
SIGNS = {"same": Values("uniform"), "mixed": Values("normal")}
MOST_ELEMENTS = 2**22
"""The element count that a sweep's inputs are shrunk towards.

Reduced axes keep their length, because the rounding error depends on it.
"""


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
    """A copy of a procedure with the sweep's cases in place of its own.

    The cases do not depend on the procedure's seeds, sizes or tolerance, so protocols can share their cells.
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
