"""Treat a request to terminate as Ctrl-C, so that results are saved and temporary folders removed."""

import contextlib
import signal
from collections.abc import Iterator

# Windows has no SIGHUP.
TERMINATIONS = tuple(number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP"))


@contextlib.contextmanager
def interrupted_by_termination() -> Iterator[None]:
    """Within this block, the first SIGTERM or SIGHUP raises `KeyboardInterrupt`.

    A signal that is already handled or ignored, as under `nohup`, is left alone.
    """
    numbers = [number for number in TERMINATIONS if signal.getsignal(number) == signal.SIG_DFL]
    is_first = True

    def interrupt(*_: object) -> None:
        # `timeout` signals its command and then the whole group. The second signal must not stop the
        # clean-up.
        nonlocal is_first
        if is_first:
            is_first = False
            raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
