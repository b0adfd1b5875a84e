"""A `ModelWorker` is a model, together with the one thread that loads and runs it."""

import atexit
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Self

from pydantic import ValidationError

from streaming import TokenStreamer
from worker.adapter_loading import AdapterLoader
from worker.client import EngineClient
from worker.engine.request import EngineRequest
from worker.errors import LoadError, RequestError, TokenwellError, first_validation_error
from worker.info import Info
from worker.loading.hardware import release_memory
from worker.ndjson import error_line, token_line
from worker.options import DEFAULT_MODEL, WorkerOptions
from worker.pooling.client import PoolingClient
from worker.pooling_startup import StartedPoolingEngine
from worker.request_types.generation import GenerateRequest
from worker.request_types.limits import RequestLimits
from worker.sharing import SharedResources
from worker.startup import StartedEngine, start_engine

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 30
_Started = StartedEngine | StartedPoolingEngine


class ModelWorker:
    """A model worker loads one model, and runs its engine on a thread of its own.

    It serves any number of threads at once, and batches their requests.

    `options` are the server's model flags, with underscores. A failure to load raises LoadError.
    `shared` is for the server, which loads several models.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] = DEFAULT_MODEL,
        dtype: str = "auto",
        device: str = "auto",
        *,
        shared: SharedResources | None = None,
        **options: Any,
    ) -> None:
        try:
            settings = WorkerOptions.model_validate(
                {"model_path": model_path, "dtype": dtype, "device": device, **options}
            )
        except ValidationError as error:
            raise LoadError(": ".join(first_validation_error(error))) from None
        loading: Future[_Started] = Future()
        self._thread = threading.Thread(
            target=_load_and_run,
            args=(settings, shared or SharedResources(), loading),
            name="tokenwell-engine",
            daemon=True,
        )
        self._thread.start()
        started = loading.result()
        self._info = started.info
        self.adapter_loader: AdapterLoader | None = None
        self.client: EngineClient | PoolingClient
        # A thread that is inside torch when the interpreter exits would abort the process.
        atexit.register(self.close)
        if isinstance(started, StartedPoolingEngine):
            self.client = started.client
            return
        self.engine = started.engine
        self.adapter_loader = started.adapter_loader
        self.client = EngineClient(started.input_processors, started.engine)
        try:
            _warm_up(started)
        except TokenwellError as error:
            self.close()
            raise LoadError(f"The model loaded, but cannot generate. {error}") from error

    @property
    def info(self) -> Info:
        if self.adapter_loader and isinstance(self.client, EngineClient):
            return replace(self._info, adapters=self.client.adapters)
        return self._info

    def generate(self, request: GenerateRequest) -> TokenStreamer:
        """Start generating. A bad request raises RequestError. The stream raises later errors."""
        if not isinstance(request, GenerateRequest):
            raise RequestError(
                f"generate takes a GenerateRequest, not a {type(request).__name__}: "
                'as in generate(GenerateRequest(prompt="Hello")).'
            )
        if not isinstance(self.client, EngineClient):
            raise RequestError(
                f"{self.info.model} is served to {self.info.task}, and cannot generate."
            )
        client = self.client.for_model(request.model)
        [streamer] = client.submit(client.prepare(request.to_generation_request(), RequestLimits()))
        return streamer

    def generate_stream(self, params: dict[str, Any]) -> Iterator[bytes]:
        """Yield the lines that /generate_stream sends for this body. An error is a line too."""
        try:
            with self.generate(GenerateRequest.parse(params)) as events:
                yield from map(token_line, events)
        except TokenwellError as error:
            yield error_line(str(error))

    def close(self) -> None:
        """End unfinished streams with an error, stop the engine thread, and free the model."""
        atexit.unregister(self.close)
        self.client.close("The model worker has been closed.")
        self.adapter_loader = None
        self._thread.join(_CLOSE_SECONDS)
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _warm_up(started: StartedEngine) -> None:
    """Generate two tokens, so that a model that cannot is refused before it is served."""
    log.info("Warming up")
    processor = started.input_processors[started.info.model]
    # A tokenizer may know more tokens than the model does.
    prompt = [token % processor.tokenizer.vocab_size for token in processor.encode("Hi")]
    request = EngineRequest(
        prompt[: started.info.context_length - 1],
        max_tokens=2,
        cache_salt=b"warm-up",
        adapter=processor.adapter_index,
    )
    [events] = started.engine.submit([request])
    list(events)


def _load_and_run(
    options: WorkerOptions, shared: SharedResources, loading: Future[_Started]
) -> None:
    # One thread does both, because the current CUDA device and OpenMP's team belong to a thread.
    try:
        started = start_engine(options, shared)
    except BaseException as error:
        loading.set_exception(error)
    else:
        loading.set_result(started)
        started.engine.run()
