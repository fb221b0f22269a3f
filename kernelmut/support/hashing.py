"""Content hashes. Stored ids and keys come from here, so the encoding must never change."""

import hashlib
import json

_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False)


def digest(*parts: object) -> str:
    """A hexadecimal hash of JSON-like values."""
    return hashlib.sha256(_ENCODER.encode(parts).encode()).hexdigest()


def key(*parts: object) -> int:
    """The start of `digest` as a non-negative 60-bit integer, which any Parquet reader can join on."""
    return int(digest(*parts)[:15], 16)
