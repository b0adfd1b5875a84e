"""A request's stop strings, applied to a chat's answer and not to its reasoning or tool calls.

The engine and the protocol each run an `AnswerStops` over the same text. The engine's ends the
sequence, and the protocol's cuts the answer.
"""

from collections.abc import Callable, Container, Sequence

from streaming.stops import StopMatcher
from worker.tool_calls.deltas import Delta, Parser
from worker.tool_calls.format import ReplyFormat


def names_a_tag(stop: str, style: ReplyFormat) -> bool:
    """True if a stop string, such as `</think>`, is aimed at the markup that an answer lacks."""
    return any(tag in stop for tag in style.tags)


class AnswerStops:
    """Wraps a reply parser, and ends its output where the content meets a stop string."""

    def __init__(
        self,
        new_parser: Callable[[], Parser],
        stops: Sequence[str],
        kept: Container[str],
        min_tokens: int,
    ) -> None:
        """The stops that are also in `kept` stay in the content."""
        self._parser = new_parser()
        self._matcher = StopMatcher(stops, kept)
        self._min_tokens = min_tokens
        self._tokens = 0

    @property
    def matched(self) -> str | None:
        return self._matcher.matched

    def feed(self, text: str) -> list[Delta]:
        """Take the text of one token."""
        self._tokens += 1
        return self._before_stop(self._parser.feed(text))

    def finish(self, cut: bool = False) -> list[Delta]:
        return self._before_stop(self._parser.finish(cut)) + self._near_miss()

    def _before_stop(self, pieces: list[Delta]) -> list[Delta]:
        passed: list[Delta] = []
        for piece in pieces:
            if self._matcher.stopped:
                break
            if type(piece) is not str:  # reasoning and arguments are subclasses
                passed += [*self._near_miss(), piece]
            elif content := self._matcher.feed(piece, self._tokens > self._min_tokens):
                passed.append(content)
        return passed

    def _near_miss(self) -> list[Delta]:
        held = self._matcher.flush()
        return [held] if held else []
