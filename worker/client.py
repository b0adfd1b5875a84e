"""All that a server may ask of a worker. It is not part of the library's interface."""

import copy
from typing import TYPE_CHECKING

from streaming import TokenStreamer
from worker.engine.engine import Engine
from worker.engine.stats import EngineStats, StatLogger
from worker.errors import UnavailableError, UnknownModelError
from worker.inputs.prepared import PreparedRequest
from worker.request_types.generation import GenerationRequest, Prompt
from worker.request_types.limits import RequestLimits

if TYPE_CHECKING:  # it imports transformers, which takes seconds
    from worker.inputs.processor import InputProcessor


class EngineClient:
    """For any thread. What takes text or ids can be slow, and must stay off an event loop."""

    def __init__(self, input_processors: dict[str, "InputProcessor"], engine: Engine) -> None:
        self._input_processors, self._engine = dict(input_processors), engine
        self._names = list(input_processors)
        self.adapter: str | None = None

    def for_model(self, model: str | None) -> "EngineClient":
        """To an adapter. Where there are none, any name is the model's."""
        if model in (None, self._names[0]) or len(self._names) == 1:
            return self
        if model not in self._names:
            raise UnknownModelError(self._names)
        client = copy.copy(self)
        client.adapter = model
        return client

    def prepare(self, order: GenerationRequest, terms: RequestLimits) -> PreparedRequest:
        return self._input_processor.prepare(order, terms)

    def submit(self, prepared: PreparedRequest) -> list[TokenStreamer]:
        return self._engine.submit(prepared.engine_requests)

    def tokenize(self, prompt: Prompt, add_special_tokens: bool = True) -> list[int]:
        """The ids that generation would use, whether or not they fit the context."""
        return self._input_processor.encode(prompt, add_special_tokens)

    def detokenize(self, ids: list[int], field: str) -> str:
        self._input_processor.tokenizer.require_known(ids, field)
        return self._input_processor.tokenizer.decode(ids, keep_special=True)

    def token_offsets(self, text: str, ids: list[int]) -> list[int]:
        return self._input_processor.tokenizer.offsets(text, ids)

    def token_bytes(self, token: int) -> bytes:
        return self._input_processor.tokenizer.token_bytes(token)

    def tokenizer_info(self) -> dict[str, str | None]:
        names = ("eos_token", "bos_token", "pad_token")
        tokens = {
            name: getattr(self._input_processor.tokenizer.hf_tokenizer, name, None)
            for name in names
        }
        return {**tokens, "chat_template": self._input_processor.chat.template()}

    def set_stat_logger(self, stat_logger: StatLogger) -> None:
        self._engine.stat_logger = stat_logger

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def stop(self, reason: str) -> None:
        """End every stream with an error, and take no more work."""
        self._engine.stop(reason)

    def close(self, reason: str) -> None:
        self.stop(reason)
        self._input_processors.clear()  # a chat format may hold the model

    @property
    def _input_processor(self) -> "InputProcessor":
        if (input_processor := self._input_processors.get(self.adapter or self._names[0])) is None:
            raise UnavailableError(self.stats().failure)
        return input_processor
