"""This module turns the messages of a chat request into the token ids of its prompt."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from worker.errors import LoadError, RequestError, summarize_error
from worker.inputs import message_transforms as transforms
from worker.inputs.chat_template import ChatTemplate
from worker.inputs.dropped_messages import DroppedMessageError
from worker.inputs.end_of_turn import common_prefix
from worker.inputs.escaping import SPLIT_MARKER, ControlTokenEscaper, unescape
from worker.inputs.legacy_chat import LegacyChatFormat, PromptSegments
from worker.inputs.message_transforms import Messages
from worker.inputs.template_file import TemplateSources, read_template_file
from worker.inputs.tool_results import sort_results_by_call
from worker.request_types.json_values import Json, nested_values
from worker.request_types.messages import IMAGE_MARKER, Conversation, Message
from worker.tokenizer import Tokenizer
from worker.tool_calls.format import HERMES, ReplyFormat

_SYSTEM_ROLES = ("system", "developer")
# A client may not set these template variables through `chat_template_kwargs`.
_RESERVED_VARIABLES = {"messages", "tools", "documents", "conversations", "chat_template", "self"}
_CALLS_ONLY_INSTRUCTION = "You cannot reply in text. Give even your final response as a tool call."
# These two rare characters differ in their first byte, and are unlikely to merge with other text.
_DISTINCT_ENDINGS = ("\ue000", "\u9f98")


def load_chat_template(path: Path) -> TemplateSources:
    """Read the file of --chat-template, and check that what it holds can write a message."""
    sources = read_template_file(path)
    if isinstance(sources, str):
        _require_usable_template(sources, path)
    else:
        for source in sources.values():
            _require_usable_template(source, path)
    return sources


def _require_usable_template(source: str, path: Path) -> None:
    question = "Is the well dry?"
    try:
        template = ChatTemplate(source, {"bos_token": "", "eos_token": ""}, eos_tokens=())
        prompt = template.render([{"role": "user", "content": question}], tools=[], variables={})
    except DroppedMessageError:
        prompt = ""
    except Exception as error:
        raise LoadError(
            f"The chat template {path} cannot be used: {summarize_error(error)}"
        ) from None
    if question not in prompt:
        raise LoadError(f"The chat template {path} does not write the messages it is given.")


class ImageFormat(NamedTuple):
    """This says how a model's prompt shows an image."""

    placeholder: str  # The chat template writes this token, which the image's own text replaces.
    template: str | None  # The processor's template may differ from the tokenizer's.


class MissingImageError(RequestError):
    """The chat template did not write one placeholder for each image."""


