"""What a worker keeps from one candidate to the next."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

_T = TypeVar("_T")


class SizedLruCache:
    """A cache that drops the least recently used values to stay under a number of bytes."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._kept: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(
        self, key: Hashable, make: Callable[[], _T], size: Callable[[_T], int], *, fresh: bool = False
    ) -> _T:
        if key in self._kept:
            found, old = self._kept.pop(key)
            self._bytes -= old
            made: _T = make() if fresh else found
        else:
            made = make()
        if (own := size(made)) <= self._most_bytes // 2:
            self._kept[key] = made, own
            self._bytes += own
        while self._bytes > self._most_bytes:
            self._bytes -= self._kept.popitem(last=False)[1][1]
        return made

    def clear(self) -> None:
        self._kept.clear()
        self._bytes = 0
