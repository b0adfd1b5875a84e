"""Reading a prompt off a model's own `chat()`, which is stopped as it calls `generate`.

Its tokenizer gives one stand-in id for each whole text. So the prompt comes back as ids and texts,
which can be tokenised safely later, and is too short for `chat()` to drop old turns from it.
"""

import copy
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import BatchEncoding

Rounds = list[tuple[str, str]]

_FIRST_STAND_IN = 2**30  # beyond any vocabulary
_SYSTEM = re.compile(r"system(_prompt|_message)?|meta_instruction")


@dataclass(frozen=True)
class Prompt:
    parts: list[int | str]
    stop_ids: frozenset[int]


@dataclass(frozen=True)
class Convention:
    """A way in which `chat()` may want a conversation."""

    apart: bool  # the last question has an argument of its own
    answerer: str | None  # the role of an answer, or None for (question, answer) pairs


CONVENTIONS = [
    Convention(apart, answerer)
    for apart, answerers in ((True, (None, "assistant", "bot")), (False, ("assistant", "bot")))
    for answerer in answerers
]


class OwnChat:
    def __init__(self, model: Any, tokenizer: Any, convention: Convention) -> None:
        self._model = _hollow(model)
        self._tokenizer = tokenizer
        self._convention = convention
        self._takes = inspect.signature(model.chat).parameters
        framed, plain = (tokenizer.encode("a", add_special_tokens=add) for add in (True, False))
        at = framed.index(plain[0])
        self._frame = framed[:at], framed[at + len(plain) :]

    def prompt(self, system: str, question: str, history: Rounds) -> Prompt:
        tokenizer = _StandInTokenizer(self._tokenizer, *self._frame)
        ids, stop_ids = self._run(tokenizer, system, question, history)
        texts = dict(enumerate(tokenizer.texts, _FIRST_STAND_IN))
        return Prompt([texts.get(token, token) for token in ids], stop_ids)

    def real_ids(self, question: str, history: Rounds) -> list[int]:
        """What `chat()` makes with the real tokenizer, to check `prompt` against."""
        return self._run(self._tokenizer, "", question, history)[0]

    def _run(
        self, tokenizer: Any, system: str, question: str, history: Rounds
    ) -> tuple[list[int], frozenset[int]]:
        offered = {"tokenizer": tokenizer}
        if "stream" in self._takes and self._takes["stream"].default is True:
            offered["stream"] = False  # only then: some refuse any value for it
        if hasattr(self._model, "generation_config"):
            offered["generation_config"] = copy.copy(self._model.generation_config)
        given = {name: value for name, value in offered.items() if name in self._takes}
        try:
            self._model.chat(**given, **self._conversation(system, question, history))
        except _Reached as reached:
            return reached.ids, reached.stop_ids
        raise ValueError("chat() returned without generating")

    def _conversation(self, system: str, question: str, history: Rounds) -> dict[str, Any]:
        answerer = self._convention.answerer
        turns: list[Any] = list(history if answerer is None else _turns(history, answerer))
        arguments: dict[str, Any] = {}
        if system and (name := next(filter(_SYSTEM.fullmatch, self._takes), None)):
            arguments[name] = system
        elif system and answerer:
            turns.insert(0, {"role": "system", "content": system})
        first = next(name for name in self._takes if name != "tokenizer")
        if self._convention.apart:
            return {first: question, "history": turns, **arguments}
        return {first: [*turns, {"role": "user", "content": question}], **arguments}


def _turns(history: Rounds, answerer: str) -> Iterator[dict[str, str]]:
    for question, answer in history:
        yield {"role": "user", "content": question}
        yield {"role": answerer, "content": answer}


def _hollow(model: Any) -> Any:
    """The model's methods and settings without its layers, so that nothing can really run."""
    hollow = copy.copy(model)
    hollow._modules, hollow._buffers = {}, {}
    hollow._parameters = {"anchor": nn.Parameter(torch.empty(0))}  # gives it a device
    hollow.generate = hollow.stream_generate = hollow.forward = _generate
    if hasattr(model, "generation_config"):
        hollow.generation_config = copy.copy(model.generation_config)
        vars(hollow.generation_config).update(max_length=_FIRST_STAND_IN, max_new_tokens=1)
    return hollow


class _Reached(BaseException):
    """Not an Exception, which `chat()` might catch."""

    def __init__(self, ids: list[int], stop_ids: frozenset[int]) -> None:
        self.ids, self.stop_ids = ids, stop_ids


def _generate(inputs: Any = None, *_: object, **options: Any) -> None:
    if streamer := options.get("streamer"):
        streamer.end()  # chat() may be waiting for it on another thread
    ids = torch.as_tensor(options["input_ids"] if inputs is None else inputs).flatten().tolist()
    ends = options.get("eos_token_id")
    words = [word for word in options.get("stop_words_ids") or () if len(word) == 1]
    stops = [*(ends if isinstance(ends, list | tuple) else [ends]), *(word[0] for word in words)]
    raise _Reached(ids, frozenset(i for i in stops if isinstance(i, int) and i < _FIRST_STAND_IN))


class _StandInTokenizer:
    def __init__(self, real: Any, before: list[int], after: list[int]) -> None:
        self.texts: list[str] = []
        self._real, self._before, self._after = real, before, after

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> Any:
        if options.get("return_tensors"):
            return self(text, add_special_tokens, **options)["input_ids"]
        self.texts.append(text)
        ids = [_FIRST_STAND_IN + len(self.texts) - 1] if text else []
        return self._before + ids + self._after if add_special_tokens else ids

    def __call__(
        self, text: str | list[str], add_special_tokens: bool = True, **options: Any
    ) -> Any:
        single, tensors = isinstance(text, str), options.get("return_tensors")
        rows = [self.encode(str(t), add_special_tokens) for t in ([text] if single else text)]
        values = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        if single and not tensors:
            return BatchEncoding({name: value[0] for name, value in values.items()})
        return BatchEncoding(values, tensor_type=tensors)
