"""This module writes chat prompts for models from before chat templates, as their `chat()` does.

A known format is recognized by what the checkpoint's remote code offers, and calls that code where
it can. Any other format is learned by running the model's own `chat()`.
"""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, SupportsInt, cast

from worker.compat.chats import CHAT_CONVENTIONS, ChatConvention, ChatMethodProbe, Rounds
from worker.errors import RequestError, summarize_error
from worker.inputs.message_transforms import Messages
from worker.loading.introspection import CausalModel
from worker.request_types.json_values import Json
from worker.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# A prompt in segments is a list of token ids and of texts that are still to be tokenized.
PromptSegments = list[int | str]

# The question has a line break, which would come out escaped if the code merely printed a list.
_PROBE_QUESTION = "How deep?\nTell me."
_PROBE_HISTORY = [("Is it dry?", "Never"), ("Is it old?", "Very")]
_PROBE_SYSTEM = "Be brief."
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # Examples are <eoa> and [INST].

_CHATGLM_CONTROL_TOKENS = ("[gMASK]", "[MASK]")
# These are the user's and the assistant's tokens in Baichuan, and then those in Baichuan 2.
_BAICHUAN_ROLE_TOKENS = ("<reserved_102>", "<reserved_103>", "<reserved_106>", "<reserved_107>")


@dataclass(frozen=True)
class LegacyChatFormat:
    """A legacy chat format stands in for the chat template of a model that has none."""

    name: str
    # This returns segments, or one text to which the tokenizer is to add its special tokens.
    render: Callable[[Messages], str | PromptSegments]
    stop_ids: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    # The format uses these as control tokens, although the tokenizer may not list them as special.
    control_tokens: tuple[str, ...] = ()
    # If this is true, `render` tokenizes each message itself, and reads all of it as plain text.
    tokenizes_messages: bool = False


class _RoleTokenTokenizer(Protocol):
    """The tokenizers of ChatGLM3 and GLM-4 have these methods."""

    def get_command(self, token: str, /) -> int: ...
    def build_chat_input(
        self, query: str, history: Messages, role: str, /
    ) -> Mapping[str, Sequence[Iterable[SupportsInt]]]: ...


class _ChatMLTokenizer(Protocol):
    """The tokenizer of the first Qwen has these ids, of <|im_start|> and <|im_end|>."""

    im_start_id: int
    im_end_id: int


def find_legacy_chat_format(
    model: CausalModel, tokenizer: Tokenizer, generation_config: Json
) -> LegacyChatFormat | None:
    """Return the chat format of a checkpoint's remote code, or None if it has none."""
    known_format = _recognize_known_format(tokenizer, generation_config)
    return known_format or _learn_format(model, tokenizer)


def _recognize_known_format(
    tokenizer: Tokenizer, generation_config: Json
) -> LegacyChatFormat | None:
    hf_tokenizer = tokenizer.hf_tokenizer
    if hasattr(hf_tokenizer, "build_chat_input"):
        return _role_token_format(cast(_RoleTokenTokenizer, hf_tokenizer))
    if hasattr(hf_tokenizer, "build_prompt"):
        return _build_prompt_format(hf_tokenizer.build_prompt)
    if hasattr(hf_tokenizer, "gmask_token_id"):
        return LegacyChatFormat(
            "numbered rounds", _render_numbered_rounds, control_tokens=_CHATGLM_CONTROL_TOKENS
        )
    if "user_token_id" in generation_config and "assistant_token_id" in generation_config:
        return _role_id_format(
            generation_config["user_token_id"], generation_config["assistant_token_id"]
        )
    declares_chatml = generation_config.get("chat_format") == "chatml"
    if declares_chatml and hasattr(hf_tokenizer, "im_start_id"):
        return _chatml_format(cast(_ChatMLTokenizer, hf_tokenizer))
    return None


def _learn_format(model: CausalModel, tokenizer: Tokenizer) -> LegacyChatFormat | None:
    """Try each known way to call the model's own chat code, and use the first that works."""
    learners: list[Callable[[], LegacyChatFormat]] = []
    if hasattr(model, "build_inputs"):
        build_inputs = cast(Callable[..., str], model.build_inputs)
        learners.append(partial(_learn_from_build_inputs, build_inputs, tokenizer))
    if hasattr(model, "chat"):
        for convention in CHAT_CONVENTIONS:
            learners.append(partial(_learn_from_chat, model, tokenizer, convention))

    failures = []
    for learn in learners:
        try:
            return learn()
        except Exception as error:  # Any error means that the code is not called in this way.
            failures.append(summarize_error(error))
    if failures and not tokenizer.hf_tokenizer.chat_template:
        reasons = "; ".join(dict.fromkeys(failures))
        log.warning("Could not learn a chat format from the model's own code (%s)", reasons)
    return None


