"""The manual's pages, read as a browser and as a shell would."""

import functools
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from fixtures.runs import WARM
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
DOCS = sorted(ROOT.glob("docs/*.md"))
WALK_THROUGHS = sorted(ROOT.glob("examples/*/README.md"))
PAGES = [
    README,
    ROOT / "CONTRIBUTING.md",
    *DOCS,
    *WALK_THROUGHS,
    *sorted(ROOT.glob("benchmarks/**/README.md")),
]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@functools.cache
def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def links(page):
    """Those within the repository, as a path and an anchor."""
    addresses = [token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)]
    parts = [each.partition("#") for each in addresses if each and "://" not in each]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    """As GitHub makes them."""
    every = tokens(page)
    headings = [every[at + 1].content for at, token in enumerate(every) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def blocks(page, *languages):
    """An indented block has the language ''."""
    code = [token for token in tokens(page) if token.type in ("fence", "code_block")]
    return [token.content for token in code if token.info in languages]


def shell_lines(page):
    lines = "".join(blocks(page, "sh", "console", "")).replace("\\\n", " ").splitlines()
    return [re.sub(r"^\$ |\s+# .*", "", line) for line in lines]


def commands(page):
    return [line for line in shell_lines(page) if line.startswith("kernelmut ")]


def spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def shell(line, folder):
    """Runs it with this checkout and this interpreter, and gives its output."""
    entries = {"kernelmut": shlex.join(WARM), "pytest": "-m pytest"}
    programs = "".join(f'{name}() {{ "$PYTHON" {entry} "$@"; }}\n' for name, entry in entries.items())
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # A machine with a GPU takes the interpreter too.
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        ["bash", "-c", programs + line], cwd=folder, env=environment, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, f"{line}\n{done.stdout[-2000:]}{done.stderr[-2000:]}"
    return done.stdout
