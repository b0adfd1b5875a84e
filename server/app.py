"""The FastAPI application."""

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response

from server.http.errors import error_response
from server.http.gate import Gate
from server.http.openapi import describe_bodies
from server.http.state import Service
from server.playground import route as playground
from server.protocols import generate, status, tokenize
from server.protocols.openai import chat, completions


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="Tokenwell",
        summary="Streams tokens from a Hugging Face causal language model.",
        redoc_url=None,
        redirect_slashes=False,
    )
    for module in (generate, chat, completions, tokenize, status, playground):
        app.include_router(module.router)
    describe_bodies(app)
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(Gate, service=service)
    if origins := service.settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    return app


async def _no_such_route(request: Request, error: Exception) -> Response:
    return error_response(request.scope["path"], error)