def _split_into_rounds(messages: Messages) -> tuple[str, Rounds]:
    """Return the last question, and the (question, answer) pairs before it.

    A question is all the text between two answers, so a system message leads the next question.
    """
    _require_final_question(messages)
    history: Rounds = []
    question = ""
    for message in messages:
        if message["role"] == "assistant":
            history.append((question, message["content"]))
            question = ""
        elif question:
            question += "\n\n" + message["content"]
        else:
            question = message["content"]
    return question, history


def _require_final_question(messages: Messages) -> None:
    if messages[-1]["role"] == "assistant":
        raise RequestError("this model's chat cannot end with an assistant turn", "messages")


def _role_token_format(hf_tokenizer: _RoleTokenTokenizer) -> LegacyChatFormat:
    """Return the format of ChatGLM3 and GLM-4, in which a token such as <|user|> opens a turn."""

    def render(messages: Messages) -> PromptSegments:
        _require_final_question(messages)
        *history, last_message = map(_with_observation_role, messages)
        encoding = hf_tokenizer.build_chat_input(
            last_message["content"], history, last_message["role"]
        )
        return list(map(int, encoding["input_ids"][0]))

    stop_ids = frozenset(map(hf_tokenizer.get_command, ("<|user|>", "<|observation|>")))
    return LegacyChatFormat(
        "the tokenizer's build_chat_input", render, stop_ids=stop_ids, tokenizes_messages=True
    )


def _with_observation_role(message: Json) -> Json:
    if message["role"] == "tool":
        return {**message, "role": "observation"}
    return message


def _build_prompt_format(build_prompt: Callable[[str, Rounds], str]) -> LegacyChatFormat:
    """Return the format of ChatGLM2, whose tokenizer writes the prompt."""

    def render(messages: Messages) -> str:
        question, history = _split_into_rounds(messages)
        return build_prompt(question, history)

    return LegacyChatFormat("the tokenizer's build_prompt", render)


def _render_numbered_rounds(messages: Messages) -> str:
    """Write the prompt as the first ChatGLM does."""
    question, history = _split_into_rounds(messages)
    if not history:
        return question
    prompt = ""
    for number, (earlier_question, answer) in enumerate(history):
        prompt += f"[Round {number}]\n问：{earlier_question}\n答：{answer}\n"
    return prompt + f"[Round {len(history)}]\n问：{question}\n答："


def _role_id_format(user_id: int, assistant_id: int) -> LegacyChatFormat:
    """Return Baichuan's format, in which the user's or the assistant's token id opens a turn."""

    def render(messages: Messages) -> PromptSegments:
        segments: PromptSegments = []
        for index, message in enumerate(messages):
            is_leading_system_message = index == 0 and message["role"] == "system"
            if message["role"] == "assistant":
                segments.append(assistant_id)
            elif not is_leading_system_message:
                segments.append(user_id)
            segments.append(message["content"])
        if messages[-1]["role"] != "assistant":
            segments.append(assistant_id)
        return segments

    return LegacyChatFormat("user and assistant ids", render, control_tokens=_BAICHUAN_ROLE_TOKENS)


def _chatml_format(hf_tokenizer: _ChatMLTokenizer) -> LegacyChatFormat:
    """Return the format of the first Qwen, which is ChatML with a default system message."""
    start_id = hf_tokenizer.im_start_id
    end_id = hf_tokenizer.im_end_id

    def render(messages: Messages) -> PromptSegments:
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": "You are a helpful assistant."}, *messages]
        segments: PromptSegments = []
        for message in messages:
            segments += [start_id, message["role"], "\n", message["content"], end_id, "\n"]
        return [*segments, start_id, "assistant", "\n"]

    return LegacyChatFormat("ChatML", render, stop_ids=frozenset((start_id, end_id)))


class _PassThroughTokenizer:
    """This stands in for the tokenizer in `build_inputs`, which then returns the prompt as text."""

    def __init__(self) -> None:
        self.add_bos_token = True
        self.bos_token = ""

    def __call__(self, texts: list[str], **_: object) -> str:
        return texts[0]


