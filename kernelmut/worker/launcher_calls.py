"""Call a launcher as a probe asks: forward or backward, and with a fixed autotune config."""

import contextlib
from collections.abc import Callable
from typing import Any

from kernelmut.spec.probes.recipe import Probe
from kernelmut.substrate import Substrate
from kernelmut.worker.oracle.exact import differentiated
from kernelmut.worker.triton_backend.tuning import pinned_config

Launcher = Callable[..., object]


def as_probed(
    launcher: Launcher, substrate: Substrate, probe: Probe, *, cold_tuner: bool = False
) -> Launcher:
    """Wrap a launcher so that it runs the probe's pass (forward or backward) with its autotune config.

    With `cold_tuner`, each autotuner first tries all of its configs, as it would when a checker calls a new
    kernel for the first time.
    """
    function = differentiated(launcher, substrate) if probe.backward else launcher

    context = getattr(launcher, "context", contextlib.nullcontext)

    def call(*arguments: object, **options: object) -> object:
        device = getattr(arguments[0], "device", None) if probe.backward else None
        around = context(device) if device else contextlib.nullcontext()
        with pinned_config(probe.config, cold=cold_tuner or probe.cold_tuner), around:
            return function(*arguments, **options)

    return call


def with_first_config(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a launcher so that each autotuner takes its first config."""
    return pinned_config(0, cold=False)(launcher)
