"""This module turns one sequence's tokens into text, and decides when the sequence has finished."""

from functools import cached_property
from typing import NamedTuple

from streaming.detokenizer import Detokenizer
from streaming.events import FinishReason
from streaming.stops import StopMatcher
from worker.engine.request import Decode, EngineRequest, StopFinder
from worker.sampling.constraint import Constraint


class TextUpdate(NamedTuple):
    """This is what one token adds to the output."""

    text: str
    offset: int  # This many characters had been decoded before the token.
    finish_reason: FinishReason | None
    stop_string: str | None


class OutputText:
    """This class detokenizes a sequence's output incrementally, and applies its stop conditions."""

    def __init__(self, request: EngineRequest, decode: Decode) -> None:
        self._request = request
        self._detokenizer = Detokenizer(
            lambda token_ids: decode(token_ids, request.keep_special_tokens),
            request.prompt if request.continues_prompt else (),
        )
        self._stop_matcher = StopMatcher(request.stopping.strings, request.stopping.strings_to_keep)
        self._num_tokens = 0
        self._num_characters = 0
        # The constraint may yet discard the text of these tokens, so it is held back.
        self._held_tokens: list[int] = []

    def append(
        self, token_id: int, was_resampled: bool, constraint: Constraint | None
    ) -> TextUpdate:
        """Take the next token, which the constraint has seen already."""
        self._num_tokens += 1
        offset = self._num_characters
        if was_resampled:
            self._held_tokens.clear()
        is_stop_token = token_id in self._request.stopping.token_ids
        if not is_stop_token:
            self._held_tokens.append(token_id)

        finish_reason: FinishReason | None = None
        if is_stop_token or (constraint is not None and constraint.complete):
            finish_reason = "stop"
        elif self._num_tokens >= self._request.max_tokens:
            finish_reason = "length"

        text = ""
        if finish_reason or constraint is None or not constraint.holds_back_text:
            text = self._release_text(is_last=finish_reason is not None)
            if self._stop_matcher.stopped:
                finish_reason = "stop"
        stop_string = self._find_stop_in_answer(text, finish_reason) or self._stop_matcher.matched
        if stop_string:
            finish_reason = "stop"
        return TextUpdate(text, offset, finish_reason, stop_string)

    def _release_text(self, is_last: bool) -> str:
        """Decode the held tokens, and return the text that cannot be part of a stop string."""
        decoded = "".join(map(self._detokenizer.feed, self._held_tokens))
        self._held_tokens.clear()
        if is_last:
            decoded += self._detokenizer.flush()
        self._num_characters += len(decoded)

        may_stop = self._num_tokens > self._request.stopping.min_tokens
        text = self._stop_matcher.feed(decoded, may_stop=may_stop)
        if is_last and not self._stop_matcher.stopped:
            text += self._stop_matcher.flush()
        return text

    @cached_property
    def _stop_finder(self) -> StopFinder | None:
        new_stop_finder = self._request.new_stop_finder
        return new_stop_finder() if new_stop_finder else None

    def _find_stop_in_answer(self, text: str, finish_reason: FinishReason | None) -> str | None:
        """Return a stop string that has ended a chat's answer. The reply's parser cuts it off."""
        if self._stop_finder is None:
            return None
        self._stop_finder.feed(text)
        if finish_reason:
            self._stop_finder.finish(hit_token_limit=finish_reason == "length")
        return self._stop_finder.matched
