"""Requests are prepared off the event loop, in a quick or a slow thread pool.

To prepare a request is to parse its body, render the chat template, tokenize, and compile its
grammars. Requests that are slow to prepare, because of a large body or of many grammars, take
turns on a single thread. They then cost one peak of memory, and delay no quick request.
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
_THREAD_NAME = "tokenwell-intake"


class _OverBudgetError(Exception):
    """Preparing this request takes more work than the quick lane allows."""


class WorkBudget:
    """A budget holds the seconds of work that a request may still do in its lane.

    It is charged with estimates and not with measured times, so that the load on the server does
    not affect which lane a request takes.
    """

    def __init__(self, seconds: float = math.inf) -> None:
        self._seconds_left = seconds

    def charge(self, seconds: float) -> None:
        """Count work that is about to be done, and raise if the budget does not cover it."""
        self._seconds_left -= seconds
        if self._seconds_left < 0:
            raise _OverBudgetError


class PreparationLanes:
    """The lanes are the two thread pools that all requests share."""

    def __init__(self) -> None:
        self.quick = ThreadPoolExecutor(_QUICK_LANE_THREADS, _THREAD_NAME)
        self.slow = ThreadPoolExecutor(1, _THREAD_NAME)

    async def run(self, work: Callable[[WorkBudget], ResultT]) -> ResultT:
        """Run `work` in the quick lane. If it exceeds its budget, run it again in the slow lane.

        The second attempt finds the grammars that the first one compiled in the cache.
        """
        loop = asyncio.get_running_loop()
        with contextlib.suppress(_OverBudgetError):
            return await loop.run_in_executor(self.quick, work, WorkBudget(_QUICK_LANE_SECONDS))
        return await self.run_slow(work)

    async def run_slow(self, work: Callable[[WorkBudget], ResultT]) -> ResultT:
        """Run `work` in the slow lane, where the budget is unlimited."""
        return await asyncio.get_running_loop().run_in_executor(self.slow, work, WorkBudget())
