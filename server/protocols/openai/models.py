"""This module serves /v1/models, which lists the models and their LoRA adapters."""

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from server.http.context import CurrentContext
from server.http.served_models import ServedModel, choose_model
from server.http.state import ServerState
from worker.api import Json

router = APIRouter(tags=["openai"])


@router.get("/v1/models")
async def models(context: CurrentContext) -> Response:
    state = context.state
    cards = [_model_card(state, model, name) for model in state.models for name in model.names]
    return JSONResponse({"object": "list", "data": cards})


@router.get("/v1/models/{name:path}")
async def model(name: str, context: CurrentContext) -> Response:
    served = choose_model(context.state.models, name, task=None, strict=True)
    return JSONResponse(
        _model_card(context.state, served, name if name in served.names else served.name)
    )


def _model_card(state: ServerState, model: ServedModel, name: str) -> Json:
    card: Json = {
        "id": name,
        "object": "model",
        "created": state.started_at,
        "owned_by": "tokenwell",
        "max_model_len": model.worker.info.context_length,
        "task": model.worker.info.task,
    }
    if name != model.name:
        card["parent"] = model.name
    return card
