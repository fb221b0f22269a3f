"""Read a chat completion, and tell a model's answer from a failure of its server."""

import json
from typing import Any, NamedTuple

SERVER_FAILURES = ("error", "abort", "aborted", "insufficient_system_resource")
"""The values of `finish_reason` that mean the server failed, even if it sent some text first."""


class Reply(NamedTuple):
    """A model's answer, and why it stopped."""

    text: str
    finish_reason: str | None


def read_completion(body: str) -> Reply | None:
    """The model's answer, or None if the server failed. Raises `ValueError` if `body` is no chat completion.

    A refusal, or a reply that ran out of tokens, counts as an answer. A second try would inflate the model's
    score.
    """
    try:
        completion = json.loads(body)
        # A server that has already sent its status of 200 can report a failure only in the body.
        if completion.get("error"):
            return None
        choice = completion["choices"][0]
        reason = choice.get("finish_reason")
        if choice.get("error") or reason in SERVER_FAILURES:
            return None
        text = _text_of(choice["message"].get("content")) or _text_of(choice["message"].get("refusal"))
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("not a chat completion") from error
    return Reply(text, str(reason) if reason else None) if text or reason else None


def _text_of(content: Any) -> str:
    """The text of a message's content, which is a string or a list of parts. Reasoning parts are left out."""
    if isinstance(content, str | None):
        return content or ""
    if not isinstance(content, list):
        raise TypeError("content is neither text nor a list of parts")
    return "".join(part[part["type"]] for part in content if part["type"] in ("text", "refusal"))
