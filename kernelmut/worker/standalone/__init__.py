"""The helpers of generated tests and scripts, which get a verbatim copy of the definitions that they use.

The search for witnesses draws and compares with these too, so a generated test repeats what was measured. The
draws duplicate `inputs.py`, and the comparison the oracle's. Use only the standard library and PyTorch's
public names. Keep lines within 88 columns, so that a copy is well formatted at any usual width.
"""

# ruff: noqa: F403

from kernelmut.worker.standalone.calls import *
from kernelmut.worker.standalone.comparison import *
from kernelmut.worker.standalone.device import *
from kernelmut.worker.standalone.draws import *
from kernelmut.worker.standalone.kernels import *
from kernelmut.worker.standalone.libdevice import *
