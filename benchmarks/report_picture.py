"""Make the README's picture of the census's HTML report: its summary, its tolerance charts and a survivor.

Usage: python -m benchmarks.report_picture [--page FILE]
"""

import argparse
import io
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.browser import chromium, open_report, resize
from kernelmut import api

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "report.png"
WIDTH = 1100
_STAGE = """
for (const section of document.querySelectorAll("#league, #families, #suites, #funnel, footer")) {
    section.hidden = true;
}
for (const section of document.querySelectorAll("section")) section.style.marginTop = "20px";
const files = document.getElementById("files");
files.value = "kernelmut:softmax.py";
files.dispatchEvent(new Event("change"));
document.querySelector(".marked").open = true;
document.getElementById("browser").style.height = "370px";
return Math.ceil(document.getElementById("browser").getBoundingClientRect().bottom) + 8;
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page", type=Path, help="a report of the census that is already written")
    page = parser.parse_args().page
    with tempfile.TemporaryDirectory() as folder, chromium(WIDTH, 2000) as browser:
        if not page:
            api.report(page := Path(folder, "census.html"))
        open_report(browser, page)
        browser.execute_cdp_cmd("Emulation.setScrollbarsHidden", {"hidden": True})
        resize(browser, WIDTH, browser.execute_script(_STAGE))
        picture = Image.open(io.BytesIO(browser.get_screenshot_as_png())).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(PICTURE, optimize=True)
    print(f"Wrote {PICTURE}, {PICTURE.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
