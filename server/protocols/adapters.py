"""This module serves vLLM's two routes that load and unload a LoRA adapter at run time."""

import asyncio
from typing import TYPE_CHECKING

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse, Response
from pydantic import Field

from server.http.context import CurrentContext, RequestContext
from server.http.errors import HTTPError
from server.http.openapi import json_body
from server.http.served_models import ServedModel
from worker.api import RequestBody, RequestError

if TYPE_CHECKING:  # Importing it imports torch, which takes seconds.
    from worker.api.model_worker import AdapterLoader

router = APIRouter(tags=["adapters"])


class UnloadLoRAAdapterRequest(RequestBody):
    task = None
    ignored_fields = frozenset({"lora_int_id"})

    lora_name: str = Field(pattern=r"^[\w.:/@+-]{1,128}$")


class LoadLoRAAdapterRequest(UnloadLoRAAdapterRequest):
    lora_path: str = Field(min_length=1, description="A folder within --lora-dir.")
    load_inplace: bool = Field(False, description="Replace an adapter that has this name.")


_LOAD_EXAMPLE = {"lora_name": "support", "lora_path": "support/checkpoint-500"}


@router.post(
    "/v1/load_lora_adapter", openapi_extra=json_body(LoadLoRAAdapterRequest, _LOAD_EXAMPLE)
)
async def load_adapter(context: CurrentContext) -> Response:
    request = await context.prepare(LoadLoRAAdapterRequest, lambda _, request: request)
    model = _model_for(context, request)
    for other in context.state.models:
        if request.lora_name == other.name or (
            other is not model and request.lora_name in other.names
        ):
            raise RequestError("a model, or another model's adapter, has that name", "lora_name")
    load = _loader_of(model).load
    await asyncio.to_thread(
        load, request.lora_name, request.lora_path, replaces=request.load_inplace
    )
    return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' added successfully.")


@router.post(
    "/v1/unload_lora_adapter",
    openapi_extra=json_body(UnloadLoRAAdapterRequest, {"lora_name": "support"}),
)
async def unload_adapter(context: CurrentContext) -> Response:
    request = await context.prepare(UnloadLoRAAdapterRequest, lambda _, request: request)
    await asyncio.to_thread(_loader_of(_model_for(context, request)).unload, request.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{request.lora_name}' removed successfully.")


def _model_for(context: RequestContext, request: UnloadLoRAAdapterRequest) -> ServedModel:
    """Return the model that the request names, or that has the adapter, or that can have any."""
    if request.model is not None:
        return context.model
    models = context.state.models
    candidates = [model for model in models if request.lora_name in model.names[1:]]
    candidates += [model for model in models if model.worker.adapter_loader]
    return (candidates or models)[0]


def _loader_of(model: ServedModel) -> "AdapterLoader":
    if model.worker.adapter_loader is None:
        raise HTTPError(
            404,
            "Adapters cannot be changed while this server runs. Start it with --lora-dir FOLDER.",
        )
    return model.worker.adapter_loader
