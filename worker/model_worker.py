"""A model, and the one thread that loads and runs it."""

import atexit
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, Self

from pydantic import ValidationError

from streaming import TokenStreamer
from worker.client import EngineClient
from worker.engine.request import EngineRequest
from worker.errors import LoadError, RequestError, TokenwellError, first_problem
from worker.loading.hardware import release_memory
from worker.ndjson import error_line, token_line
from worker.options import DEFAULT_MODEL, WorkerOptions
from worker.request_types.generation import GenerateRequest
from worker.request_types.limits import RequestLimits
from worker.startup import Ready, start

log = logging.getLogger(__name__)

_CLOSE_SECONDS = 30


class ModelWorker:
    """Serves any number of threads at once, batching their requests.

    `options` are the server's model flags, with underscores. Raises LoadError.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str] = DEFAULT_MODEL,
        dtype: str = "auto",
        device: str = "auto",
        **options: Any,
    ) -> None:
        try:
            settings = WorkerOptions.model_validate(
                {"model_path": model_path, "dtype": dtype, "device": device, **options}
            )
        except ValidationError as error:
            raise LoadError(": ".join(first_problem(error))) from None
        loading: Future[Ready] = Future()
        self._thread = threading.Thread(
            target=_load_and_run, args=(settings, loading), name="tokenwell-engine", daemon=True
        )
        self._thread.start()
        ready = loading.result()
        self.info = ready.info
        self.client = EngineClient(ready.input_processors, ready.engine)
        atexit.register(self.close)  # a thread inside torch at exit aborts the interpreter
        try:
            _warm_up(ready)
        except TokenwellError as error:
            self.close()
            raise LoadError(f"The model loaded, but cannot generate. {error}") from error

    def generate(self, request: GenerateRequest) -> TokenStreamer:
        """Start generating. Raises RequestError for a bad request; later errors are streamed."""
        if not isinstance(request, GenerateRequest):
            raise RequestError(
                f"generate takes a GenerateRequest, not a {type(request).__name__}: "
                'as in generate(GenerateRequest(prompt="Hello")).'
            )
        client = self.client.for_model(request.model)
        return client.submit(client.prepare(request.order(), RequestLimits()))[0]

    def generate_stream(self, params: dict[str, Any]) -> Iterator[bytes]:
        """The lines that /generate_stream sends for this body. An error is a line too."""
        try:
            with self.generate(GenerateRequest.parse(params)) as events:
                yield from map(token_line, events)
        except TokenwellError as error:
            yield error_line(str(error))

    def close(self) -> None:
        """End unfinished streams with an error, stop the engine thread, and free the model."""
        atexit.unregister(self.close)
        self.client.close("The model worker has been closed.")
        self._thread.join(_CLOSE_SECONDS)
        release_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _warm_up(ready: Ready) -> None:
    log.info("Warming up")
    input_processor = ready.input_processors[ready.info.model]
    ids = [i % input_processor.tokenizer.vocab_size for i in input_processor.encode("Hi")]
    [events] = ready.engine.submit(
        [
            EngineRequest(
                ids[: ready.info.context_length - 1],
                max_tokens=2,
                cache_salt=b"warm-up",
                adapter=input_processor.adapter,
            )
        ]
    )
    list(events)


def _load_and_run(options: WorkerOptions, loading: Future[Ready]) -> None:
    # One thread for both: the CUDA device is per thread, and so is OpenMP's team.
    try:
        ready = start(options)
    except BaseException as error:
        loading.set_exception(error)
    else:
        loading.set_result(ready)
        ready.engine.run()
