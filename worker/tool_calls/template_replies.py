"""This module renders probe replies with a chat template, and keeps what a model would generate."""

from collections.abc import Collection
from typing import Protocol

from worker.request_types.json_values import Json
from worker.tool_calls.markup import common_prefix, split_atoms
from worker.tool_calls.probes import (
    ANSWER,
    KEYS,
    QUESTION,
    REASONING,
    USER_TURN,
    VALUES,
    assistant_turn,
)

ONE_ARGUMENT: Json = {KEYS[0]: VALUES[0]}


class RenderTemplate(Protocol):
    """This renders messages with a chat template. It returns "" if the template refuses them."""

    def __call__(self, turns: list[Json], /, **variables: object) -> str: ...


class TemplateReplies:
    """This class shows how a chat template writes replies to the probe question."""

    def __init__(
        self,
        render: RenderTemplate,
        end_tokens: Collection[str],
        *,
        writes_calls: bool,
        variables: Json,
    ) -> None:
        """Find where a reply starts. `variables` are the template's, such as `enable_thinking`."""
        self._render = render
        self._end_tokens = end_tokens
        self._variables = variables

        answer_with_reasoning = assistant_turn(ANSWER, reasoning=REASONING)
        turns = [assistant_turn(ANSWER), answer_with_reasoning]
        if writes_calls:
            turns.append(assistant_turn("", ONE_ARGUMENT))
        prompt = self._text_after_question([USER_TURN], add_generation_prompt=True)
        rendered = [self._text_after_question([USER_TURN, turn]) for turn in turns]
        # The prompt and all replies share this prefix, such as "<|im_end|><|im_start|>assistant".
        self._reply_prefix = common_prefix(prompt, *filter(None, rendered))
        # The prompt may add something to it, such as the marker that opens reasoning.
        self._prompt_suffix = prompt[len(self._reply_prefix) :]
        if self.has_end_token(self._prompt_suffix):
            # The prompt has a turn of its own before the reply's turn.
            self._reply_prefix += split_atoms(prompt)[-1]
            self._prompt_suffix = ""

        self.reasoning_and_call = ""
        if writes_calls:
            call_with_reasoning = assistant_turn("", ONE_ARGUMENT, reasoning=REASONING)
            self.reasoning_and_call = self.text_of(call_with_reasoning)
        self.reasoning_and_answer = self.text_of(answer_with_reasoning)
        self.writes_reasoning = REASONING in self.reasoning_and_call + self.reasoning_and_answer

    def text_of(self, turn: Json) -> str:
        """Return the text of an assistant turn, from where a model would start to generate it."""
        text = self._text_after_question([USER_TURN, turn])
        prefix = common_prefix(text, self._reply_prefix)
        return text[len(prefix) :]

    def reasoning_open_in_prompt(self, close_marker: str) -> str:
        """Return the marker with which the generation prompt itself opens the reasoning."""
        if self._prompt_suffix.strip() and close_marker.strip() not in self._prompt_suffix:
            return self._prompt_suffix
        # Every reply starts with the marker. Take the shortest ending of their shared prefix that
        # cannot be confused with the closing marker.
        ending = ""
        for atom in reversed(split_atoms(self._reply_prefix.rstrip())):
            ending = atom + ending
            if not close_marker.rstrip().endswith(ending):
                return ending
        return ""

    def before_end_token(self, text: str) -> str:
        """Return the text up to the first token that ends a reply, or all of it if it has none."""
        positions = [text.find(token) for token in self._end_tokens if token in text]
        return text[: min(positions, default=None)]

    def has_end_token(self, text: str) -> bool:
        return self.before_end_token(text) != text

    def _text_after_question(
        self, turns: list[Json], *, add_generation_prompt: bool = False
    ) -> str:
        text = self._render(turns, add_generation_prompt=add_generation_prompt, **self._variables)
        return text.rpartition(QUESTION)[2]
