"""The page pool counts references to the KV cache's pages, and finds pages by their content.

A page is what vLLM calls a block.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Sequence

PAGE_SIZE = 16  # tokens


def pages_for(tokens: int) -> int:
    """Return the number of pages that hold this many tokens."""
    return (tokens + PAGE_SIZE - 1) // PAGE_SIZE


def hash_page(parent_hash: bytes, tokens: Sequence[int]) -> bytes:
    """Hash a page's tokens together with its parent's hash, and so with the whole prefix."""
    return hashlib.blake2b(parent_hash + array("q", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """The pool hands out reference-counted pages.

    A page with no references is in one of three states:

    - A cached page can still be found by its key. Cached pages are evicted only when no other page
      is free, least recently used first.
    - A blank page has been used, but has no key.
    - An untouched page has never been used. Blank pages are handed out before these, so that the
      operating system provides no more memory than is needed.
    """

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._ref_counts: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # The least recently used is first.
        self._blank: list[int] = []
        self._first_untouched = 0
        self._page_by_key: dict[Hashable, int] = {}
        self._keys_by_page: dict[int, list[Hashable]] = {}

    @property
    def num_used(self) -> int:
        return len(self._ref_counts)

    @property
    def num_free(self) -> int:
        """Return how many pages can be allocated, counting those that would be evicted."""
        num_untouched = self.num_pages - self._first_untouched
        return len(self._blank) + len(self._cached) + num_untouched

    def ref_count(self, page: int) -> int:
        return self._ref_counts.get(page, 0)

    def find(self, key: Hashable) -> int | None:
        """Return the page that was published under this key, unless it has been evicted."""
        return self._page_by_key.get(key)

    def allocate(self) -> int:
        """Return a page with one reference. The caller has checked `num_free`."""
        if self._blank:
            page = self._blank.pop()
        elif self._first_untouched < self.num_pages:
            page = self._first_untouched
            self._first_untouched += 1
        else:
            page = self._evict()
        self._ref_counts[page] = 1
        return page

    def share(self, page: int) -> None:
        """Add a reference to a page that `find` returned."""
        self._cached.pop(page, None)
        self._ref_counts[page] = self.ref_count(page) + 1

    def publish(self, page: int, key: Hashable) -> None:
        """Let a page be found by this key, unless another page already has the key.

        A page that was published while partly filled gets a further key when it grows.
        """
        if key not in self._page_by_key:
            self._page_by_key[key] = page
            self._keys_by_page.setdefault(page, []).append(key)

    def release(self, page: int) -> None:
        """Drop a reference to a page."""
        self._ref_counts[page] -= 1
        if self._ref_counts[page] > 0:
            return
        del self._ref_counts[page]
        if page in self._keys_by_page:
            self._cached[page] = None
        else:
            self._blank.append(page)

    def _evict(self) -> int:
        page, _ = self._cached.popitem(last=False)
        for key in self._keys_by_page.pop(page):
            del self._page_by_key[key]
        return page
