"""What the server is, and how it is doing."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from server.http.exchange import CurrentExchange
from server.http.state import Service
from server.protocols.openai.replies import require_model

router = APIRouter(tags=["status"])


@router.get("/health", responses={503: {"description": "Stuck, dead or shutting down"}})
async def health(exchange: CurrentExchange) -> Response:
    if ailment := exchange.service.ailment():
        return JSONResponse({"status": "unavailable", "reason": ailment}, 503)
    return JSONResponse({"status": "ok"})


@router.get("/info")
async def info(exchange: CurrentExchange) -> Response:
    """The model, its type and device, the runner and kernels in use, and the start-up checks."""
    return JSONResponse(asdict(exchange.service.worker.info))


@router.get("/metrics", response_class=Response)
async def metrics(exchange: CurrentExchange) -> Response:
    text = generate_latest(exchange.service.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/models", tags=["openai"])
async def models(exchange: CurrentExchange) -> Response:
    return JSONResponse({"object": "list", "data": [_card(exchange.service)]})


@router.get("/v1/models/{name:path}", tags=["openai"])
async def model(name: str, exchange: CurrentExchange) -> Response:
    require_model(exchange.service.settings, name)
    return JSONResponse(_card(exchange.service))


def _card(service: Service) -> dict[str, Any]:
    return {
        "id": service.settings.model_name,
        "object": "model",
        "created": service.started_at,
        "owned_by": "tokenwell",
        "max_model_len": service.worker.info.context_length,
    }