class ChatRenderer:
    """A renderer writes a conversation in the model's chat format, and tokenizes it.

    It uses the first of these that exists: the template of --chat-template, the tokenizer's
    template, and the legacy format of the checkpoint's remote code.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_override: TemplateSources | None,
        legacy_format: LegacyChatFormat | None,
        eos_ids: set[int],
        escape_control_tokens: bool,
        image_format: ImageFormat | None = None,
    ) -> None:
        """With `escape_control_tokens`, control tokens typed in a message stay plain text."""
        self._tokenizer = tokenizer
        self._template_sources = template_override or tokenizer.hf_tokenizer.chat_template
        self._image_format = image_format
        # A conversation with images takes this template, if there is one.
        self._image_source = (
            image_format.template if image_format and not template_override else None
        )
        self._image_template: ChatTemplate | None = None
        self._template_sources = self._template_sources or self._image_source
        self._legacy_format: LegacyChatFormat | None = None
        # A chat reply stops at these ids and strings, as well as at the EOS tokens.
        self.stop_ids: frozenset[int] = frozenset()
        self.stop_strings: tuple[str, ...] = ()
        if legacy_format:  # Its stop ids apply even if a template writes the prompt.
            self.stop_ids = legacy_format.stop_ids

        # `source` tells the operator where the chat format comes from.
        if template_override:
            self.source = "--chat-template"
        elif self._template_sources:
            self.source = "the checkpoint's template"
        elif legacy_format:
            self.source = legacy_format.name
            self._legacy_format = legacy_format
            self.stop_strings = legacy_format.stop_strings
        else:
            self.source = "none"

        # The key is True for the template of a request with tools, and False for the other.
        self._templates: dict[bool, ChatTemplate] = {}
        if self._template_sources:
            self._load_templates(eos_ids)

        special_tokens: set[str] = set()
        template_tags: set[str] = set()
        if escape_control_tokens:
            special_tokens.update(tokenizer.special_tokens.values())
            if legacy_format:
                special_tokens.update(legacy_format.control_tokens)
            if image_format:
                special_tokens.add(image_format.placeholder)
            template_tags = self._added_tokens_in_templates()
        self._escaper = ControlTokenEscaper(special_tokens | template_tags)
        # Templates look inside an assistant's message for their own tags, such as </think>.
        self._assistant_escaper = ControlTokenEscaper(special_tokens)

    def template_source(self, *, with_tools: bool = False) -> str | None:
        """Return the Jinja source for a request with or without tools, or None if there is none."""
        sources = self._template_sources
        if not isinstance(sources, dict):
            return sources or None
        if with_tools:
            return sources.get("tool_use") or sources.get("default") or None
        return sources.get("default") or sources.get("tool_use") or None

    def reply_format(self, tools: bool) -> ReplyFormat:
        """Return how the model writes reasoning and calls, in a request with or without tools."""
        if not self._templates:
            return ReplyFormat()
        return self._templates[tools].reply_format

    def encode(
        self, conversation: Conversation, max_model_len: int | None, image_texts: Sequence[str] = ()
    ) -> list[int]:
        """Return the prompt's token ids. `image_texts` has the text that stands for each image.

        If `max_model_len` is given, a conversation that is far longer is refused before rendering.
        """
        field = conversation.messages_field
        if not self._templates and not self._legacy_format:
            raise RequestError(
                "this model has no chat template: send a raw prompt, or start the server with "
                "--chat-template",
                field,
            )
        if conversation.image_urls and not image_texts:
            conversation = conversation.without_tool_images()
            if conversation.image_urls:
                raise RequestError("this model takes only text here. /info says why", field)
        variables = conversation.template_variables
        if reserved_names := _RESERVED_VARIABLES.intersection(variables):
            raise RequestError(f"{min(reserved_names)} cannot be set", "chat_template_kwargs")
        tools = conversation.offered_tools
        messages = list(map(self._to_template_message, conversation.messages or ()))
        # Without this instruction, a model starts on prose after a tool result, and the grammar
        # may turn that into the same call again, forever.
        if len(tools) > 1 and conversation.tool_choice == "required":
            messages = transforms.add_system_instruction(messages, _CALLS_ONLY_INSTRUCTION)

        texts = nested_values([messages, tools, variables], str)
        self._tokenizer.require_plausible_length(texts, max_model_len, field)

        messages = list(map(self._escape_message, messages))
        encode_messages = partial(
            self._encode_messages,
            tools=self._escaper.escape(tools),
            variables=self._escaper.escape(variables),
            field=field,
            image_texts=image_texts,
        )
        if self._legacy_format:
            if conversation.continue_final_message:
                return self._encode_legacy_continuation(messages, encode_messages)
            if conversation.add_generation_prompt is False:
                raise RequestError(
                    "this model's chat format always adds a generation prompt",
                    "add_generation_prompt",
                )
        return encode_messages(messages)

    def system_prompt_length(self, conversation: Conversation, prompt_ids: list[int]) -> int:
        """Return how many ids a prompt shares with a new chat that has the same system prompt."""
        messages = conversation.messages or []
        system_messages = takewhile(lambda message: message.role in _SYSTEM_ROLES, messages)
        new_messages = [*system_messages, Message(role="user", content="?")]
        new_chat = conversation.model_copy(update={"messages": new_messages})
        try:
            new_ids = self.encode(new_chat, max_model_len=None)
        except RequestError:  # The request's other fields may not suit a new chat.
            return 0
        return len(common_prefix(prompt_ids, new_ids))

    def _load_templates(self, eos_ids: set[int]) -> None:
        """Probe the chat templates, and add the tokens that end their turns to the stops."""
        tokenizer = self._tokenizer
        eos_tokens = set()
        for token_id in eos_ids | self.stop_ids:
            if token_bytes := tokenizer.token_bytes(token_id):
                eos_tokens.add(token_bytes.decode(errors="replace"))
        control_token_ids = {}
        for token_id, text in (tokenizer.added_tokens | tokenizer.special_tokens).items():
            if isinstance(token_id, int) and token_id < tokenizer.vocab_size:
                control_token_ids[text] = token_id
        token_variables = tokenizer.hf_tokenizer.special_tokens_map

        templates_by_source: dict[str, ChatTemplate] = {}
        end_of_turn_tokens: set[str] = set()
        for with_tools in (False, True):
            source = self.template_source(with_tools=with_tools) or ""
            if source not in templates_by_source:
                template = ChatTemplate(source, token_variables, eos_tokens, control_token_ids)
                templates_by_source[source] = template
                end_of_turn_tokens |= template.end_of_turn_tokens
            self._templates[with_tools] = templates_by_source[source]

        if self._image_source:
            source = self._image_source
            self._image_template = templates_by_source.get(source) or ChatTemplate(
                source, token_variables, eos_tokens, control_token_ids
            )

        for text in sorted(end_of_turn_tokens):
            if text in control_token_ids:
                self.stop_ids |= {control_token_ids[text]}
            else:
                self.stop_strings += (text,)

    def _added_tokens_in_templates(self) -> set[str]:
        """Return the added tokens that a template writes, such as <tool_call>, special or not."""
        all_sources = str(self._template_sources)
        added_tokens = self._tokenizer.added_tokens.values()
        return {token for token in added_tokens if token.strip() and token in all_sources}

    def _to_template_message(self, message: Message) -> Json:
        """Return a message as the dict that a chat template takes."""
        fields = message.model_dump()
        fields["content"] = message.content or ""
        if not message.image_urls:
            fields["content"] = fields["content"].replace(IMAGE_MARKER, "")
        if message.role == "developer" and "developer" not in (self.template_source() or ""):
            fields["role"] = "system"
        if not message.tool_calls:
            del fields["tool_calls"]
        return fields

    def _escape_message(self, message: Json) -> Json:
        if message["role"] == "assistant":
            return self._assistant_escaper.escape(message)
        return self._escaper.escape(message)

    def _encode_messages(
        self,
        messages: Messages,
        tools: list[Json],
        variables: Json,
        field: str,
        image_texts: Sequence[str],
    ) -> list[int]:
        """Render and tokenize escaped messages. An error names the request's `field`."""
        try:
            prompt = self._render(messages, tools, variables, has_images=bool(image_texts))
        except RequestError:
            raise
        except DroppedMessageError as error:
            raise RequestError(str(error), field) from None
        except Exception as error:
            raise RequestError(
                "the chat template refuses them", field, summarize_error(error)
            ) from error

        if isinstance(prompt, str):
            if image_texts:
                prompt = self._with_image_texts(prompt, image_texts, field)
            # A chat template writes BOS itself, but a legacy format leaves it to the tokenizer.
            is_legacy = self._legacy_format is not None
            return self._encode_escaped_text(prompt, field, add_special_tokens=is_legacy)
        token_ids = []
        for segment in prompt:
            if isinstance(segment, int):
                token_ids.append(segment)
            else:
                token_ids += self._encode_escaped_text(segment, field, add_special_tokens=False)
        return token_ids

    def _with_image_texts(self, prompt: str, image_texts: Sequence[str], field: str) -> str:
        assert self._image_format is not None
        first, *after_images = prompt.split(self._image_format.placeholder)
        if len(after_images) != len(image_texts):
            raise MissingImageError(
                f"they have {len(image_texts)} images, but the chat template writes "
                f"{len(after_images)}. It may take none in a message of that role",
                field,
            )
        pairs = zip(image_texts, after_images, strict=True)
        return first + "".join(image_text + text for image_text, text in pairs)

    def _encode_legacy_continuation(
        self, messages: Messages, encode_messages: Callable[[Messages], list[int]]
    ) -> list[int]:
        """Return a prompt that ends with the text of the last message, for the model to continue.

        A legacy format can only open a new reply, or write a whole reply into the history. So the
        message is written into two histories with different endings, and the result is the ids
        that these have in common.
        """
        *earlier_messages, last_message = messages
        if not earlier_messages or last_message["role"] != "assistant":
            raise RequestError(
                "the last message must be the assistant's, and must follow another message",
                "continue_final_message",
            )

        variants = []
        for ending in _DISTINCT_ENDINGS:
            reply = {**last_message, "content": last_message["content"] + ending}
            next_question = {"role": "user", "content": "a"}
            variants.append(encode_messages([*earlier_messages, reply, next_question]))
        first_ids, second_ids = variants
        if first_ids == second_ids:
            raise RequestError(
                "this model's chat format leaves out the end of that message",
                "continue_final_message",
            )
        common_ids = common_prefix(first_ids, second_ids)

        # The last token of the generation prompt is left out of the comparison, because it may
        # merge with the start of the reply.
        generation_prompt = encode_messages(earlier_messages)
        if common_ids[: len(generation_prompt) - 1] == generation_prompt[:-1]:
            return common_ids
        # The format writes the history differently from the prompt of a new reply.
        reply_ids = self._tokenizer.encode_continuation(unescape(last_message["content"]))
        return generation_prompt + reply_ids

    def _render(
        self, messages: Messages, tools: list[Json], variables: Json, *, has_images: bool
    ) -> str | PromptSegments:
        if has_images and self._image_template:
            return self._image_template.render(messages, tools, variables)
        if not self._legacy_format:
            return self._templates[bool(tools)].render(messages, tools, variables)

        # A legacy format knows nothing of tools, so they become text in the Hermes format.
        messages = sort_results_by_call(messages)
        messages = transforms.write_calls_as_text(messages, HERMES)
        messages = transforms.write_results_as_text(messages)
        if tools:
            messages = transforms.describe_tools_in_text(messages, tools, HERMES)
        if self._legacy_format.tokenizes_messages:
            messages = list(map(_unescape_content, messages))
        return self._legacy_format.render(messages)

    def _encode_escaped_text(self, text: str, field: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenize a text in chunks that are cut at its split markers."""
        tokenizer = self._tokenizer
        if SPLIT_MARKER not in text:
            return tokenizer.encode_prompt(text, add_special_tokens, field)
        first_chunk, *later_chunks = text.split(SPLIT_MARKER)
        token_ids = tokenizer.encode_prompt(first_chunk, False, field)
        for chunk in later_chunks:
            token_ids += tokenizer.encode_continuation(chunk)
        if add_special_tokens:
            return list(tokenizer.hf_tokenizer.build_inputs_with_special_tokens(token_ids))
        return token_ids


def _unescape_content(message: Json) -> Json:
    return {**message, "content": unescape(message["content"])}
