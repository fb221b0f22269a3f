"""The wheel holds the whole product, and works away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
LINKED = ("rules", "substrates", "kill_matrix", "suites")
SHIPPED_SUFFIXES = (".py", ".json", ".toml", ".parquet", ".typed")


def test_a_wheel_built_without_the_links_has_every_file_and_audits(tmp_path):
    tree, site = tmp_path / "tree", tmp_path / "site"
    shutil.copytree(ROOT / "kernelmut", tree / "kernelmut", ignore=shutil.ignore_patterns(*LINKED))
    for name in LINKED:
        shutil.copytree(ROOT / name, tree / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    expected = {
        Path("kernelmut", path.relative_to(tree / "kernelmut" if folder == "kernelmut" else tree)).as_posix()
        for folder in ("kernelmut", *LINKED)
        for path in (tree / folder).rglob("*")
        if path.suffix in SHIPPED_SUFFIXES
    }

    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=tree, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
        archive.extractall(site)

    def from_wheel(*arguments):
        command = [sys.executable, "-m", "kernelmut", *arguments, "--json"]
        environment = os.environ | {"PYTHONPATH": str(site)}
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=environment))

    assert Path(from_wheel("mutate", "relu")[0]["file"]).is_relative_to(site)
    assert from_wheel("audit", "--protocol", "budget-2")["protocols"][0]["detected"] > 1000
