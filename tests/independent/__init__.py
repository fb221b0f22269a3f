"""Correct implementations of every bundled substrate that share nothing with its kernels.

The oracle must accept them all. They work in the inputs' dtype, take the reference's arguments, and differ as
much as correct code can: in their formulas, and in the order in which they add.
Each module lists its own, by substrate, in `INDEPENDENT`.
"""

import importlib
import pkgutil

INDEPENDENT = {
    name: implementations
    for module in pkgutil.iter_modules(__path__)
    for name, implementations in getattr(
        importlib.import_module(f"{__name__}.{module.name}"), "INDEPENDENT", {}
    ).items()
}
