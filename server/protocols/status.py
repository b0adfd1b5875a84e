"""These routes report the server's health, configuration and metrics."""

from dataclasses import asdict

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from server import VERSION
from server.http.context import CurrentContext
from server.http.metrics import render_metrics
from worker.api import Json

router = APIRouter(tags=["status"])


@router.get("/health", responses={503: {"description": "Stuck, dead or shutting down"}})
async def health(context: CurrentContext) -> Response:
    if health_error := context.state.health_error():
        return JSONResponse({"status": "unavailable", "reason": health_error}, status_code=503)
    return JSONResponse({"status": "ok"})


@router.get("/info")
async def info(context: CurrentContext) -> Response:
    """The model, its type and device, the runner and kernels in use, and the start-up checks.

    With several models these are the first's, and `models` has them for each.
    """
    models = context.state.models
    body: Json = {"version": VERSION, **asdict(models[0].worker.info)}
    if len(models) > 1:
        body["models"] = [{"name": model.name, **asdict(model.worker.info)} for model in models]
    return JSONResponse(body)


@router.get("/metrics", response_class=Response)
async def metrics(context: CurrentContext) -> Response:
    state = context.state
    extra_labels = {"replica": state.replica_name} if state.replica_name else {}
    text = render_metrics([model.metrics for model in state.models], extra_labels)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)
