"""This module serves OpenAI's /v1/embeddings, and /v1/rerank as vLLM, Cohere and Jina have it."""

import asyncio
import base64
from functools import partial

import numpy as np
import numpy.typing as npt
from fastapi import APIRouter
from fastapi.responses import Response

from server.http.context import CurrentContext, RequestContext
from server.http.openapi import json_body
from server.http.responses import json_response
from worker.api import EmbeddingRequest, Json, PoolingJob, RequestError, RerankRequest

router = APIRouter(tags=["embeddings and rerank"])

_EMBEDDING_EXAMPLE = {"input": ["The well is deep.", "A river runs by it."]}
_RERANK_EXAMPLE = {
    "query": "How deep is it?",
    "documents": ["It rained.", "The well is 42 m deep."],
}


@router.post("/v1/embeddings", openapi_extra=json_body(EmbeddingRequest, _EMBEDDING_EXAMPLE))
async def embeddings(context: CurrentContext) -> Response:
    request, job = await context.prepare(EmbeddingRequest, _submit_embedding)
    vectors = await asyncio.wrap_future(job.future)
    data = []
    for index, vector in enumerate(vectors):
        encoded = partial(_encode_vector, vector, request.encoding_format)
        data.append({"object": "embedding", "index": index, "embedding": encoded})
    return await json_response({"object": "list", "data": data, **_summary(context, job)})


@router.post("/v1/rerank", openapi_extra=json_body(RerankRequest, _RERANK_EXAMPLE))
@router.post("/v2/rerank", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
async def rerank(context: CurrentContext) -> Response:
    request, job = await context.prepare(RerankRequest, _submit_rerank)
    scores = (await asyncio.wrap_future(job.future))[:, 0].tolist() if job else []
    texts = request.texts
    results = []
    for index in sorted(range(len(scores)), key=lambda index: -scores[index]):
        result: Json = {"index": index, "relevance_score": scores[index]}
        if request.return_documents:
            result["document"] = {"text": texts[index]}
        results.append(result)
    body = {"id": f"rerank-{context.response_id}", "results": results[: request.top_n or None]}
    return await json_response({**body, **_summary(context, job)})


def _submit_embedding(
    context: RequestContext, request: EmbeddingRequest
) -> tuple[EmbeddingRequest, PoolingJob]:
    _check_count(context, len(request.inputs), "input")
    return request, context.submit_for_pooling(request)


def _submit_rerank(
    context: RequestContext, request: RerankRequest
) -> tuple[RerankRequest, PoolingJob | None]:
    _check_count(context, len(request.documents), "documents")
    if not request.documents:  # A search that found nothing is no mistake.
        return request, None
    return request, context.submit_for_pooling(request)


def _check_count(context: RequestContext, count: int, field: str) -> None:
    limit = context.state.settings.max_inputs
    if count > limit:
        raise RequestError(f"it has {count} items, and --max-inputs is {limit}", field)


def _summary(context: RequestContext, job: PoolingJob | None) -> Json:
    num_tokens = job.num_tokens if job else 0
    usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
    return {"model": context.model_name, "usage": usage}


def _encode_vector(vector: npt.NDArray[np.float32], encoding_format: str) -> object:
    if encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
