"""Run a census on several GPUs or machines, through Ray."""

import importlib.util

from kernelmut.errors import IncompleteError


def require_ray() -> None:
    """Call it before importing `kernelmut.workflows.census.cluster.driver`."""
    if importlib.util.find_spec("ray") is None:
        raise IncompleteError("running on a cluster needs Ray: pip install 'kernelmut[ray]'")
