"""Put one prompt to an OpenAI-compatible endpoint. The key goes into one header and nowhere else."""

import email.utils
import http.client
import json
import math
import os
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from datetime import UTC
from typing import Any, NamedTuple

from kernelmut.errors import IncompleteError, InputError
from kernelmut.workflows.ladder.completions import Reply, read_completion

KEY_VARIABLE = "KERNELMUT_API_KEY"
"""The environment variable that holds the API key.

Providers' own variables are not read, since their keys would be sent to whatever endpoint is named.
"""

_PATH = "/chat/completions"
_MOST_BYTES = 2**22
_QUOTED_CHARACTERS = 200
_PASSING_STATUSES = (408, 429)
_LONGEST_TIMEOUT = 86_400
_MOST_RETRIES = 5


class _Response(NamedTuple):
    status: int
    text: str
    retry_after: float | None
    """How many seconds the server asks us to wait before trying again."""

    @property
    def is_busy(self) -> bool:
        return self.status in _PASSING_STATUSES or self.status >= 500


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Refuses redirects, which would carry the key to a host that the user did not name."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


class Endpoint:
    """An OpenAI-compatible chat endpoint, with its model and request settings."""

    def __init__(
        self, url: str, model: str, parameters: Mapping[str, Any], *, structured: bool, timeout: float
    ) -> None:
        self._url, self._name = _completions_url(url)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds characters that no key has")
        if reserved := parameters.keys() & {"model", "messages", "stream"}:
            raise InputError(f"'{min(reserved)}' is not a parameter that can be set")
        if not 0 < timeout <= _LONGEST_TIMEOUT:
            raise InputError(f"the timeout must be above 0 and at most {_LONGEST_TIMEOUT} s, not {timeout:g}")
        self._model, self._parameters, self._timeout = model, parameters, timeout
        self._structured = structured
        self.settings = {**parameters, **({"response_format": "json_schema"} if structured else {})}
        """The request's settings, which are saved beside each answer."""

    def ask(self, prompt: str, schema: Mapping[str, Any], deadline: float = math.inf) -> Reply:
        """Send one prompt. If answers are to be structured, the server is asked to enforce `schema`.

        Waits for a busy server end by `deadline`, which is a value of `time.monotonic`.
        """
        body = {"model": self._model, "messages": [{"role": "user", "content": prompt}], **self._parameters}
        if self._structured:
            held_to = {"name": "inputs", "strict": True, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": held_to}
        status, text, wait = response = self._post_with_retries(json.dumps(body).encode(), deadline)
        if response.is_busy:
            when = "" if wait is None else f"; it asks for a wait of {wait:.0f} s"
            raise IncompleteError(
                f"{self._name} cannot answer now (HTTP {status}{when}): {self._quote(text)}"
            )
        if status >= 300:
            hint = f"; the key is read from {KEY_VARIABLE}" if status in (401, 403) else ""
            hint = "; redirects are not followed" if status < 400 else hint
            raise InputError(f"{self._name} refused the request (HTTP {status}{hint}): {self._quote(text)}")
        try:
            reply = read_completion(text)
        except ValueError:
            raise InputError(f"{self._name} did not send a chat completion: {self._quote(text)}") from None
        if reply is None:
            raise IncompleteError(f"{self._name} failed while answering: {self._quote(text)}")
        return Reply(self._hide_key(reply.text), reply.finish_reason and self._hide_key(reply.finish_reason))

    def _post_with_retries(self, body: bytes, deadline: float) -> _Response:
        """Post a request, and retry if a busy server's `Retry-After` falls within the timeout."""
        deadline = min(deadline, time.monotonic() + self._timeout)
        response = self._post(body)
        for _ in range(_MOST_RETRIES):
            wait = response.retry_after
            if not response.is_busy or wait is None or time.monotonic() + wait > deadline:
                break
            time.sleep(wait)
            response = self._post(body)
        return response

    def _post(self, body: bytes) -> _Response:
        headers = {"Content-Type": "application/json", "User-Agent": "kernelmut"}
        headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
        request = urllib.request.Request(self._url, body, headers)
        deadline = time.monotonic() + self._timeout
        try:
            try:
                response = urllib.request.build_opener(_NoRedirects).open(request, timeout=self._timeout)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                received = b""
                while piece := response.read1(2**16):
                    received += piece
                    if len(received) > _MOST_BYTES:
                        raise InputError(f"{self._name} sent more than {_MOST_BYTES // 2**20} MiB")
                    if time.monotonic() > deadline:
                        raise TimeoutError
                if response.length:
                    raise http.client.IncompleteRead(received, response.length)
                wait = _seconds_to_wait(response.headers.get("Retry-After", ""))
                return _Response(response.status, received.decode(errors="replace"), wait)
        except (OSError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            if isinstance(cause, TimeoutError):
                raise IncompleteError(f"{self._name} gave no answer within {self._timeout:g} s") from None
            raise IncompleteError(f"no answer from {self._name}: {self._quote(str(cause))}") from None

    def _hide_key(self, text: str) -> str:
        """A server's text with the API key masked.

        A short dummy key such as `1` is left alone, since it is no secret and occurs in text by chance.
        """
        return text.replace(self._key if len(self._key) >= 8 else "[key]", "[key]")

    def _quote(self, text: str) -> str:
        return " ".join(self._hide_key(text).split())[:_QUOTED_CHARACTERS] or "nothing"


def _seconds_to_wait(retry_after: str) -> float | None:
    """Parse a `Retry-After` header, a number of seconds or an HTTP date. None if it is neither."""
    try:
        if retry_after.strip().replace(".", "", 1).isdecimal():
            return float(retry_after)
        date = email.utils.parsedate_to_datetime(retry_after)
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None


def _completions_url(url: str) -> tuple[str, str]:
    """The URL to post to, and the same URL for error messages.

    The second has no query string, since that may hold a secret.
    """
    try:
        parts = urllib.parse.urlsplit(url)
        usable = (
            parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
        )
    except ValueError:
        usable = False
    if not usable or not (url.isascii() and url.isprintable()) or " " in url:
        raise InputError("an endpoint is the base URL of an API, such as http://localhost:8080/v1")
    if "@" in parts.netloc:
        raise InputError(f"an endpoint's URL holds no credentials: put the key in {KEY_VARIABLE}")
    parts = parts._replace(path=parts.path.rstrip("/").removesuffix(_PATH) + _PATH, fragment="")
    return parts.geturl(), parts._replace(query="").geturl()
