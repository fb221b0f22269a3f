"""Open a report in headless Chromium, as a file and with no network."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")


def find_browser() -> str | None:
    """None unless its driver is on the PATH too, which Selenium would otherwise try to download."""
    return next(filter(None, map(shutil.which, _BROWSERS)), None) if shutil.which("chromedriver") else None


@contextlib.contextmanager
def chromium(width: int = 1200, height: int = 900) -> Iterator[webdriver.Chrome]:
    if not (binary := find_browser()):
        raise SystemExit("This needs Chromium and chromedriver on the PATH.")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    # Chromium will not start its sandbox as root.
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for flag in (
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-dev-shm-usage",
        *_QUIET,
        *as_root,
    ):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        resize(browser, width, height)
        yield browser


def resize(browser: webdriver.Chrome, width: int, height: int) -> None:
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def open_report(browser: webdriver.Chrome, page: Path) -> float:
    """The seconds from the start of navigation until the script had run and its work was painted."""
    browser.get(page.resolve().as_uri())
    ready = WebDriverWait(browser, 60, 0.1).until(
        lambda _: browser.execute_script("return document.body.dataset.readyAfter")
    )
    return int(ready) / 1000
