"""From messages to prompt ids."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from worker.errors import LoadError, RequestError, summary
from worker.intake.codec import Codec
from worker.intake.encoding import decode_saved
from worker.intake.legacy_chat import ChatFormat, Turns
from worker.intake.request import Message
from worker.intake.tool_prompts import describe_tools, spell_out_calls

# A noncharacter, put inside each control token that a message spells. The prompt is tokenised
# in pieces cut at these marks, so no tokenizer of any kind can see such a token whole.
_CUT = "\ufdd0"
_RESERVED = {"messages", "tools", "documents", "conversations", "chat_template", "self"}


def read_template(path: Path) -> str:
    try:
        template = decode_saved(path.expanduser().read_bytes())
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

    def encode(
        self,
        messages: list[Message],
        context: int,
        tools: list[dict[str, Any]] | None = None,
        variables: dict[str, Any] | None = None,
    ) -> list[int]:
        if self.source == "none":
            raise RequestError(
                "this model has no chat template: send a raw prompt, or start the server with "
                "--chat-template",
                "messages",
            )
        if clash := _RESERVED & set(variables or ()):
            raise RequestError(f"{min(clash)} cannot be set", "chat_template_kwargs")
        turns = [self._turn(message) for message in messages]
        self._codec.require_plausible_length(_strings([turns, tools]), context, "messages")
        try:
            parts = self._render(
                turns, self._elsewhere(tools or []), self._elsewhere(variables or {})
            )
        except RequestError:
            raise
        except Exception as error:
            raise RequestError(
                f"the chat template refuses them ({summary(error)})", "messages"
            ) from error
        if isinstance(parts, str):
            return self._encode_text(parts, framed=self._native is not None)
        return [
            i for p in parts for i in ([p] if isinstance(p, int) else self._encode_text(p, False))
        ]

    def _turn(self, message: Message) -> dict[str, Any]:
        turn = message.model_dump()
        turn["content"] = message.content or ""
        if message.role == "developer" and "developer" not in (self.template() or ""):
            turn["role"] = "system"
        if not message.tool_calls:
            del turn["tool_calls"]
        cut = self._in_replies if message.role == "assistant" else self._elsewhere
        return dict(cut(turn))

    def _render(
        self, turns: Turns, tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str | list[int | str]:
        template = self.template(bool(tools)) or ""
        if "tool_calls" not in template:
            turns = spell_out_calls(turns, template)
        if self._native:
            turns = describe_tools(turns, tools) if tools else turns
            return self._native.render(_uncut(turns) if self._native.tokenises else turns)

        def render(turns: Turns, tools: list[dict[str, Any]] | None = None) -> str:
            options = {"add_generation_prompt": True, **self._codec.tokenizer.special_tokens_map}
            texts, _ = render_jinja_template(
                [turns], tools=tools, chat_template=template, **{**options, **variables}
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

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self(item) for item in value]
        return self._starts.sub(self._mark, value) if isinstance(value, str) else value

    def _mark(self, match: re.Match[str]) -> str:
        text, at = match.string, match.start()
        spelt = any(text[at : at + length] in self._tokens for length in self._lengths)
        return match[0] + _CUT * spelt


def _uncut(turns: Turns) -> Turns:
    return [{**turn, "content": turn["content"].replace(_CUT, "")} for turn in turns]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
