"""Run a census on several GPUs or machines, through Ray."""

import importlib.util

from kernelmut.errors import IncompleteError


def require_ray() -> None:
    """Raise unless Ray is installed. Call it before importing `driver`."""
    if importlib.util.find_spec("ray") is None:
        raise IncompleteError("running on a cluster needs Ray: pip install 'kernelmut[ray]'")
