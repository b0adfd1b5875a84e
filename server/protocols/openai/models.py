"""This module serves /v1/models, which lists the base model and its LoRA adapters."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from server.http.context import CurrentContext
from server.http.state import ServerState
from worker.api import Json

router = APIRouter(tags=["openai"])


@router.get("/v1/models")
async def models(context: CurrentContext) -> Response:
    cards = [_model_card(context.state, name) for name in context.state.model_names]
    return JSONResponse({"object": "list", "data": cards})


@router.get("/v1/models/{name:path}")
async def model(name: str, context: CurrentContext) -> Response:
    state = context.state
    adapter = state.engine_client_for(name, strict=True).adapter
    return JSONResponse(_model_card(state, adapter or state.settings.model_name))


def _model_card(state: ServerState, name: str) -> Json:
    card: Json = {
        "id": name,
        "object": "model",
        "created": state.started_at,
        "owned_by": "tokenwell",
        "max_model_len": state.model_info.context_length,
    }
    if name in state.model_info.adapters:
        card["parent"] = state.settings.model_name
    return card
