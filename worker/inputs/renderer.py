"""From messages to prompt ids."""

import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from worker.errors import LoadError, RequestError, summary
from worker.inputs.chat_template import ChatTemplate, DroppedTurnError
from worker.inputs.legacy_chat import ChatFormat
from worker.inputs.message_transforms import (
    Turns,
    calls_as_text,
    describe_tools,
    result_as_text,
    with_instruction,
)
from worker.inputs.template_file import Templates, templates_in
from worker.inputs.tool_results import in_call_order
from worker.request_types.json_values import Json, nested_values, walk
from worker.request_types.messages import Conversation, Message
from worker.tokenizer import Tokenizer
from worker.tool_calls.format import HERMES, ReplyFormat

# A noncharacter, put inside each control token that a message spells. The prompt is tokenised
# in pieces cut at these marks, so no tokenizer of any kind can see such a token whole.
_CUT = "\ufdd0"
_RESERVED = {"messages", "tools", "documents", "conversations", "chat_template", "self"}
_ONLY_CALLS = "You cannot reply in text. Give even your final response as a tool call."
T = TypeVar("T")


def read_template(path: Path) -> Templates:
    """Read the file of --chat-template, and check that what it holds can write a message."""
    templates = templates_in(path)
    question = "Is the well dry?"
    for source in [templates] if isinstance(templates, str) else templates.values():
        try:
            template = ChatTemplate(source, {"bos_token": "", "eos_token": ""}, ())
            text = template.render([{"role": "user", "content": question}], [], {})
        except DroppedTurnError:
            text = ""
        except Exception as error:
            raise LoadError(f"The chat template {path} cannot be used: {summary(error)}") from None
        if question not in text:
            raise LoadError(f"The chat template {path} does not write the messages it is given.")
    return templates


