"""This module captures the prompt that a model's own `chat()` method builds.

Models from before chat templates format a conversation inside `chat()`. That method is run here on
a copy of the model that has no layers, and is interrupted when it calls `generate`.

It is given a tokenizer that encodes each whole text as a single placeholder id. The prompt thus
comes back as a mix of real ids and texts, which can be tokenized safely later. It is also too short
for `chat()` to drop old turns from it.
"""

import copy
import inspect
import re
from dataclasses import dataclass
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor, nn
from transformers import BatchEncoding, PreTrainedModel, PreTrainedTokenizerBase

# The earlier turns of a conversation are a list of (question, answer) pairs.
Rounds = list[tuple[str, str]]

_FIRST_PLACEHOLDER_ID = 2**30  # This is beyond any vocabulary.
# These are the names under which a `chat()` method takes the system prompt.
_SYSTEM_PARAMETER = re.compile(r"system(_prompt|_message)?|meta_instruction")


@dataclass(frozen=True)
class CapturedPrompt:
    """A prompt is a list of token ids and untokenized texts, with the ids that end the reply."""

    parts: list[int | str]
    stop_ids: frozenset[int]


@dataclass(frozen=True)
class ChatConvention:
    """A convention is one way in which a `chat()` method may take a conversation."""

    # If this is True, the last question has its own argument, and the rest is passed as `history`.
    separate_question: bool
    # This is the role name of an answer. None means that turns are (question, answer) pairs.
    assistant_role: str | None


CHAT_CONVENTIONS = [
    ChatConvention(separate_question=True, assistant_role=None),
    ChatConvention(separate_question=True, assistant_role="assistant"),
    ChatConvention(separate_question=True, assistant_role="bot"),
    ChatConvention(separate_question=False, assistant_role="assistant"),
    ChatConvention(separate_question=False, assistant_role="bot"),
]


class ChatMethodProbe:
    """This class calls a model's `chat()` by one convention, and returns the prompt it builds."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, convention: ChatConvention
    ) -> None:
        self._model = _copy_without_layers(model)
        self._tokenizer = tokenizer
        self._convention = convention
        self._chat_parameters = inspect.signature(model.chat).parameters

        # Find the special tokens that the tokenizer puts around a text, such as BOS.
        with_special = tokenizer.encode("a", add_special_tokens=True)
        without_special = tokenizer.encode("a", add_special_tokens=False)
        text_start = with_special.index(without_special[0])
        self._prefix_ids = with_special[:text_start]
        self._suffix_ids = with_special[text_start + len(without_special) :]

    def capture_prompt(self, system: str, question: str, history: Rounds) -> CapturedPrompt:
        """Return the prompt that `chat()` builds, with its texts left untokenized."""
        tokenizer = _PlaceholderTokenizer(self._tokenizer, self._prefix_ids, self._suffix_ids)
        call = self._run_until_generate(tokenizer, system, question, history)
        text_by_id = dict(enumerate(tokenizer.texts, _FIRST_PLACEHOLDER_ID))
        parts = [text_by_id.get(token_id, token_id) for token_id in call.input_ids]
        return CapturedPrompt(parts, call.stop_ids)

    def real_ids(self, question: str, history: Rounds) -> list[int]:
        """Return the ids that `chat()` builds with the real tokenizer, to check `prompt` by."""
        return self._run_until_generate(self._tokenizer, "", question, history).input_ids

    def _run_until_generate(
        self, tokenizer: object, system: str, question: str, history: Rounds
    ) -> "_GenerateCall":
        settings = self._setting_arguments(tokenizer)
        conversation = self._conversation_arguments(system, question, history)
        try:
            self._model.chat(**settings, **conversation)
        except _GenerateReached as reached:
            return reached.call
        raise ValueError("chat() returned without generating")

    def _setting_arguments(self, tokenizer: object) -> dict[str, object]:
        """Return the arguments of `chat()` other than the conversation."""
        parameters = self._chat_parameters
        arguments: dict[str, object] = {}
        if "tokenizer" in parameters:
            arguments["tokenizer"] = tokenizer
        # Some methods refuse any value for `stream`, so it is passed only to turn streaming off.
        if "stream" in parameters and parameters["stream"].default is True:
            arguments["stream"] = False
        if "generation_config" in parameters and hasattr(self._model, "generation_config"):
            arguments["generation_config"] = copy.copy(self._model.generation_config)
        return arguments

    def _conversation_arguments(
        self, system: str, question: str, history: Rounds
    ) -> dict[str, object]:
        """Return the arguments of `chat()` that carry the conversation."""
        assistant_role = self._convention.assistant_role
        turns = _history_as_turns(history, assistant_role)

        system_argument: dict[str, object] = {}
        system_parameter = next(filter(_SYSTEM_PARAMETER.fullmatch, self._chat_parameters), None)
        if system and system_parameter:
            system_argument[system_parameter] = system
        elif system and assistant_role:
            turns.insert(0, {"role": "system", "content": system})

        main_parameter = next(name for name in self._chat_parameters if name != "tokenizer")
        if self._convention.separate_question:
            return {main_parameter: question, "history": turns, **system_argument}
        turns.append({"role": "user", "content": question})
        return {main_parameter: turns, **system_argument}


def _history_as_turns(history: Rounds, assistant_role: str | None) -> list[object]:
    """Return the history as messages with roles, or as pairs if there is no assistant role."""
    if assistant_role is None:
        return list(history)
    turns: list[object] = []
    for question, answer in history:
        turns.append({"role": "user", "content": question})
        turns.append({"role": assistant_role, "content": answer})
    return turns


def _copy_without_layers(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy with the model's methods and settings only, so that nothing can really run."""
    shell = copy.copy(model)
    shell._modules = {}
    shell._buffers = {}
    # `model.device` is the device of the first parameter, so there has to be one.
    shell._parameters = {"anchor": nn.Parameter(torch.empty(0))}
    shell.generate = _intercept_generate
    shell.stream_generate = _intercept_generate
    shell.forward = _intercept_generate
    if hasattr(model, "generation_config"):
        shell.generation_config = copy.copy(model.generation_config)
        # These limits leave `chat()` no reason to truncate the prompt.
        vars(shell.generation_config).update(max_length=_FIRST_PLACEHOLDER_ID, max_new_tokens=1)
    return shell


