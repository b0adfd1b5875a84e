"""What a chat reply is split into as it streams: content, reasoning and tool calls."""

from dataclasses import dataclass
from typing import Protocol


class Reasoning(str):
    __slots__ = ()


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON text


Piece = str | Reasoning | Call


class Parser(Protocol):
    def feed(self, text: str) -> list[Piece]: ...

    def finish(self) -> list[Piece]: ...


class PlainText:
    def feed(self, text: str) -> list[Piece]:
        return [text] if text else []

    def finish(self) -> list[Piece]:
        return []


def token_name(raw: bytes) -> str:
    """A token as text; part of a character is spelt in bytes, so that no two look alike."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
