"""The environment variables that configure Triton in every worker."""

import os
from pathlib import Path


def compile_cache() -> Path:
    """The folder in which workers share compiled kernels."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRITON_CACHE_DIR") or home / "kernelmut" / "triton")


def triton_settings(*, interpret: bool) -> dict[str, str]:
    """The variables for a fork server. Triton decides at import whether it interprets."""
    return {
        "TRITON_INTERPRET": str(int(interpret)),
        "TRITON_CACHE_DIR": str(compile_cache()),
        # Equal code has equal binaries only without line numbers.
        "TRITON_DISABLE_LINE_INFO": "1",
        "TRITON_STORE_BINARY_ONLY": "1",
    }
