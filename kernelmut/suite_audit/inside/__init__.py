"""What runs in the suite's interpreter. It may import only pytest, torch, Triton and the standard library.

Of kernelmut it uses a few modules that need no more. It speaks JSON, since the two Pythons may differ.
"""

from typing import Any

Message = dict[str, Any]
