"""Let a user's file import the files beside it, without mixing up the folders that one worker serves."""

import contextlib
import sys
import types
from pathlib import Path

_on_path: list[Path] = []
"""The folder that was last put on `sys.path`, if any."""


def import_from(folder: Path) -> None:
    """Let code import from this folder.

    The previous folder's modules are forgotten, since names may clash.
    """
    if folder not in _on_path:
        forget_neighbours()
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _on_path[:] = [folder]


def forget_neighbours() -> None:
    """Remove the last folder from the import path, and unload its modules."""
    while _on_path:
        last = _on_path.pop()
        with contextlib.suppress(ValueError):
            sys.path.remove(str(last))
        for name, module in list(sys.modules.items()):
            package = name.partition(".")[0]
            own = f"{last}/{package}"
            file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
            # The folder may be a clone of this project.
            if package != "kernelmut" and str(file).startswith((f"{own}.py", f"{own}/")):
                del sys.modules[name]
