"""What the server is, and how it is doing."""

from dataclasses import asdict

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from server import VERSION
from server.http.exchange import CurrentExchange
from server.http.metrics import exposition

router = APIRouter(tags=["status"])


@router.get("/health", responses={503: {"description": "Stuck, dead or shutting down"}})
async def health(exchange: CurrentExchange) -> Response:
    if ailment := exchange.state.ailment():
        return JSONResponse({"status": "unavailable", "reason": ailment}, 503)
    return JSONResponse({"status": "ok"})


@router.get("/info")
async def info(exchange: CurrentExchange) -> Response:
    """The model, its type and device, the runner and kernels in use, and the start-up checks."""
    return JSONResponse({"version": VERSION, **asdict(exchange.state.info)})


@router.get("/metrics", response_class=Response)
async def metrics(exchange: CurrentExchange) -> Response:
    state = exchange.state
    state.metrics.refresh()
    text = exposition(state.metrics.registry, {"replica": state.replica} if state.replica else {})
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
