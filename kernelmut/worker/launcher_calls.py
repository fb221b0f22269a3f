"""Call a launcher as a probe asks: in its direction, and with its autotuners under control."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from kernelmut.spec.probes.recipe import Probe
from kernelmut.substrate import Substrate
from kernelmut.worker.oracle.exact import differentiated

Launcher = Callable[..., object]


def as_probed(
    launcher: Launcher, substrate: Substrate, probe: Probe, *, cold_tuner: bool = False
) -> Launcher:
    """`cold_tuner` holds whatever the probe says: a checker's call of a new kernel is a first call."""
    function = differentiated(launcher, substrate) if probe.backward else launcher

    context = getattr(launcher, "context", contextlib.nullcontext)

    def call(*arguments: object, **options: object) -> object:
        device = getattr(arguments[0], "device", None) if probe.backward else None
        around = context(device) if device else contextlib.nullcontext()
        with tuners_picking(probe.config, cold=cold_tuner or probe.cold_tuner), around:
            return function(*arguments, **options)

    return call


def with_first_config(launcher: Callable[..., Any]) -> Callable[..., Any]:
    """As a probe that says nothing of tuners would call it."""
    return tuners_picking(0, cold=False)(launcher)


@contextlib.contextmanager
def tuners_picking(winner: int, *, cold: bool) -> Iterator[None]:
    """Left alone, a tuner picks by timing and remembers, so a cell would depend on luck and on earlier cells.

    A cold one gives each config one trial, with its hooks, and a warm one none.
    """
    real_run = Autotuner.run

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = list(tuner.prune_configs(kwargs)) if len(tuner.configs) > 1 else tuner.configs
        if cold and len(configs) > 1:
            tuner.do_bench = lambda trial, **_: trial()
            for config in configs:
                tuner._bench(*args, config=config, **kwargs)
        first = winner % len(configs)
        *preferred, last = configs[first:] + configs[:first]
        for config in preferred:
            # A tuner passes over a config that does not fit the device.
            with contextlib.suppress(OutOfResources, CompileTimeAssertionFailure, PTXASError):
                return run_with(config, tuner, args, kwargs, reset=cold)
        return run_with(last, tuner, args, kwargs, reset=cold and bool(preferred))

    def run_with(config: Any, tuner: Any, args: Any, kwargs: Any, *, reset: bool) -> Any:
        if reset:
            tuner.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()}, reset_only=True)
        declared, tuner.configs = tuner.configs, [config]
        try:
            return real_run(tuner, *args, **kwargs)
        finally:
            tuner.configs = declared

    Autotuner.run = run
    try:
        yield
    finally:
        Autotuner.run = real_run
