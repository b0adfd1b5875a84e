"""A server puts these limits on a request."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class RequestLimits:
    """These limits bound the memory and time that one request may take. The defaults set none."""

    # The server holds at most this many tokens of a reply at once, top logprobs included.
    max_reply_tokens: int | None = None
    # The generated tokens of a streamed reply are not held, so they do not count against that.
    streamed: bool = False
    # This is called between slow steps of preparing the request. It raises if the client has left.
    raise_if_disconnected: Callable[[], None] = lambda: None
    # This is called before slow work, such as compiling a grammar, with the estimated seconds.
    # It may raise to prevent the work.
    reserve_seconds: Callable[[float], None] = lambda seconds: None
    # This is called before an image is fetched or encoded, and may raise to prevent that too.
    reserve_image: Callable[[], None] = lambda: None
