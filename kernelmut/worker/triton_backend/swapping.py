"""The attributes to change so that a live kernel runs other source."""

import collections
import inspect
import re
import textwrap
from typing import Any

from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

Assignment = tuple[object, str, object]
"""An object, the name of one of its attributes, and a value for that."""


def with_current_source(kernel: Any) -> Assignment | None:
    """What makes a kernel run the source that `linecache` now has for it. None if that cannot be done."""
    if isinstance(kernel, InterpretedFunction):
        rewritten = kernel.rewriter.rewrite_ast()
        return kernel, "rewrite", lambda: rewritten
    text = textwrap.dedent(inspect.getsource(kernel.fn))
    definition = re.search(r"^def\s", text, re.MULTILINE)
    if not definition or not hasattr(kernel, "_src") or not hasattr(kernel, "device_caches"):
        return None
    return kernel, "_src", text[definition.start() :]


def with_empty_caches(kernel: Any) -> list[Assignment]:
    """What makes a kernel forget its binaries, and the hash of the functions that it calls."""
    if not isinstance(kernel, JITFunction):
        return []
    caches: Any = collections.defaultdict(kernel.create_binder)
    return [(kernel, "hash", None), (kernel, "used_global_vals", {}), (kernel, "device_caches", caches)]
