"""Keep generated files from overwriting the user's. A generated file is known by the mark at its start."""

from pathlib import Path

from kernelmut.errors import InputError


def may_overwrite(path: Path, mark: str) -> bool:
    """Whether a path is absent, empty, or a file that starts with our mark. A link is never overwritten."""
    try:
        if path.is_symlink():
            return False
        return not path.stat().st_size or path.read_bytes().startswith(mark.encode().strip())
    except FileNotFoundError:
        return True
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
