"""This module finds the control tokens with which a chat template ends a reply.

A fine-tune often keeps its base model's EOS token in its files, although it was trained to end a
turn as its template does. Stopping only at that EOS token would let it invent further turns.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol, TypeVar

from worker.inputs.message_transforms import Messages
from worker.tool_calls import probes

ItemT = TypeVar("ItemT")

# This matches a tag such as <|end|>. A template may use one that the tokenizer reads as plain text.
_CONTROL_TAG_PATTERN = r"<\|[^<>|\s]+\|>"
_REASONING_ON = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}


class _Render(Protocol):
    """This renders messages, and returns an empty string if the template refuses them."""

    def __call__(
        self, messages: Messages, /, *, add_generation_prompt: bool, **variables: object
    ) -> str: ...


@dataclass(frozen=True)
class _TokensAfterReply:
    """A template writes these control tokens after the text of an assistant message."""

    when_last: list[str]  # The message ends the conversation.
    when_followed: list[str]  # Another message follows, so these include that message's header.


def find_end_of_turn_tokens(
    render: _Render, control_tokens: Collection[str], eos_tokens: Collection[str]
) -> set[str]:
    """Return the tokens that end an answer or a tool call, other than the EOS tokens."""
    candidates = set(eos_tokens)
    for token in control_tokens:
        # A tokenizer's added tokens may include ordinary words, which must never stop a reply.
        if len(token) > 1 and not token.strip().isalnum():
            candidates.add(token)
    finder = _EndOfTurnFinder(render, candidates, eos_tokens)
    return finder.find() - set(eos_tokens)


class _EndOfTurnFinder:
    """A finder renders probe conversations, and compares the control tokens around the replies."""

    def __init__(
        self, render: _Render, candidates: Collection[str], eos_tokens: Collection[str]
    ) -> None:
        self._render = render
        self._candidates = candidates
        self._eos_tokens = eos_tokens
        prompt = render([probes.USER_TURN], add_generation_prompt=True)
        # These tokens close the user's turn and open the assistant's.
        self._tokens_before_reply = self._control_tokens_in(prompt.rpartition(probes.QUESTION)[2])
        bare_prompt = render([probes.USER_TURN], add_generation_prompt=False)
        self._always_adds_generation_prompt = prompt == bare_prompt

    def find(self) -> set[str]:
        after_answer = self._tokens_after_reply(
            [probes.USER_TURN, probes.assistant_turn(probes.ANSWER), probes.USER_TURN],
            last_word=probes.ANSWER,
            next_word=probes.QUESTION,
        )
        answer_end = self._choose_end_token(after_answer)
        if answer_end is None:
            return set()
        end_tokens = {answer_end}
        call_end = self._find_tool_call_end(answer_end, after_answer)
        if call_end is not None:
            end_tokens.add(call_end)
        return end_tokens - self._tokens_within_replies(answer_end)

    def _find_tool_call_end(self, answer_end: str, after_answer: _TokensAfterReply) -> str | None:
        """Return the token that ends a reply with a tool call, if that needs a token of its own."""
        after_call = self._tokens_after_reply(
            probes.tool_call_history(1), last_word=probes.VALUES[0], next_word=probes.RESULT
        )
        if not after_call.when_followed:
            return None
        if {answer_end, *self._eos_tokens}.intersection(after_call.when_last):
            return None
        if answer_end in after_answer.when_last:
            return self._choose_end_token(after_call)
        # Turns have no closing token, as in GLM. The first token of the next turn ends a reply.
        next_turn_tokens = after_call.when_followed[len(after_call.when_last) :]
        if not next_turn_tokens:
            return None
        return next_turn_tokens[0]

    def _tokens_after_reply(
        self, messages: Messages, *, last_word: str, next_word: str
    ) -> _TokensAfterReply:
        """Return the control tokens after the reply, in a question, a reply and one more message.

        `last_word` is the last probe word in the reply, and `next_word` is the first one after it.
        """
        text_when_last = self._text_after_question(messages[:2])
        if last_word not in text_when_last:
            return _TokensAfterReply(when_last=[], when_followed=[])
        text_when_followed = self._text_after_question(messages)
        closing_text = text_when_last.partition(last_word)[2]
        separating_text = text_when_followed.partition(last_word)[2].partition(next_word)[0]
        return _TokensAfterReply(
            when_last=self._control_tokens_in(closing_text),
            when_followed=self._control_tokens_in(separating_text),
        )

    def _choose_end_token(self, after_reply: _TokensAfterReply) -> str | None:
        """Return the token, among those after a reply, at which generation should stop."""
        when_last = after_reply.when_last
        in_both = common_prefix(when_last, after_reply.when_followed)
        if not in_both:
            if when_last and when_last[0] not in self._tokens_before_reply:
                return when_last[0]  # The template closes only the last reply with this token.
            if after_reply.when_followed:
                return after_reply.when_followed[0]
            return None

        for token in in_both:
            if token in self._eos_tokens:
                return token
        if in_both == when_last and not self._always_adds_generation_prompt:
            return in_both[-1]  # The tokens before it close tags within the turn.
        # The template adds something after any last turn, which may start as a further turn does.
        # So the token that also ends the user's turn is the best choice.
        if self._tokens_before_reply and self._tokens_before_reply[0] in in_both:
            return self._tokens_before_reply[0]
        return in_both[0]

    def _tokens_within_replies(self, answer_end: str) -> set[str]:
        """Return the tokens after which a reply goes on, such as the end of its reasoning."""
        return {
            *self._tokens_after_reasoning(),
            *self._tokens_between_calls(answer_end),
            *self._tokens_before_call(),
        }

    def _tokens_after_reasoning(self) -> list[str]:
        reply = probes.assistant_turn(probes.ANSWER, reasoning=probes.REASONING)
        text = self._text_after_question([probes.USER_TURN, reply], **_REASONING_ON)
        return self._control_tokens_in(_text_between(text, probes.REASONING, probes.ANSWER))

    def _tokens_between_calls(self, answer_end: str) -> list[str]:
        arguments = [{probes.KEYS[0]: word} for word in probes.VALUES]
        reply = probes.assistant_turn("", *arguments, reasoning=probes.REASONING)
        text = self._text_after_question([probes.USER_TURN, reply], **_REASONING_ON)
        tokens = self._control_tokens_in(_text_between(text, probes.VALUES[0], probes.VALUES[1]))
        if {answer_end, *self._tokens_before_reply}.intersection(tokens):
            return []  # Each call is a turn of its own, so these tokens are not within a reply.
        return tokens

    def _tokens_before_call(self) -> list[str]:
        """Return the tokens that the model writes before the arguments of its first tool call."""
        reply = probes.assistant_turn("", {probes.KEYS[0]: probes.VALUES[0]})
        text = self._text_after_question([probes.USER_TURN, reply])
        tokens = self._control_tokens_in(text.rpartition(probes.VALUES[0])[0])
        num_in_prompt = len(common_prefix(tokens, self._tokens_before_reply))
        return tokens[num_in_prompt:]

    def _text_after_question(self, messages: Messages, **variables: object) -> str:
        text = self._render(messages, add_generation_prompt=False, **variables)
        return text.partition(probes.QUESTION)[2]

    def _control_tokens_in(self, text: str) -> list[str]:
        """Return the control tokens in a text, in order."""
        present = [token for token in self._candidates if token.strip() and token in text]
        present.sort(key=len, reverse=True)  # A token must win over one that is its prefix.
        pattern = "|".join([*map(re.escape, present), _CONTROL_TAG_PATTERN])
        return re.findall(pattern, text)


def _text_between(text: str, start_word: str, end_word: str) -> str:
    """Return the text from the first `start_word` to the last `end_word`, without either."""
    after_start = text.partition(start_word)[2]
    return after_start.rpartition(end_word)[0]


def common_prefix(first: list[ItemT], second: list[ItemT]) -> list[ItemT]:
    prefix = []
    for token, other_token in zip(first, second, strict=False):
        if token != other_token:
            break
        prefix.append(token)
    return prefix
