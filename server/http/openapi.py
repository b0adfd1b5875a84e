"""Request bodies in the OpenAPI document. FastAPI cannot see them: the routes read their own."""

from fastapi import FastAPI

from worker.api import Json, RequestBody


def json_body(cls: type[RequestBody], example: Json) -> Json:
    """A route's `openapi_extra`."""
    schema = cls.model_json_schema(ref_template="#/components/schemas/{model}")
    content = {"application/json": {"schema": schema, "example": example}}
    errors = {"400": {"description": "Bad input"}, "429": {"description": "The queue is full"}}
    return {"requestBody": {"required": True, "content": content}, "responses": errors}


def describe_bodies(app: FastAPI) -> None:
    """Move the bodies' shared definitions to where their references point."""
    document = app.openapi()
    shared = document.setdefault("components", {}).setdefault("schemas", {})
    for path in document["paths"].values():
        for media in path.get("post", {}).get("requestBody", {}).get("content", {}).values():
            shared.update(media["schema"].pop("$defs", {}))


def describe_key(app: FastAPI) -> None:
    document = app.openapi()
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"key": []}]
