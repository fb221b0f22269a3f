"""Watch the addresses that interpreted kernels load from."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder


@contextlib.contextmanager
def before_interpreted_loads(callback: Callable[[np.ndarray], None]) -> Iterator[None]:
    """Inside a `with` block, call `callback` with the addresses of each load that its mask lets through.

    Loads through block pointers and tensor descriptors are included.
    """
    real_load = InterpreterBuilder.create_masked_load

    def load(builder: Any, pointers: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
        addresses, is_read = np.broadcast_arrays(pointers.data, mask.data)
        callback(addresses[is_read.astype(bool)].astype(np.int64))
        return real_load(builder, pointers, mask, *args, **kwargs)

    with mock.patch.object(InterpreterBuilder, "create_masked_load", load):
        yield
