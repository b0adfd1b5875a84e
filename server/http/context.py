"""A `RequestContext` is a route's handle on the HTTP request that it serves.

A route that generates text takes three steps:

1. It awaits `context.prepare(BodyClass, work)`, which parses the body and runs `work` in a thread.
2. In that thread, `work` calls `context.submit(...)`, which tokenizes and queues the sequences.
3. Back on the event loop, the route reads tokens from `context.generation`.

The middleware creates the context, and closes it when the response ends or the client leaves.
"""

import re
import uuid
from collections.abc import Callable
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from server.http.body import BodyReader
from server.http.generation import Generation
from server.http.lanes import WorkBudget
from server.http.limits import (
    BodyT,
    check_generation_size,
    estimate_template_seconds,
    parse_body,
)
from server.http.request_log import RequestLog
from server.http.served_models import choose_model
from server.http.state import ServerState
from worker.api import (
    EngineClient,
    GenerationRequest,
    PoolingClient,
    PoolingJob,
    PoolingRequest,
    PreparedRequest,
    QueueFullError,
    RequestLimits,
    Task,
    UnavailableError,
)

ResultT = TypeVar("ResultT")

SCOPE_KEY = "tokenwell.context"  # The ASGI scope holds the context under this key.
# A client's own X-Request-Id is used if it is 1 to 128 printable ASCII characters.
_VALID_REQUEST_ID = re.compile(r"[ -~]{1,128}")


class RequestContext:
    """The context ties together a request's body, its sequences in the engine, and its log line."""

    def __init__(
        self,
        state: ServerState,
        receive: Receive,
        *,
        method: str,
        path: str,
        client_request_id: str,
    ) -> None:
        self.state = state
        self.model = state.models[0]  # The request's body may choose another model, or an adapter.
        self._adapter_client: EngineClient | None = None
        self._pooling_job: PoolingJob | None = None
        self.response_id = uuid.uuid4().hex[:24]
        self.request_id = self.response_id
        if _VALID_REQUEST_ID.fullmatch(client_request_id):
            self.request_id = client_request_id
        self.body_reader = BodyReader(state, receive)
        self.log = RequestLog(self.request_id, method, path)
        self.generation = Generation(self.log, state.settings.max_stream_delay)
        self._budget = WorkBudget()

    @property
    def client(self) -> EngineClient | PoolingClient:
        return self._adapter_client or self.model.worker.client

    @property
    def engine_client(self) -> EngineClient:
        """Return the client of the chosen model or adapter, for a route that generates text."""
        assert isinstance(self.client, EngineClient)
        return self.client

    @property
    def adapter(self) -> str | None:
        return self._adapter_client.adapter if self._adapter_client else None

    @property
    def model_name(self) -> str:
        """Return the name of the adapter that serves this request, or else that of the model."""
        return self.adapter or self.model.name

    def choose(self, name: str | None, task: Task | None, *, strict: bool = False) -> None:
        """Let a model or an adapter serve this request. The arguments are `choose_model`'s."""
        self.model = choose_model(self.state.models, name, task, strict=strict)
        if name != self.model.name and name in self.model.names:
            self._adapter_client = self.engine_client.for_adapter(name)

    async def prepare(
        self, body_class: type[BodyT], work: Callable[["RequestContext", BodyT], ResultT]
    ) -> ResultT:
        """Parse the body and call `work` with it, both in a thread. Return what `work` returns.

        Meanwhile the request counts as waiting. `work` may be interrupted and started again in
        another lane, but never after its call of `submit` has queued anything.
        """
        state = self.state
        settings = state.settings
        if state.num_preparing >= settings.max_queue + settings.max_batch_size:
            raise QueueFullError.for_limit(settings.max_queue)

        def parse_and_work(budget: WorkBudget) -> ResultT:
            # Only the reader holds a waiting body, so that a disconnect frees it.
            data = self.body_reader.data
            self.raise_if_disconnected()
            self._budget = budget
            body = parse_body(settings, body_class, data)
            self.choose(body.model, body.task, strict=body.checks_model_name)
            budget.charge(estimate_template_seconds(body))
            return work(self, body)

        state.num_preparing += 1
        try:
            return await state.lanes.run(parse_and_work, is_slow=self.body_reader.is_large)
        finally:
            state.num_preparing -= 1
            self.body_reader.release()

    def limits(self, *, streamed: bool = False) -> RequestLimits:
        return RequestLimits(
            self.state.settings.max_reply_tokens,
            streamed,
            self.raise_if_disconnected,
            self._budget.charge,
            self._budget.charge_for_image,
        )

    def submit(self, request: GenerationRequest, *, streamed: bool) -> PreparedRequest:
        """Tokenize a request and queue its sequences. Call this from the `work` of `prepare`."""
        check_generation_size(self.state.settings, request)
        prepared = self.engine_client.prepare(request, self.limits(streamed=streamed))
        if health_error := self.state.health_error():
            raise UnavailableError(health_error)
        self.raise_if_disconnected()
        self.log.prompt_tokens = sum(map(len, prepared.prompts)) * request.n
        self.generation.attach(self.engine_client.submit(prepared))
        return prepared

    def submit_for_pooling(self, request: PoolingRequest) -> PoolingJob:
        """Queue the inputs of an embedder or a reranker. Call this from the `work` of `prepare`."""
        if health_error := self.state.health_error():
            raise UnavailableError(health_error)
        client = self.model.worker.client
        assert isinstance(client, PoolingClient)
        self._pooling_job = client.submit(request, self.raise_if_disconnected)
        self.log.prompt_tokens = self._pooling_job.num_tokens
        if self.generation.is_cancelled:  # The client left meanwhile, so `close` has missed this.
            self._pooling_job.future.cancel()
        return self._pooling_job

    def raise_if_disconnected(self) -> None:
        """End the `work` of `prepare` early if the client has left."""
        if self.generation.is_cancelled:
            raise ClientDisconnect

    def close(self) -> None:
        """Cancel whatever is unfinished, record the request's metrics, and write its log line."""
        self.generation.cancel()
        job = self._pooling_job
        if job is not None:
            job.future.cancel()
        self.body_reader.release()

        outcome = self.log.final_outcome()
        self.state.ended_requests += 1
        self.model.metrics.record_http_request(self.log.status, outcome)
        if outcome in ("stop", "length"):
            self.model.metrics.record_longest_sequence(self.generation.longest_sequence_length())

        self.log.write(
            body_bytes=self.body_reader.size,
            model=self.model.name
            if len(self.state.models) > 1 and self.log.prompt_tokens
            else None,
            adapter=self.adapter,
            reached_engine=self.generation.is_submitted or job is not None,
            queued_seconds=job.queued_seconds if job else self.generation.queued_seconds(),
        )


async def get_context(request: Request) -> RequestContext:
    """Return the context that the middleware created for this request."""
    context: RequestContext = request.scope[SCOPE_KEY]
    return context


# FastAPI passes the context to a route's parameter of this type.
CurrentContext = Annotated[RequestContext, Depends(get_context)]
