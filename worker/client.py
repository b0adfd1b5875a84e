"""The engine client is all that a server may ask of a worker. It is not the library's interface."""

import copy
from typing import TYPE_CHECKING

from streaming import TokenStreamer
from worker.engine.engine import Engine
from worker.engine.stats import EngineStats, StatLogger
from worker.errors import UnavailableError, UnknownModelError
from worker.inputs.prepared import PreparedRequest
from worker.request_types.generation import GenerationRequest, Prompt
from worker.request_types.limits import RequestLimits

if TYPE_CHECKING:  # Importing it imports transformers, which takes seconds.
    from worker.inputs.processor import InputProcessor


class EngineClient:
    """A client prepares requests for the base model or one LoRA adapter, and submits them.

    Any thread may use it. The methods that take text or token ids can be slow, so they must not be
    called on an event loop.
    """

    def __init__(self, input_processors: dict[str, "InputProcessor"], engine: Engine) -> None:
        """`input_processors` has the base model's first, and then each adapter's, by name."""
        self.adapter: str | None = None
        self._engine = engine
        self._input_processors = input_processors  # Adapters may come and go.
        # A client for an adapter keeps that one, even if it is replaced or unloaded meanwhile.
        self._adapter_processor: InputProcessor | None = None

    @property
    def adapters(self) -> list[str]:
        return list(self._input_processors)[1:]

    def for_model(self, model: str | None) -> "EngineClient":
        """Return a client for the named adapter. With no adapters, any name means the model."""
        if model in (None, *list(self._input_processors)[:1]) or not self.adapters:
            return self
        return self.for_adapter(model)

    def for_adapter(self, name: str | None) -> "EngineClient":
        client = copy.copy(self)
        client.adapter = name
        client._adapter_processor = self._input_processors.get(name or "")
        if client._adapter_processor is None:
            raise UnknownModelError(list(self._input_processors))
        return client

    def prepare(self, request: GenerationRequest, limits: RequestLimits) -> PreparedRequest:
        """Render and tokenize a request's prompts, and compile its grammars. Nothing is queued."""
        return self._input_processor.prepare(request, limits)

    def submit(self, prepared: PreparedRequest) -> list[TokenStreamer]:
        """Queue a request's sequences in the engine, and return a token stream for each."""
        return self._engine.submit(prepared.engine_requests)

    def tokenize(
        self, prompt: Prompt, add_special_tokens: bool = True, limits: RequestLimits | None = None
    ) -> list[int]:
        """Return the ids that generation would use, whether or not they fit the context."""
        return self._input_processor.encode(prompt, add_special_tokens, limits=limits)

    def detokenize(self, token_ids: list[int], field: str) -> str:
        """Return the text of the ids, with special tokens. An error names the request's `field`."""
        tokenizer = self._input_processor.tokenizer
        tokenizer.require_in_vocabulary(token_ids, field)
        return tokenizer.decode(token_ids, keep_special=True)

    def token_offsets(self, text: str, token_ids: list[int]) -> list[int]:
        """Return the position in `text` at which each of its tokens starts."""
        return self._input_processor.tokenizer.token_offsets(text, token_ids)

    def token_bytes(self, token_id: int) -> bytes:
        """Return a token's bytes, which may be only part of a UTF-8 character."""
        return self._input_processor.tokenizer.token_bytes(token_id)

    def tokenizer_info(self) -> dict[str, str | None]:
        """Return the tokenizer's main special tokens, and the chat template."""
        hf_tokenizer = self._input_processor.tokenizer.hf_tokenizer
        return {
            "eos_token": getattr(hf_tokenizer, "eos_token", None),
            "bos_token": getattr(hf_tokenizer, "bos_token", None),
            "pad_token": getattr(hf_tokenizer, "pad_token", None),
            "chat_template": self._input_processor.renderer.template_source(),
        }

    def set_stat_logger(self, stat_logger: StatLogger) -> None:
        self._engine.stat_logger = stat_logger

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def stop(self, reason: str) -> None:
        """End every stream with an error, and take no more work."""
        self._engine.stop(reason)

    def close(self, reason: str) -> None:
        """Stop the engine, and drop the input processors, whose chat format may hold the model."""
        self.stop(reason)
        self._input_processors.clear()

    @property
    def _input_processor(self) -> "InputProcessor":
        processors = list(self._input_processors.values())
        if not processors:  # The client has been closed.
            raise UnavailableError(self.stats().failure)
        return self._adapter_processor or processors[0]
