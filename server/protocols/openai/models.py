"""/v1/models."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from server.http.errors import Refusal
from server.http.exchange import CurrentExchange
from server.http.state import State
from server.settings import Settings
from worker.intake.json_values import Json

router = APIRouter(tags=["openai"])


def require_model(settings: Settings, name: str | None) -> None:
    if settings.served_model_name and name not in (None, settings.served_model_name):
        message = f"This server has only the model {settings.served_model_name}."
        raise Refusal(404, message, "model_not_found")


@router.get("/v1/models")
async def models(exchange: CurrentExchange) -> Response:
    return JSONResponse({"object": "list", "data": [_card(exchange.state)]})


@router.get("/v1/models/{name:path}")
async def model(name: str, exchange: CurrentExchange) -> Response:
    require_model(exchange.state.settings, name)
    return JSONResponse(_card(exchange.state))


def _card(state: State) -> Json:
    return {
        "id": state.settings.model_name,
        "object": "model",
        "created": state.started_at,
        "owned_by": "tokenwell",
        "max_model_len": state.info.context_length,
    }
