"""From messages to prompt ids."""

import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

from transformers.utils.chat_template_utils import render_jinja_template

from worker.errors import LoadError, RequestError, summary
from worker.intake.codec import Codec
from worker.intake.json_values import Json, parts, walk
from worker.intake.legacy_chat import ChatFormat, Turns
from worker.intake.messages import Conversation, Message
from worker.intake.tool_prompts import describe_tools, spell_out_calls

# A noncharacter, put inside each control token that a message spells. The prompt is tokenised
# in pieces cut at these marks, so no tokenizer of any kind can see such a token whole.
_CUT = "\ufdd0"
_RESERVED = {"messages", "tools", "documents", "conversations", "chat_template", "self"}
T = TypeVar("T")


def read_template(path: Path) -> str:
    try:
        saved = path.expanduser().read_bytes()
        template = saved.decode(json.detect_encoding(saved))
        turns = [{"role": "user", "content": "Is the well dry?"}]
        [text], _ = render_jinja_template(
            [turns], chat_template=template, bos_token="", eos_token=""
        )
    except UnicodeDecodeError:
        raise LoadError(f"The chat template {path} is not UTF-8 text.") from None
    except Exception as error:
        raise LoadError(f"The chat template {path} cannot be used: {summary(error)}") from None
    if turns[0]["content"] not in text:
        raise LoadError(f"The chat template {path} does not write the messages it is given.")
    return template


class Chat:
    def __init__(
        self, codec: Codec, override: str | None, native: ChatFormat | None, literal: bool
    ) -> None:
        """With `literal`, control tokens typed in a message stay text."""
        self._codec = codec
        self._templates = override or codec.tokenizer.chat_template
        self._native = None if self._templates else native
        self.source = "--chat-template" if override else "the checkpoint's template"
        if not self._templates:
            self.source = native.name if native else "none"
        self.stop_ids = native.stop_ids if native else frozenset()
        self.stop = self._native.stop if self._native else ()

        special = set(codec.special_tokens.values()) | set(native.markers if native else ())
        written = str(self._templates)
        structural = {t for t in codec.added_tokens.values() if t.strip() and t in written}
        # Templates look inside an assistant's turn for its own tags, such as </think>.
        self._in_replies = _Cutter(special if literal else ())
        self._elsewhere = _Cutter(special | structural if literal else ())

    def template(self, tools: bool = False) -> str | None:
        if isinstance(self._templates, dict):
            return (tools and self._templates.get("tool_use")) or self._templates.get("default")
        return self._templates or None

    def encode(self, conversation: Conversation, context: int | None) -> list[int]:
        if self.source == "none":
            raise RequestError(
                "this model has no chat template: send a raw prompt, or start the server with "
                "--chat-template",
                "messages",
            )
        variables, tools = conversation.template_variables, conversation.offered_tools
        if clash := _RESERVED & set(variables):
            raise RequestError(f"{min(clash)} cannot be set", "chat_template_kwargs")
        turns = [self._turn(message) for message in conversation.messages or ()]
        texts = parts([turns, tools, variables], str)
        self._codec.require_plausible_length(texts, context, "messages")
        turns = [
            (self._in_replies if t["role"] == "assistant" else self._elsewhere)(t) for t in turns
        ]
        ids = partial(self._ids, tools=self._elsewhere(tools), variables=self._elsewhere(variables))
        if self._native and conversation.continue_final_message:
            return self._continued(turns, ids)
        if self._native and conversation.add_generation_prompt is False:
            raise RequestError("this model's chat always adds one", "add_generation_prompt")
        return ids(turns)

    def _ids(self, turns: Turns, tools: list[Json], variables: Json) -> list[int]:
        try:
            pieces = self._render(turns, tools, variables)
        except RequestError:
            raise
        except Exception as error:
            raise RequestError(
                f"the chat template refuses them ({summary(error)})", "messages"
            ) from error
        if isinstance(pieces, str):
            return self._encode_text(pieces, framed=self._native is not None)
        return [
            i for p in pieces for i in ([p] if isinstance(p, int) else self._encode_text(p, False))
        ]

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
        return opened + self._codec.encode_continuation(last["content"].replace(_CUT, ""))

    def _render(self, turns: Turns, tools: list[Json], variables: Json) -> str | list[int | str]:
        template = self.template(bool(tools)) or ""
        if "tool_calls" not in template:
            turns = spell_out_calls(turns, template)
        if self._native:
            turns = describe_tools(turns, tools) if tools else turns
            return self._native.render(_uncut(turns) if self._native.tokenises else turns)

        def render(turns: Turns, tools: list[Json] | None = None) -> str:
            options = {**self._codec.tokenizer.special_tokens_map, **variables}
            texts, _ = render_jinja_template(
                [turns], tools=tools, chat_template=template, **options
            )
            return str(texts[0])

        plain = render(turns)
        if not tools:
            return plain
        # Templates take tools as a variable, or on a system turn, or not at all.
        with_tools = render(turns, tools)
        if with_tools == plain and re.search(r"""\w(\.tools\b|\[['"]tools['"]\])""", template):
            with_tools = render([{"role": "system", "content": "", "tools": tools}, *turns])
        shown = with_tools != plain and all(
            tool["function"]["name"] in with_tools for tool in tools
        )
        return with_tools if shown else render(describe_tools(turns, tools))

    def _encode_text(self, text: str, framed: bool) -> list[int]:
        codec = self._codec
        first, *rest = text.split(_CUT)
        if not rest:
            return codec.encode_prompt(text, framed, "messages")
        ids = codec.encode_prompt(first, False, "messages")
        ids += [token for piece in rest for token in codec.encode_continuation(piece)]
        return list(codec.tokenizer.build_inputs_with_special_tokens(ids)) if framed else ids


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
