"""Token events and the queue that carries them from the engine to a reader."""

from streaming.events import TokenEvent, TokenScore, Usage
from streaming.streamer import TokenStreamer

__all__ = ["TokenEvent", "TokenScore", "TokenStreamer", "Usage"]
