"""A request's stop strings apply to a chat's answer, and not to its reasoning or tool calls.

The engine and the protocol each run an `AnswerStops` over the same text. The engine's ends the
sequence, and the protocol's truncates the answer.
"""

from collections.abc import Callable, Container, Sequence

from streaming.stops import StopMatcher
from worker.tool_calls.deltas import Delta, Parser
from worker.tool_calls.format import ReplyFormat


def targets_markup(stop: str, reply_format: ReplyFormat) -> bool:
    """Return True if a stop string holds a tag, such as `</think>`, that the answer never shows."""
    return any(tag in stop for tag in reply_format.tags)


class AnswerStops:
    """This wraps a reply parser, and ends its output where the content meets a stop string."""

    def __init__(
        self,
        new_parser: Callable[[], Parser],
        stops: Sequence[str],
        kept: Container[str],
        min_tokens: int,
    ) -> None:
        """Start a parser. The stop strings that are also in `kept` stay in the content."""
        self._parser = new_parser()
        self._matcher = StopMatcher(stops, kept)
        self._min_tokens = min_tokens
        self._token_count = 0

    @property
    def matched(self) -> str | None:
        """This is the stop string that ended the answer, if one has."""
        return self._matcher.matched

    def feed(self, text: str) -> list[Delta]:
        """Take the text of one token, and return the deltas that it settles."""
        self._token_count += 1
        return self._truncate_at_stop(self._parser.feed(text))

    def finish(self, hit_token_limit: bool = False) -> list[Delta]:
        return (
            self._truncate_at_stop(self._parser.finish(hit_token_limit))
            + self._flush_partial_match()
        )

    def _truncate_at_stop(self, deltas: list[Delta]) -> list[Delta]:
        may_stop = self._token_count > self._min_tokens
        passed: list[Delta] = []
        for delta in deltas:
            if self._matcher.stopped:
                break
            # Reasoning and arguments are subclasses of str, so isinstance would not do.
            if type(delta) is not str:
                passed += self._flush_partial_match()
                passed.append(delta)
            elif content := self._matcher.feed(delta, may_stop):
                passed.append(content)
        return passed

    def _flush_partial_match(self) -> list[Delta]:
        """Return the content that was held back because it could have started a stop string."""
        held = self._matcher.flush()
        return [held] if held else []
