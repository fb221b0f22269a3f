"""Results as strict JSON."""

import dataclasses
import json
import math
import sys
from collections.abc import Mapping


def to_json(result: object, indent: int = 2) -> str:
    """A result as strict JSON text. Infinity becomes the largest double, and NaN becomes null."""
    return json.dumps(_plain(result), indent=indent, allow_nan=False)


def _plain(value: object) -> object:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        # JSON has no infinity. The largest double still exceeds any threshold that it is compared with.
        return None if math.isnan(value) else math.copysign(sys.float_info.max, value)
    return value
