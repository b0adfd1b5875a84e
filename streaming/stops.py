"""Stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Passes text through until a stop string, holding back what could be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.stopped = False

    def feed(self, piece: str) -> str:
        """The text that is now certain to come before any stop string."""
        if self.stopped:
            return ""
        text = self._held + piece
        # The match that ends first wins, so the result does not depend on where pieces split.
        matches = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if matches:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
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
