"""/v1/models."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from server.http.exchange import CurrentExchange
from server.http.state import State
from worker.api import Json

router = APIRouter(tags=["openai"])


@router.get("/v1/models")
async def models(exchange: CurrentExchange) -> Response:
    return JSONResponse(
        {"object": "list", "data": [_card(exchange.state, name) for name in exchange.state.models]}
    )


@router.get("/v1/models/{name:path}")
async def model(name: str, exchange: CurrentExchange) -> Response:
    state = exchange.state
    return JSONResponse(_card(state, state.client_for(name, True).adapter or state.models[0]))


def _card(state: State, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": state.started_at,
        "owned_by": "tokenwell",
        "max_model_len": state.info.context_length,
        **({"parent": state.models[0]} if name in state.info.adapters else {}),
    }
