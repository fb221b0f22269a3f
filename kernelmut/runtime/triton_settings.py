"""The environment variables that configure Triton in every worker."""

import os
from pathlib import Path


def cache_home() -> Path:
    """The folder of all that kernelmut compiles."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelmut"


def compile_cache() -> Path:
    """The folder in which workers share compiled Triton kernels."""
    return Path(os.environ.get("TRITON_CACHE_DIR") or cache_home() / "triton")


def triton_settings(*, interpret: bool) -> dict[str, str]:
    """The environment variables for a fork server. They must be set before it imports Triton."""
    return {
        "TRITON_INTERPRET": str(int(interpret)),
        "TRITON_CACHE_DIR": str(compile_cache()),
        # With line numbers embedded, equivalent code on different lines would give different binaries.
        "TRITON_DISABLE_LINE_INFO": "1",
        "TRITON_STORE_BINARY_ONLY": "1",
    }
