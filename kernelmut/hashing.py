"""Content hashes. Stored ids and keys come from here, so the encoding must never change."""

import hashlib
import json


def digest(*parts: object) -> str:
    """A hexadecimal hash of JSON-like values."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def key(*parts: object) -> int:
    """The same hash as a positive 60-bit integer, which any Parquet reader can join on."""
    return int(digest(*parts)[:15], 16)