def _learn_from_build_inputs(
    build_inputs: Callable[..., str], tokenizer: Tokenizer
) -> LegacyChatFormat:
    """Return the format of a model that has a `build_inputs` method, as InternLM does."""

    def render(messages: Messages) -> str:
        question, history = _split_into_rounds(messages)
        return str(build_inputs(_PassThroughTokenizer(), question, history))

    sample = build_inputs(_PassThroughTokenizer(), _PROBE_QUESTION, list(_PROBE_HISTORY))
    _require_every_text([sample], "", _PROBE_QUESTION, _PROBE_HISTORY)
    chat_format = LegacyChatFormat("the model's build_inputs", render)
    return _with_tags_from_sample(chat_format, [sample], tokenizer)


def _learn_from_chat(
    model: CausalModel, tokenizer: Tokenizer, convention: ChatConvention
) -> LegacyChatFormat:
    """Return the format that the model's `chat()` writes when it is called by this convention."""
    model_chat = ChatMethodProbe(model, tokenizer.hf_tokenizer, convention)

    def build_segments(system: str, question: str, history: Rounds) -> PromptSegments:
        segments = model_chat.capture_prompt(system, question, history).parts
        _require_every_text(segments, system, question, history)
        return segments

    sample = build_segments("", _PROBE_QUESTION, _PROBE_HISTORY)
    if _encode_segments(sample, tokenizer) != model_chat.real_ids(_PROBE_QUESTION, _PROBE_HISTORY):
        raise ValueError("chat() changes the ids of a text after tokenizing it")
    try:
        sample = build_segments(_PROBE_SYSTEM, _PROBE_QUESTION, _PROBE_HISTORY)
        supports_system = True
    except Exception:
        supports_system = False

    def render(messages: Messages) -> PromptSegments:
        system = ""
        if supports_system and len(messages) > 1 and messages[0]["role"] == "system":
            system = messages[0]["content"]
            messages = messages[1:]
        question, history = _split_into_rounds(messages)
        return build_segments(system, question, history)

    stop_ids = model_chat.capture_prompt("", _PROBE_QUESTION, []).stop_ids
    chat_format = LegacyChatFormat("the model's chat()", render, stop_ids=stop_ids)
    return _with_tags_from_sample(chat_format, sample, tokenizer)


def _encode_segments(segments: PromptSegments, tokenizer: Tokenizer) -> list[int]:
    token_ids = []
    for segment in segments:
        if isinstance(segment, int):
            token_ids.append(segment)
        else:
            token_ids += tokenizer.encode(segment, add_special_tokens=False)
    return token_ids


def _require_every_text(
    segments: PromptSegments, system: str, question: str, history: Rounds
) -> None:
    """Raise RequestError unless the prompt has each text, in order. Whitespace does not count.

    Remote code may silently skip a role that it does not know, or turns that do not fit.
    """
    expected_texts = [system]
    for earlier_question, answer in history:
        expected_texts += [earlier_question, answer]
    expected_texts.append(question)

    prompt_texts = [segment for segment in segments if isinstance(segment, str)]
    prompt = _without_whitespace("".join(prompt_texts))
    position = 0
    for text in map(_without_whitespace, expected_texts):
        start = prompt.find(text, position)
        if start < 0:
            raise RequestError("the model's own chat code leaves some of them out", "messages")
        position = start + len(text)


def _without_whitespace(text: str) -> str:
    return "".join(text.split())


def _with_tags_from_sample(
    chat_format: LegacyChatFormat, sample: PromptSegments, tokenizer: Tokenizer
) -> LegacyChatFormat:
    """Return the format with the control tokens and the stop that a sample prompt shows.

    Every tag in the sample is a control token. A tag that directly follows an answer ends a reply.
    """
    sample_text = ""
    for segment in sample:
        if isinstance(segment, str):
            sample_text += segment
        else:
            sample_text += tokenizer.decode([segment], keep_special=True)
    distinct_tags = tuple(dict.fromkeys(_TAG.findall(sample_text)))
    chat_format = replace(chat_format, control_tokens=distinct_tags)

    _, last_answer = _PROBE_HISTORY[-1]
    after_answer = sample_text.rpartition(last_answer)[2]
    match = _TAG.match(after_answer.lstrip())
    if match is None:
        return chat_format
    end_tag = match[0]
    end_ids = {token_id for token_id, text in tokenizer.special_tokens.items() if text == end_tag}
    if end_ids:
        return replace(chat_format, stop_ids=chat_format.stop_ids | end_ids)
    return replace(chat_format, stop_strings=(end_tag,))