class ChatRenderer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        override: Templates | None,
        native: ChatFormat | None,
        ends: set[int],
        literal: bool,
    ) -> None:
        """With `literal`, control tokens typed in a message stay text."""
        self._tokenizer = tokenizer
        self._templates = override or tokenizer.hf_tokenizer.chat_template
        self._native = None if self._templates else native
        self.source = "--chat-template" if override else "the checkpoint's template"
        if not self._templates:
            self.source = native.name if native else "none"
        self.stop_ids = native.stop_ids if native else frozenset()
        self.stop = self._native.stop if self._native else ()

        names = {
            tokenizer.token_bytes(token).decode(errors="replace") for token in ends | self.stop_ids
        }
        control_ids = {
            name: token
            for token, name in (tokenizer.added_tokens | tokenizer.special_tokens).items()
            if isinstance(token, int) and token < tokenizer.vocab_size
        }
        variables = tokenizer.hf_tokenizer.special_tokens_map
        learn = cache(lambda source: ChatTemplate(source, variables, names - {""}, control_ids))
        sources = {tools: self.template(tools) for tools in (False, True) if self._templates}
        self._for = {tools: learn(source or "") for tools, source in sources.items()}
        turn_ends = {end for template in self._for.values() for end in template.turn_ends}
        self.stop_ids |= {control_ids[end] for end in turn_ends if end in control_ids}
        self.stop += tuple(sorted(turn_ends - control_ids.keys()))

        special = set(tokenizer.special_tokens.values()) | set(native.markers if native else ())
        written = str(self._templates)
        structural = {t for t in tokenizer.added_tokens.values() if t.strip() and t in written}
        # Templates look inside an assistant's turn for its own tags, such as </think>.
        self._in_replies = _Cutter(special if literal else ())
        self._elsewhere = _Cutter(special | structural if literal else ())

    def template(self, tools: bool = False) -> str | None:
        if isinstance(self._templates, dict):
            names = ("tool_use", "default")
            return next(filter(None, map(self._templates.get, names[:: 1 if tools else -1])), None)
        return self._templates or None

    def style(self, tools: bool) -> ReplyFormat:
        return self._for[tools].style if self._for else ReplyFormat()

    def encode(self, conversation: Conversation, context: int | None) -> list[int]:
        field = conversation.messages_field
        if self.source == "none":
            raise RequestError(
                "this model has no chat template: send a raw prompt, or start the server with "
                "--chat-template",
                field,
            )
        variables, tools = conversation.template_variables, conversation.offered_tools
        if clash := _RESERVED & set(variables):
            raise RequestError(f"{min(clash)} cannot be set", "chat_template_kwargs")
        turns = [self._turn(message) for message in conversation.messages or ()]
        # Untold, a model starts on prose after a result, and the mask may turn that into the same
        # call again, for ever.
        if len(tools) > 1 and conversation.tool_choice == "required":
            turns = with_instruction(turns, _ONLY_CALLS)
        texts = nested_values([turns, tools, variables], str)
        self._tokenizer.require_plausible_length(texts, context, field)
        turns = [
            (self._in_replies if t["role"] == "assistant" else self._elsewhere)(t) for t in turns
        ]
        tools, variables = self._elsewhere(tools), self._elsewhere(variables)
        ids = partial(self._ids, tools=tools, variables=variables, field=field)
        if self._native and conversation.continue_final_message:
            return self._continued(turns, ids)
        if self._native and conversation.add_generation_prompt is False:
            raise RequestError("this model's chat always adds one", "add_generation_prompt")
        return ids(turns)

    def _ids(self, turns: Turns, tools: list[Json], variables: Json, field: str) -> list[int]:
        try:
            pieces = self._render(turns, tools, variables)
        except RequestError:
            raise
        except DroppedTurnError as error:
            raise RequestError(str(error), field) from None
        except Exception as error:
            raise RequestError("the chat template refuses them", field, summary(error)) from error
        if isinstance(pieces, str):
            return self._encode_text(pieces, self._native is not None, field)
        ids: list[int] = []
        for piece in pieces:
            ids += [piece] if isinstance(piece, int) else self._encode_text(piece, False, field)
        return ids

    def _turn(self, message: Message) -> Json:
        turn = message.model_dump()
        turn["content"] = message.content or ""
        if message.role == "developer" and "developer" not in (self.template() or ""):
            turn["role"] = "system"
        if not message.tool_calls:
            del turn["tool_calls"]
        return turn

    def _continued(self, turns: Turns, ids: Callable[[Turns], list[int]]) -> list[int]:
        """A model's own format can only open a reply, or write a whole one into the history."""
        *before, last = turns
        if not before or last["role"] != "assistant":
            raise RequestError("only a reply to a turn can go on", "continue_final_message")
        # Two histories whose replies end differently agree up to the end of this text.
        a, b = (
            ids(
                [
                    *before,
                    {**last, "content": last["content"] + end},
                    {"role": "user", "content": "a"},
                ]
            )
            for end in ("\ue000", "\u9f98")
        )
        common, opened = a[: next(i for i in range(len(a)) if a[i] != b[i])], ids(before)
        if common[: len(opened) - 1] == opened[:-1]:
            return common
        return opened + self._tokenizer.encode_continuation(last["content"].replace(_CUT, ""))

    def _render(self, turns: Turns, tools: list[Json], variables: Json) -> str | list[int | str]:
        if not self._native:
            return self._for[bool(tools)].render(turns, tools, variables)
        turns = in_call_order(turns)
        turns = [result_as_text(new) for turn in turns for new in calls_as_text(turn, HERMES)]
        turns = describe_tools(turns, tools, HERMES) if tools else turns
        return self._native.render(_uncut(turns) if self._native.tokenises else turns)

    def _encode_text(self, text: str, framed: bool, field: str) -> list[int]:
        tokenizer = self._tokenizer
        first, *rest = text.split(_CUT)
        if not rest:
            return tokenizer.encode_prompt(text, framed, field)
        ids = tokenizer.encode_prompt(first, False, field)
        ids += [token for piece in rest for token in tokenizer.encode_continuation(piece)]
        return list(tokenizer.hf_tokenizer.build_inputs_with_special_tokens(ids)) if framed else ids


class _Cutter:
    """Marks the given tokens wherever a JSON value spells them."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = {token for token in tokens if len(token) > 1}
        self._lengths = sorted({len(token) for token in self._tokens})
        starts = "|".join({re.escape(token[0]) for token in self._tokens})
        self._starts = re.compile(starts or "(?!)")

    def __call__(self, value: T) -> T:
        return walk(value, lambda v: self._starts.sub(self._mark, v) if isinstance(v, str) else v)

    def _mark(self, match: re.Match[str]) -> str:
        text, at = match.string, match.start()
        spelt = any(text[at : at + length] in self._tokens for length in self._lengths)
        return match[0] + _CUT * spelt


def _uncut(turns: Turns) -> Turns:
    return [{**turn, "content": turn["content"].replace(_CUT, "")} for turn in turns]
