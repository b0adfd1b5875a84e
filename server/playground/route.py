"""The playground's three files."""

from importlib.resources import files

from fastapi import APIRouter, Request
from fastapi.responses import Response

from server.http.access import PLAYGROUND_FILES

router = APIRouter(include_in_schema=False)

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"


async def playground_file(request: Request) -> Response:
    name = PLAYGROUND_FILES["/" + request.scope["path"].rpartition("/")[2]]
    return Response(
        files("server").joinpath("playground", name).read_bytes(),
        media_type=_TYPES[name.rpartition(".")[2]],
        headers={"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"},
    )


for path in PLAYGROUND_FILES:
    router.add_api_route(path, playground_file)
