"""Who holds which page of the KV cache, and which pages can be found by their content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def page_key(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a page, or the start of one, by all the tokens up to there."""
    return hashlib.blake2b(previous + array("q", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """Reference-counted pages.

    A page that nobody holds is blank, or idle: still findable by its key until it is evicted,
    least recently used first. Blank pages are reused before untouched ones, so that memory the
    operating system has not yet had to provide stays that way.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._touched = 0
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._keys_of: dict[int, list[bytes]] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle) + self.size - self._touched

    def holders(self, page: int) -> int:
        return self._holders.get(page, 0)

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def allocate(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self.size:
            page = self._touched
            self._touched += 1
        else:
            page, _ = self._idle.popitem(last=False)
            for key in self._keys_of.pop(page):
                del self._page_of[key]
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._holders[page] = self.holders(page) + 1

    def publish(self, page: int, key: bytes) -> None:
        """Make a page findable, unless its twin already is. It may have a key for each length."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._keys_of.setdefault(page, []).append(key)

    def release(self, pages: Sequence[int]) -> None:
        # Last page first: a page is no use once the one before it has been evicted.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if page in self._keys_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
