"""Finding the control tokens with which a chat template ends a reply.

A fine-tune often keeps its base model's EOS token in its files, although it was trained to end a
turn as its template does. Stopping only at that EOS token would let it invent further turns.
"""

import re
from collections.abc import Callable, Collection

from worker.request_types.json_values import Json
from worker.tool_calls.probes import (
    ANSWER,
    ASK,
    KEYS,
    QUESTION,
    RESULT,
    THOUGHT,
    WORDS,
    history,
    said,
)

# Spelt like a control token. A template may use one that the tokenizer reads as plain text.
_TAG = r"<\|[^<>|\s]+\|>"
_THINKING = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}


def find_turn_ends(
    render: Callable[..., str], control_tokens: Collection[str], eos_tokens: Collection[str]
) -> set[str]:
    """Return the tokens that end an answer and a tool call, where they are not `eos_tokens`.

    `render` takes turns and template variables, and gives nothing if the template refuses them.
    """
    # A tokenizer's added tokens may include ordinary words, which must never stop a reply.
    markup = {token for token in control_tokens if len(token) > 1 and not token.strip().isalnum()}
    finder = _Finder(render, {*markup, *eos_tokens}, eos_tokens)
    return finder.ends() - set(eos_tokens)


class _Finder:
    def __init__(
        self, render: Callable[..., str], tokens: Collection[str], eos_tokens: Collection[str]
    ) -> None:
        self._render = render
        self._known = tokens
        self._eos_tokens = eos_tokens
        prompt = render([ASK], add_generation_prompt=True)
        self._before_reply = self._tokens(prompt.rpartition(QUESTION)[2])
        self._always_opens_a_reply = prompt == render([ASK], add_generation_prompt=False)

    def ends(self) -> set[str]:
        answer_closing, after_answer = self._around([ASK, said(ANSWER), ASK], ANSWER, QUESTION)
        answer_end = self._end(answer_closing, after_answer)
        if answer_end is None:
            return set()
        ends = {answer_end}
        call_closing, after_call = self._around(history(1), WORDS[0], RESULT)
        if after_call and {answer_end, *self._eos_tokens}.isdisjoint(call_closing):
            if answer_end in answer_closing:
                ends.add(self._end(call_closing, after_call) or answer_end)
            else:  # the next turn's first token ends a reply, as in GLM
                ends.update(after_call[len(call_closing) :][:1])
        return ends - self._within_replies(answer_end)

    def _around(self, turns: list[Json], last: str, following: str) -> tuple[list[str], list[str]]:
        """Return the tokens after the reply's `last` word: as the last turn, and before another."""
        _, found, closing = self._after_question(turns[:2]).partition(last)
        between = self._after_question(turns).partition(last)[2].partition(following)[0]
        return (self._tokens(closing), self._tokens(between)) if found else ([], [])

    def _end(self, closing: list[str], between: list[str]) -> str | None:
        """Choose among the tokens after a reply that is the last turn, and before another turn."""
        shared = _common_start(closing, between)
        if not shared:
            if closing and closing[0] not in self._before_reply:  # only the last reply has it
                return closing[0]
            return between[0] if between else None
        for token in shared:
            if token in self._eos_tokens:
                return token
        if shared == closing and not self._always_opens_a_reply:
            return shared[-1]  # those before it close tags within the turn
        # The template adds something after any last turn, which may start as a further turn does.
        users_end = self._before_reply[:1]
        return users_end[0] if users_end and users_end[0] in shared else shared[0]

    def _within_replies(self, answer_end: str) -> set[str]:
        """Return the tokens after which a reply goes on, such as the end of its thought."""
        calls = [{KEYS[0]: word} for word in WORDS]
        thought_and_answer = self._after_question([ASK, said(ANSWER, thought=THOUGHT)], **_THINKING)
        with_calls = self._after_question([ASK, said("", *calls, thought=THOUGHT)], **_THINKING)
        after_thought = thought_and_answer.partition(THOUGHT)[2].rpartition(ANSWER)[0]
        between_calls = with_calls.partition(WORDS[0])[2].rpartition(WORDS[1])[0]
        tokens = self._tokens(between_calls)
        if answer_end in tokens or not set(tokens).isdisjoint(self._before_reply):
            tokens = []  # each call is a turn of its own
        before_call = self._after_question([ASK, said("", calls[0])]).rpartition(WORDS[0])[0]
        up_to_call = self._tokens(before_call)
        in_prompt = len(_common_start(up_to_call, self._before_reply))
        return {*self._tokens(after_thought), *tokens, *up_to_call[in_prompt:]}

    def _after_question(self, turns: list[Json], **variables: object) -> str:
        text = self._render(turns, add_generation_prompt=False, **variables)
        return text.partition(QUESTION)[2]

    def _tokens(self, text: str) -> list[str]:
        """Return the control tokens in a text, in order."""
        present = [token for token in self._known if token.strip() and token in text]
        present.sort(key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, present), _TAG]), text)


def _common_start(first: list[str], second: list[str]) -> list[str]:
    shared = []
    for token, other in zip(first, second, strict=False):
        if token != other:
            break
        shared.append(token)
    return shared
