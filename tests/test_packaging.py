"""Every way to install gives the whole product, which works away from the checkout. Nothing is downloaded."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest
from fixtures.runs import FIXTURES, OFFICIAL
from matrices import contents
from packaging.requirements import Requirement

from kernelmut import api
from kernelmut.workflows.doctor import SUPPORTED_TRITON, triton_limits

ROOT = Path(__file__).parent.parent
LINKED = ("rules", "substrates", "kill_matrix", "suites")
FOR_KERNELS = {"torch", "triton", "cuda-bindings"}
NEWCOMERS = ("__init__.py", "inner/__init__.py", "page.html", "assets/plot.min.js", "assets/NOTICE")

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="no git")


def call(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build(kind, tree):
    script = f"import setuptools.build_meta as backend; backend.build_{kind}('dist')"
    call(sys.executable, "-c", script, cwd=tree)
    [built] = (tree / "dist").iterdir()
    return built


def files_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def clone(repository, tree, *settings):
    call("git", "clone", "--quiet", *(f"--config={each}" for each in settings), repository, tree, cwd=ROOT)
    return tree


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """This checkout, with one more package that pyproject.toml has never heard of."""
    tree = tmp_path_factory.mktemp("repository")
    for name in ("kernelmut", *LINKED):
        unwanted = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(ROOT / name, tree / name, symlinks=True, ignore=unwanted)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitattributes"):
        shutil.copy(ROOT / name, tree)
    for name in NEWCOMERS:
        (tree / "kernelmut/newcomer" / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / "kernelmut/newcomer" / name).write_text("\n")
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "core.compression=0")
    for command in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "--message", "All")):
        call(*git, *command, cwd=tree)
    return tree


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    tree = clone(repository, tmp_path_factory.mktemp("clone"))
    (tree / "kernelmut/api/__pycache__").mkdir()
    (tree / "kernelmut/api/__pycache__/stale.pyc").touch()
    return build("wheel", tree)


def install(what, site):
    options = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--no-cache-dir")
    call(sys.executable, "-m", "pip", "install", *options, "--target", site, what, cwd=site.parent)
    return site


def test_the_wheel_has_every_file_of_the_product_and_no_other(repository, wheel):
    tracked = call("git", "ls-files", "kernelmut", *LINKED, cwd=repository).splitlines()
    expected = {f"kernelmut/{name.removeprefix('kernelmut/')}" for name in tracked}
    expected -= {f"kernelmut/{name}" for name in LINKED}
    assert {name for name in files_in(wheel) if ".dist-info/" not in name} == expected


def test_a_clone_on_windows_builds_the_same_wheel(repository, wheel, tmp_path):
    tree = clone(repository, tmp_path, "core.symlinks=false", "core.autocrlf=true")
    assert (tree / "kernelmut/rules").is_file()
    assert files_in(build("wheel", tree)) == files_in(wheel)


def test_the_sdist_has_no_link_and_no_second_census_and_builds_the_same_wheel(repository, wheel, tmp_path):
    with tarfile.open(build("sdist", clone(repository, tmp_path / "clone"))) as archive:
        assert all(member.isfile() or member.isdir() for member in archive)
        assert sum(member.name.endswith("/matrix.json") for member in archive) == 1
        archive.extractall(tmp_path / "sdist", filter="data")
    [tree] = (tmp_path / "sdist").iterdir()
    assert files_in(build("wheel", tree)) == files_in(wheel)


def test_a_wheel_and_a_git_url_install_one_product_that_audits(repository, wheel, tmp_path):
    sites = install(wheel, tmp_path / "wheel"), install(f"git+{repository.as_uri()}", tmp_path / "git")
    from_wheel, from_git = (
        {path.relative_to(site): data for path, data in contents(site / "kernelmut").items()}
        for site in sites
    )
    assert from_wheel == from_git
    shutil.copy(FIXTURES / "scaled_relu.py", tmp_path)

    def installed(site, *words):
        command = (sys.executable, site / "bin/kernelmut", *words, "--json")
        return json.loads(call(*command, cwd=tmp_path, PYTHONPATH=str(site)))

    # The checkout may be installed too, and must not stand in.
    assert Path(installed(sites[0], "mutate", "relu")[0]["file"]).is_relative_to(sites[0])
    assert (
        installed(sites[0], "audit", "-p", "budget-2", "--problem", "L1/23")["protocols"][0]["detected"] > 0
    )
    live = installed(sites[1], "audit", "scaled_relu.py", "-p", OFFICIAL, "--sample", "2", "--device", "cpu")
    assert "interpreter" in live["matrix"]["device"]
    assert live["protocols"][0]["scored"] > 0


def required_on(system, machine):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    where = {"sys_platform": system, "platform_machine": machine}
    requirements = map(Requirement, project["dependencies"])
    return {each.name for each in requirements if not each.marker or each.marker.evaluate(where)}


@pytest.mark.parametrize("platform", ["darwin arm64", "darwin x86_64", "win32 AMD64", "linux ppc64le"])
def test_where_triton_has_no_wheel_pytorch_is_not_installed_either(platform):
    for machine in ("x86_64", "aarch64"):
        assert required_on("linux", machine) - required_on(*platform.split()) == FOR_KERNELS


def test_the_documented_install_without_pytorch_names_every_other_dependency():
    page = (ROOT / "docs/first-run.md").read_text(encoding="utf-8")
    [names] = re.findall(r"^pip install (\w[\w -]*)$", page, re.MULTILINE)
    assert required_on("linux", "x86_64") - set(names.split()) == FOR_KERNELS


def test_doctor_and_the_package_support_the_same_tritons():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    [triton] = (each for each in map(Requirement, project["dependencies"]) if each.name == "triton")
    assert triton.specifier == SUPPORTED_TRITON
    versions = ("3.5.1", "3.6.0+git1a2b", "3.8.0", "3.9.0", "3.10.0rc1")
    untested = [each for each in versions if any("not tested" in limit for limit in triton_limits(each))]
    assert untested == ["3.5.1", "3.10.0rc1"]


def test_doctor_says_whether_the_installed_triton_has_block_pointers():
    import triton.language as tl

    is_removed = "raise NotImplementedError" in inspect.getsource(tl.make_block_ptr)
    assert is_removed == any("no block pointers" in limit for limit in api.doctor().limits)
