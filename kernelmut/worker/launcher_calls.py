"""Call a launcher as a probe asks: forward or backward, and with a fixed autotune config."""

import contextlib
from collections.abc import Callable
from typing import Any

from kernelmut.spec.probes.recipe import Probe
from kernelmut.substrate import Substrate
from kernelmut.worker.oracle.exact import differentiated
from kernelmut.worker.torch_compat.tf32 import allowing_tf32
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


def without_tf32(launcher: Launcher, substrate: Substrate) -> Launcher:
    """Wrap a user's launcher so that PyTorch's operators in it use no TF32, unless its schema allows that.

    cuDNN uses TF32 by default, and that error would hide small faults in the launcher's own kernels.
    """
    if substrate.precision or not substrate.is_elsewhere:
        return launcher

    def call(*arguments: object, **options: object) -> object:
        with allowing_tf32(False, False):
            return launcher(*arguments, **options)

    return call


def with_first_config(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a launcher so that each autotuner takes its first config."""
    return pinned_config(0, cold=False)(launcher)
