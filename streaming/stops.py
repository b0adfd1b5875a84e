"""This module finds stop strings in text that arrives in chunks."""

from bisect import bisect_left
from collections.abc import Container, Sequence


class StopMatcher:
    """A matcher passes text through until a stop string, and holds back what could start one.

    The work is in proportion to the new text, however much is held back: each character is tested
    once as the end of a stop string, and is ruled out once as the start of one.
    """

    def __init__(self, stops: Sequence[str], kept: Container[str] = ()) -> None:
        """A stop string is removed from the output, unless it is also in `kept`."""
        self._sorted_stops = tuple(sorted(stop for stop in stops if stop))
        self._kept_stops = kept
        self._held_text = ""
        self.matched: str | None = None  # This is the stop string that was found, if any.

    @property
    def stopped(self) -> bool:
        return self.matched is not None

    def feed(self, chunk: str, may_stop: bool = True) -> str:
        """Add a chunk, and return the text that is now certain to come before any stop string.

        If `may_stop` is false, as it is before `min_tokens`, a stop string that ends in this chunk
        is ignored. One that begins here and ends in a later chunk still counts.
        """
        if not self._sorted_stops:
            return chunk
        if self.stopped:
            return ""
        text = self._held_text + chunk
        if may_stop:
            # The match that ends first wins, so the result does not depend on where chunks split.
            for end in range(len(self._held_text) + 1, len(text) + 1):
                if text.endswith(self._sorted_stops, 0, end):
                    return self._record_match(text[:end])
        num_released = 0
        while not self._is_prefix_of_a_stop(text[num_released:]):
            num_released += 1
        self._held_text = text[num_released:]
        return text[:num_released]

    def flush(self) -> str:
        """Return the text that was held back when the stream ended without a stop string."""
        held_text = self._held_text
        self._held_text = ""
        return held_text

    def _record_match(self, text: str) -> str:
        """Record the longest stop string that ends the text, and return what is left to show."""
        matched = max(filter(text.endswith, self._sorted_stops), key=len)
        self.matched = matched
        self._held_text = ""
        if matched in self._kept_stops:
            return text
        return text.removesuffix(matched)

    def _is_prefix_of_a_stop(self, text: str) -> bool:
        # In sorted order, the strings that start with a text come directly after it.
        index = bisect_left(self._sorted_stops, text)
        return index < len(self._sorted_stops) and self._sorted_stops[index].startswith(text)
