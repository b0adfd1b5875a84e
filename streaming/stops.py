"""Stop strings in text that arrives in pieces."""

from collections.abc import Container, Sequence


class StopMatcher:
    """Passes text through until a stop string, holding back what could be the start of one."""

    def __init__(self, stops: Sequence[str], kept: Container[str] = ()) -> None:
        """The stops that are also in `kept` stay in the text."""
        self._stops = [stop for stop in stops if stop]
        self._kept = kept
        self._held = ""
        self.stopped = False
        self.matched: str | None = None

    def feed(self, piece: str, may_stop: bool = True) -> str:
        """The text that is now certain to come before any stop string.

        Without `may_stop`, a string that ends in this piece is passed over. One may still begin.
        """
        if self.stopped:
            return ""
        text, old = self._held + piece, len(self._held)
        # The match that ends first wins, so the result does not depend on where pieces split.
        matches = [
            (at + len(stop), at)
            for stop in self._stops
            if may_stop and (at := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if matches:
            self.stopped, self._held, (end, start) = True, "", min(matches)
            self.matched = text[start:end]
            return text[: end if self.matched in self._kept else start]
        cut = min((partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Release a near miss at the end of the stream."""
        held, self._held = self._held, ""
        return held


def partial_match(text: str, marker: str) -> int:
    """Where the longest end of `text` that starts `marker` begins, or `len(text)`."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)
