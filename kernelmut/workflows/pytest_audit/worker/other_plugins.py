"""Keep the suite's other plugins from running a test elsewhere or twice, and from writing its reports."""

import os
from collections.abc import Generator
from pathlib import Path

import pytest

_RERUNNING = ("pytest_rerunfailures", "flaky", "pytest_forked")
"""The plugins that rerun or fork tests, which are bypassed. With any other, the first failure counts."""
_REPORTS = ("xmlpath", "htmlpath", "report_log", "allure_report_dir", "debug")
_SWITCHED_OFF = {
    "numprocesses": 0,
    "dist": "no",
    "basetemp": None,
    "usepdb": False,
    "log_file": os.devnull,
    **dict.fromkeys(_REPORTS),
}


class OtherPlugins:
    """A pytest plugin that switches off xdist, reruns, coverage and report files."""

    def __init__(self, scratch: Path) -> None:
        os.environ["PYTEST_DEBUG_TEMPROOT"] = str(scratch)
        os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(scratch / "hypothesis")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, object, None]:
        """Switch coverage off before it starts, since it would erase the data of the user's last run."""
        early_config.known_args_namespace.cov_source = []
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, None]:
        options = vars(config.option)
        options.update({name: _SWITCHED_OFF[name] for name in _SWITCHED_OFF.keys() & options.keys()})
        # Every run of a test must draw the same inputs. A seed that the user gave stands.
        if options.get("randomly_seed") == "default":
            options["randomly_seed"] = 0
        if options.get("hypothesis_seed", "") is None:
            options["hypothesis_seed"] = "0"
        yield


def run_protocol(item: pytest.Item) -> None:
    """Run one test through the hooks of every plugin and `conftest.py`, except those in `_RERUNNING`."""
    manager = item.config.pluginmanager
    left_out = [
        each.plugin
        for each in item.config.hook.pytest_runtest_protocol.get_hookimpls()
        if each.function.__module__.partition(".")[0] in _RERUNNING
    ]
    # pytest drops a test's request once it has run, and a hook may read it before pytest makes another.
    if getattr(item, "_request", None) is False:
        item._initrequest()  # type: ignore[attr-defined]
    # With no next item every fixture is torn down, so none carries a result over to another mutant.
    manager.subset_hook_caller("pytest_runtest_protocol", left_out)(item=item, nextitem=None)
