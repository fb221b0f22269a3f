"""What runs in the suite's interpreter. It may import only pytest, torch, Triton and the standard library.

Of kernelmut it uses a few modules that need no more. It speaks JSON, since the two Pythons may differ.
"""

import signal
from typing import Any

Message = dict[str, Any]

_SENT_BY_OTHERS = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")


def was_killed_from_outside(exit_code: int) -> bool:
    """Whether a user, a scheduler or the out-of-memory killer ended a process. No mutant does that."""
    return any(exit_code == -signal.Signals[name] for name in _SENT_BY_OTHERS)
