"""Stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Container, Sequence


class StopMatcher:
    """Passes text through until a stop string, holding back what could be the start of one.

    The work is in proportion to the new text, however much is held back: each character is tested
    once as the end of a stop string, and is ruled out once as the start of one.
    """

    def __init__(self, stops: Sequence[str], kept: Container[str] = ()) -> None:
        """The stops that are also in `kept` stay in the text."""
        self._stops = tuple(sorted(stop for stop in stops if stop))
        self._kept = kept
        self._held = ""
        self.matched: str | None = None

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def feed(self, piece: str, may_stop: bool = True) -> str:
        """Return the text that is now certain to come before any stop string.

        Without `may_stop`, a string that ends in this piece is passed over. One may still begin.
        """
        if not self._stops:
            return piece
        if self.stopped:
            return ""
        text = self._held + piece
        if may_stop:
            # The match that ends first wins, so the result does not depend on where pieces split.
            for end in range(len(self._held) + 1, len(text) + 1):
                if text.endswith(self._stops, 0, end):
                    return self._stop_at(text[:end])
        start = 0
        while not self._starts_a_stop(text[start:]):
            start += 1
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """Release a near miss at the end of the stream."""
        held, self._held = self._held, ""
        return held

    def _stop_at(self, text: str) -> str:
        """Record the longest stop string that ends the text, and return what is left to show."""
        matched = max(filter(text.endswith, self._stops), key=len)
        self.matched = matched
        self._held = ""
        return text if matched in self._kept else text.removesuffix(matched)

    def _starts_a_stop(self, text: str) -> bool:
        # In sorted order, the strings that start with a text come directly after it.
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
