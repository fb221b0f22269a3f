"""Keep the suite's other plugins from running a test elsewhere or twice, and from writing its reports."""

import os
from collections.abc import Generator
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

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
    def __init__(self, scratch: Path) -> None:
        os.environ["PYTEST_DEBUG_TEMPROOT"] = str(scratch)
        os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(scratch / "hypothesis")

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, object, None]:
        """Coverage starts here, and first erases the data of the user's last run."""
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

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Among the plugins that want to come first, the last to be registered does."""
        session.config.pluginmanager.register(_RunOnce())


class _RunOnce:
    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        runtestprotocol(item, nextitem=nextitem)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True