@dataclass(frozen=True)
class _GenerateCall:
    """These are the arguments with which `chat()` called `generate`."""

    input_ids: list[int]
    stop_ids: frozenset[int]


class _GenerateReached(BaseException):
    """This interrupts `chat()`. It is not an `Exception`, because `chat()` might catch those."""

    def __init__(self, call: _GenerateCall) -> None:
        self.call = call


def _intercept_generate(inputs: Tensor | None = None, *_: object, **options: Any) -> NoReturn:
    """Stand in for `generate`, and raise the prompt and stop ids that it was called with."""
    if streamer := options.get("streamer"):
        streamer.end()  # `chat()` may be waiting for the streamer on another thread.
    if inputs is None:
        inputs = options["input_ids"]
    input_ids = torch.as_tensor(inputs).flatten().tolist()
    raise _GenerateReached(_GenerateCall(input_ids, _stop_ids_of(options)))


def _stop_ids_of(generate_options: dict[str, Any]) -> frozenset[int]:
    """Return the single real tokens at which a call of `generate` would stop."""
    eos_ids = generate_options.get("eos_token_id")
    candidates = list(eos_ids) if isinstance(eos_ids, list | tuple) else [eos_ids]
    for stop_word_ids in generate_options.get("stop_words_ids") or ():
        if len(stop_word_ids) == 1:
            candidates.append(stop_word_ids[0])
    return frozenset(filter(_is_real_id, candidates))


def _is_real_id(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and value < _FIRST_PLACEHOLDER_ID


class _PlaceholderTokenizer:
    """This tokenizer encodes each text as one placeholder id, and keeps the text in `texts`.

    Everything other than encoding is passed on to the real tokenizer.
    """

    def __init__(
        self, real: PreTrainedTokenizerBase, prefix_ids: list[int], suffix_ids: list[int]
    ) -> None:
        self.texts: list[str] = []
        self._real = real
        self._prefix_ids = prefix_ids
        self._suffix_ids = suffix_ids

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)

    def encode(
        self, text: str, add_special_tokens: bool = True, **options: object
    ) -> list[int] | Tensor:
        if options.get("return_tensors"):
            input_ids: Tensor = self(text, add_special_tokens, **options)["input_ids"]
            return input_ids
        return self._encode_text(text, add_special_tokens)

    def __call__(
        self, text: str | list[str], add_special_tokens: bool = True, **options: object
    ) -> BatchEncoding:
        tensor_type = options.get("return_tensors")
        batch = [text] if isinstance(text, str) else text
        input_ids = [self._encode_text(str(item), add_special_tokens) for item in batch]
        attention_mask = [[1] * len(row) for row in input_ids]
        if isinstance(text, str) and not tensor_type:
            return BatchEncoding({"input_ids": input_ids[0], "attention_mask": attention_mask[0]})
        return BatchEncoding(
            {"input_ids": input_ids, "attention_mask": attention_mask}, tensor_type=tensor_type
        )

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        placeholder_id = _FIRST_PLACEHOLDER_ID + len(self.texts)
        self.texts.append(text)
        ids = [placeholder_id] if text else []
        if add_special_tokens:
            return self._prefix_ids + ids + self._suffix_ids
        return ids
