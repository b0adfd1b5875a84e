"""Following a reply's thought in the bytes of its tokens, for the constraints that depend on it."""

from worker.tool_calls.format import ReasoningFormat

_RECENT = 256  # bytes, enough for any marker and the space before it


class ReasoningTracker:
    """Knows whether the reply so far ends inside its thought."""

    def __init__(self, thoughts: ReasoningFormat, opened: bool, may_open: bool) -> None:
        """Either the prompt has `opened` a thought, or the reply `may_open` one at its start."""
        self._open = thoughts.open.strip().encode()
        self._close = thoughts.close.strip().encode()
        self._may_open = may_open and not opened
        self._recent = b""
        self.thinking = opened

    def feed(self, token: bytes) -> None:
        if not self.thinking and not self._may_open:
            return
        recent = self._recent + token
        if self._may_open:
            recent = recent.lstrip()
            self.thinking = recent.startswith(self._open)
            self._may_open = not self.thinking and self._open.startswith(recent)
            recent = recent.removeprefix(self._open)
        if self._close in recent:
            self.thinking = False
        self._recent = recent[-_RECENT:]

    @property
    def at_clean_break(self) -> bool:
        """True unless the thought ends inside a character, or inside its own closing marker."""
        if self._recent.decode(errors="replace").endswith("\ufffd"):
            return False
        starts = (self._close[:length] for length in range(1, len(self._close)))
        return not self._recent.endswith(tuple(starts))
