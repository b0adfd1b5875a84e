"""The playground and /docs. All that they load is served from here."""

from importlib.resources import files

import nh3
from fastapi import APIRouter, HTTPException
from fastapi.responses import RedirectResponse, Response
from markdown_it import MarkdownIt
from pydantic import Field

from server.http.access import ASSETS
from server.http.exchange import CurrentExchange, Exchange
from server.http.responses import json_response
from worker.api import RequestBody

router = APIRouter(include_in_schema=False)

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_FILES = {
    file.name: file
    for folder in (files("server.playground"), files("fastapi_offline") / "static")
    for file in folder.iterdir()
    if file.name.rpartition(".")[2] in _TYPES
}
_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"
# HTML in a reply is shown as text, and an image as a link: to load one would tell its host.
# References to links would let a short text grow with the square of its length.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True}).disable(["image", "reference"])
_CLEANER = nh3.Cleaner(
    attributes={**nh3.ALLOWED_ATTRIBUTES, "code": {"class"}},  # it names a code block's language
    url_schemes={"http", "https", "mailto"},
    url_relative="deny",
    set_tag_attribute_values={"a": {"target": "_blank"}},
)


class MarkdownRequest(RequestBody):
    text: str = Field(max_length=50_000)


@router.post("/markdown")
async def markdown(exchange: CurrentExchange) -> Response:
    return await json_response({"html": await exchange.prepare(MarkdownRequest, _render)})


def _render(_: Exchange, request: MarkdownRequest) -> str:
    tokens = _MARKDOWN.parse(request.text)
    # Markdown wraps a list's items in <p> only once the list has a blank line. Wrapping them from
    # the start keeps the shape of a growing reply, and so a reader's selection in it.
    for token in tokens:
        token.hidden = False
    return _CLEANER.clean(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {}))


@router.get(ASSETS + "{name}")
def asset(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return Response(
        _FILES[name].read_bytes(),
        media_type=_TYPES[name.rpartition(".")[2]],
        headers={"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"},
    )


@router.get("/")
def playground() -> Response:
    return asset("index.html")


@router.get("/docs")
def docs() -> Response:
    return asset("docs.html")


@router.get("/docs/")
def docs_with_slash() -> Response:
    """The address is relative, so that it holds behind a proxy that adds a prefix."""
    return RedirectResponse("../docs")
