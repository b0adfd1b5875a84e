"""This module assembles the FastAPI application from the routes and the middleware."""

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from server import VERSION
from server.http.context import get_context
from server.http.errors import HTTPError, error_response, loggable_reason
from server.http.middleware import RequestMiddleware
from server.http.openapi import document_api_key, hoist_body_schemas
from server.http.state import ServerState
from server.playground import route as playground
from server.protocols import adapters, generate, pooling, status, tokenize
from server.protocols.anthropic import route as anthropic
from server.protocols.openai import chat, completions, models
from server.protocols.openai.responses import route as responses
from server.protocols.unknown_routes import advice_for

_ROUTERS = (
    generate.router,
    chat.router,
    completions.router,
    responses.router,
    pooling.router,
    models.router,
    adapters.router,
    anthropic.router,
    tokenize.router,
    status.router,
    playground.router,
)


def create_app(state: ServerState) -> FastAPI:
    app = FastAPI(
        title="Tokenwell",
        summary="Streams tokens from a Hugging Face causal language model.",
        version=VERSION,
        docs_url=None,  # FastAPI's page loads scripts from the network, so we serve our own.
        redoc_url=None,
        redirect_slashes=False,
    )
    for router in _ROUTERS:
        app.include_router(router)

    hoist_body_schemas(app)
    if state.settings.api_key:
        document_api_key(app)

    app.add_exception_handler(HTTPException, _handle_routing_error)
    app.add_middleware(RequestMiddleware, state=state)
    if origins := state.settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    return app


async def _handle_routing_error(request: Request, error: Exception) -> Response:
    """Return the response for an unknown path or a wrong method. A 404 says what to use instead."""
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code == 404:
        advice = advice_for(path, request.app.openapi()["paths"])
        error = HTTPError(404, f"There is no such route. {advice}")
    context = await get_context(request)
    context.log.reason = loggable_reason(error)
    return error_response(path, error)
