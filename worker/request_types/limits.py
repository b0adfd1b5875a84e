"""A server adds these limits to a request."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class RequestLimits:
    """What a server adds to an order."""

    reply_tokens: int | None = None  # the most that it will hold at once, alternatives included
    streamed: bool = False
    proceed: Callable[[], None] = lambda: None  # raises if the client has left
    # Told the estimated seconds of each slow piece of work beforehand. It may raise to prevent it.
    charge: Callable[[float], None] = lambda seconds: None
