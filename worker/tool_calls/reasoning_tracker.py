"""This module follows a reply's reasoning in the bytes of its tokens, for use by constraints."""

from worker.tool_calls.format import ReasoningFormat

_WINDOW_BYTES = 256  # This is enough for any marker and the whitespace before it.
_REPLACEMENT_CHARACTER = "\ufffd"


class ReasoningTracker:
    """A tracker knows whether the reply so far ends inside its reasoning."""

    def __init__(self, reasoning: ReasoningFormat, opened: bool, may_open: bool) -> None:
        """Start to track. The prompt has `opened` the reasoning, or the reply `may_open` it."""
        self._open_marker = reasoning.open.strip().encode()
        self._close_marker = reasoning.close.strip().encode()
        self._may_open = may_open and not opened
        self._recent = b""
        self.in_reasoning = opened

    def feed(self, token: bytes) -> None:
        if not self.in_reasoning and not self._may_open:
            return
        recent = self._recent + token
        if self._may_open:
            # Reasoning can open only at the very start of the reply.
            recent = recent.lstrip()
            self.in_reasoning = recent.startswith(self._open_marker)
            self._may_open = not self.in_reasoning and self._open_marker.startswith(recent)
            recent = recent.removeprefix(self._open_marker)
        if self._close_marker in recent:
            self.in_reasoning = False
        self._recent = recent[-_WINDOW_BYTES:]

    @property
    def at_clean_break(self) -> bool:
        """True unless the reasoning so far ends inside a character or inside its closing marker."""
        if self._recent.decode(errors="replace").endswith(_REPLACEMENT_CHARACTER):
            return False
        for length in range(1, len(self._close_marker)):
            if self._recent.endswith(self._close_marker[:length]):
                return False
        return True
