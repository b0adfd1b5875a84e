"""This module adds request bodies to the OpenAPI document.

FastAPI cannot infer them, because the routes parse their own bodies. The docstrings of the routes
and of the body classes are published in that document, so notes for developers go in comments.
"""

from fastapi import FastAPI

from worker.api import Json, RequestBody

_ERROR_RESPONSES = {"400": "Bad input", "429": "The queue is full"}


def json_body(body_class: type[RequestBody], example: Json) -> Json:
    """Return the `openapi_extra` of a route that takes this class as its body."""
    schema = body_class.model_json_schema(ref_template="#/components/schemas/{model}")
    content = {"application/json": {"schema": schema, "example": example}}
    errors = {status: {"description": text} for status, text in _ERROR_RESPONSES.items()}
    return {"requestBody": {"required": True, "content": content}, "responses": errors}


def hoist_body_schemas(app: FastAPI) -> None:
    """Move the bodies' nested definitions to `components/schemas`, where their references point."""
    document = app.openapi()
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    for operations in document["paths"].values():
        request_body = operations.get("post", {}).get("requestBody", {})
        for media in request_body.get("content", {}).values():
            schemas.update(media["schema"].pop("$defs", {}))


def document_api_key(app: FastAPI) -> None:
    """Declare the bearer token, so that the page at /docs offers a field for it."""
    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}]
