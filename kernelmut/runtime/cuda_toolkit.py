"""Find the CUDA toolkit that builds extensions, and the folder in which the builds are kept."""

import functools
import importlib.util
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from kernelmut.runtime.triton_settings import cache_home

HOST_COMPILER = "g++"
_PARTS = ("bin/nvcc", "include/cuda_runtime.h", "include/crt/host_config.h")


class Toolkit(NamedTuple):
    """A CUDA toolkit, with the folders of any others, which may have libraries that it lacks."""

    nvcc: Path
    includes: list[Path]
    libraries: list[Path]


def build_cache() -> Path:
    """The folder in which workers share built extensions."""
    return cache_home() / "cuda"


@functools.cache
def find_toolkit() -> Toolkit | None:
    """The toolkit that `CUDA_HOME` names, or else PyPI's, or else the system's."""
    package, nvcc = importlib.util.find_spec("nvidia"), shutil.which("nvcc")
    homes = [
        *map(Path, filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))),
        *(
            home
            for folder in (package and package.submodule_search_locations) or ()
            for home in sorted(Path(folder).glob("cu[0-9][0-9]"), reverse=True)
        ),
        *([Path(nvcc).resolve().parents[1]] if nvcc else []),
        Path("/usr/local/cuda"),
    ]
    whole = next((home for home in homes if all((home / part).is_file() for part in _PARTS)), None)
    if whole is None:
        return None

    def folders(*names: str) -> list[Path]:
        found = ((home / name).resolve() for home in (whole, *homes) for name in names)
        # Naming one of the compiler's own folders again would break the order of its standard headers.
        own = (Path("/usr"), Path("/usr/local"))
        return [each for each in dict.fromkeys(found) if each.is_dir() and each.parent not in own]

    return Toolkit(whole / "bin/nvcc", folders("include", "include/cccl"), folders("lib64", "lib"))


def missing_tools() -> list[str]:
    """What must be installed before CUDA can be built, as one instruction for each missing tool."""
    needs = {
        "a CUDA toolkit with nvcc: install kernelmut[cuda], or set CUDA_HOME": find_toolkit(),
        f"a C++ compiler: install {HOST_COMPILER}": shutil.which(HOST_COMPILER),
    }
    return [need for need, found in needs.items() if not found]
