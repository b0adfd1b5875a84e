"""The FastAPI application."""

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from server import VERSION
from server.http.errors import Refusal, error_response, reason_for
from server.http.gate import Gate
from server.http.openapi import describe_bodies, describe_key
from server.http.state import State
from server.playground import route as playground
from server.protocols import generate, status, tokenize
from server.protocols.anthropic import route as anthropic
from server.protocols.missing import advice_for
from server.protocols.openai import chat, completions, models
from server.protocols.openai.responses import route as responses


def create_app(state: State) -> FastAPI:
    app = FastAPI(
        title="Tokenwell",
        summary="Streams tokens from a Hugging Face causal language model.",
        version=VERSION,
        docs_url=None,  # FastAPI's own page loads its scripts from the network
        redoc_url=None,
        redirect_slashes=False,
    )
    protocols = (generate, chat, completions, responses, models, anthropic, tokenize, status)
    for module in (*protocols, playground):
        app.include_router(module.router)
    describe_bodies(app)
    if state.settings.api_key:
        describe_key(app)
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(Gate, state=state)
    if origins := state.settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    return app


async def _no_such_route(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, HTTPException) and error.status_code == 404:
        advice = advice_for(path, request.app.openapi()["paths"])
        error = Refusal(404, f"There is no such route. {advice}")
    request.scope["tokenwell.exchange"].reason = reason_for(error)
    return error_response(path, error)
