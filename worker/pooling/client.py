"""This is all that a server may ask of a worker that holds an embedder or a reranker."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from worker.engine.stats import EngineStats, StatLogger
from worker.pooling.engine import PoolingEngine
from worker.pooling.job import PoolingJob
from worker.request_types.pooling import PoolingRequest

if TYPE_CHECKING:  # Importing it imports transformers, which takes seconds.
    from worker.pooling.inputs import PoolingInputProcessor


class PoolingClient:
    """Any thread may use a client, but `submit` is too slow for an event loop."""

    def __init__(self, input_processor: "PoolingInputProcessor", engine: PoolingEngine) -> None:
        self._tokenizer = input_processor.tokenizer
        self._input_processor = input_processor
        self._engine = engine

    def submit(
        self, request: PoolingRequest, check_cancelled: Callable[[], None] = lambda: None
    ) -> PoolingJob:
        """Tokenize a request and queue it. `check_cancelled` is called between the slow steps."""
        job = self._input_processor.prepare(request, check_cancelled)
        self._engine.submit(job)
        return job

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode_prompt(text, add_special_tokens, "prompt")

    def detokenize(self, token_ids: list[int], field: str) -> str:
        self._tokenizer.require_in_vocabulary(token_ids, field)
        return self._tokenizer.decode(token_ids, keep_special=True)

    def token_bytes(self, token_id: int) -> bytes:
        return self._tokenizer.token_bytes(token_id)

    def set_stat_logger(self, stat_logger: StatLogger) -> None:
        self._engine.stat_logger = stat_logger

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def stop(self, reason: str) -> None:
        self._engine.stop(reason)

    def close(self, reason: str) -> None:
        self.stop(reason)
