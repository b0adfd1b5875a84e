"""This package has the token events, and the queue that carries them from engine to reader."""

from streaming.events import TokenEvent, TokenScore, Usage
from streaming.streamer import TokenStreamer

__all__ = ["TokenEvent", "TokenScore", "TokenStreamer", "Usage"]
