"""The attribute changes that make an already imported kernel run different source code."""

import collections
import inspect
import re
import textwrap
from typing import Any

from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

Assignment = tuple[object, str, object]
"""An attribute change, as `(object, attribute name, new value)`."""


def with_current_source(kernel: Any) -> Assignment | None:
    """The assignment that makes a kernel run its current source in `linecache`. None if there is none."""
    if isinstance(kernel, InterpretedFunction):
        rewritten = kernel.rewriter.rewrite_ast()
        return kernel, "rewrite", lambda: rewritten
    text = textwrap.dedent(inspect.getsource(kernel.fn))
    definition = re.search(r"^def\s", text, re.MULTILINE)
    if not definition or not hasattr(kernel, "_src") or not hasattr(kernel, "device_caches"):
        return None
    return kernel, "_src", text[definition.start() :]


def with_empty_caches(kernel: Any) -> list[Assignment]:
    """The assignments that clear a kernel's cached binaries, and its hash of the code that it calls."""
    if not isinstance(kernel, JITFunction):
        return []
    caches: Any = collections.defaultdict(kernel.create_binder)
    return [(kernel, "hash", None), (kernel, "used_global_vals", {}), (kernel, "device_caches", caches)]
