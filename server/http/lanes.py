"""Requests are prepared off the event loop, in one of three thread pools.

To prepare a request is to parse its body, render the chat template, tokenize, and compile its
grammars. Requests that are slow to prepare, because of a large body or of many grammars, take
turns on a single thread. They then cost one peak of memory, and delay no quick request. A request
with new images waits for a vision tower, which can take many seconds, so it has a lane of its own.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

ResultT = TypeVar("ResultT")

_QUICK_LANE_THREADS = 4
_QUICK_LANE_SECONDS = 0.15  # A request with more estimated work than this moves to the slow lane.
_IMAGE_LANE_THREADS = 2
_THREAD_NAME = "tokenwell-intake"


class _OverBudgetError(Exception):
    """Preparing this request takes more work than the quick lane allows."""


class _HasNewImageError(Exception):
    """Preparing this request must wait for an image to be fetched or encoded."""


class WorkBudget:
    """A budget holds the seconds of work that a request may still do in its lane.

    It is charged with estimates and not with measured times, so that the load on the server does
    not affect which lane a request takes.
    """

    def __init__(self, seconds: float = math.inf, *, covers_images: bool = False) -> None:
        self._seconds_left = seconds
        self._covers_images = covers_images

    def charge_for_image(self) -> None:
        if not self._covers_images:
            raise _HasNewImageError

    def charge(self, seconds: float) -> None:
        """Count work that is about to be done, and raise if the budget does not cover it."""
        self._seconds_left -= seconds
        if self._seconds_left < 0:
            raise _OverBudgetError


class PreparationLanes:
    """The lanes are the thread pools that all requests share."""

    def __init__(self) -> None:
        self.quick = ThreadPoolExecutor(_QUICK_LANE_THREADS, _THREAD_NAME)
        self.slow = ThreadPoolExecutor(1, _THREAD_NAME)
        self.images = ThreadPoolExecutor(_IMAGE_LANE_THREADS, _THREAD_NAME)

    async def run(self, work: Callable[[WorkBudget], ResultT], *, is_slow: bool) -> ResultT:
        """Run `work` in the quickest lane. If it exceeds its budget, run it again in another.

        A later attempt finds the grammars that an earlier one compiled in the cache.
        """
        run_in = asyncio.get_running_loop().run_in_executor
        with contextlib.suppress(_HasNewImageError):
            if not is_slow:
                with contextlib.suppress(_OverBudgetError):
                    return await run_in(self.quick, work, WorkBudget(_QUICK_LANE_SECONDS))
            return await run_in(self.slow, work, WorkBudget())
        return await run_in(self.images, work, WorkBudget(covers_images=True))
