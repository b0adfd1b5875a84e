"""This module serves the playground, /docs, and every file that they load."""

from importlib.resources import files
from importlib.resources.abc import Traversable

import nh3
from fastapi import APIRouter, HTTPException
from fastapi.responses import RedirectResponse, Response
from markdown_it import MarkdownIt
from pydantic import Field

from server.http.access import ASSETS_PREFIX
from server.http.context import CurrentContext, RequestContext
from server.http.responses import json_response
from worker.api import RequestBody

router = APIRouter(include_in_schema=False)

_MEDIA_TYPE_BY_EXTENSION = {"html": "text/html", "js": "text/javascript", "css": "text/css"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'"
)
# HTML in a reply is shown as text. An image is shown as a link, because loading it would contact
# its host. Link references are off: they let the HTML grow with the square of the text's length.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True}).disable(["image", "reference"])
_HTML_SANITIZER = nh3.Cleaner(
    attributes={**nh3.ALLOWED_ATTRIBUTES, "code": {"class"}},  # The class names the language.
    url_schemes={"http", "https", "mailto"},
    url_relative="deny",
    set_tag_attribute_values={"a": {"target": "_blank"}},
)


def _extension(file_name: str) -> str:
    return file_name.rpartition(".")[2]


def _find_assets() -> dict[str, Traversable]:
    """Return the playground's files and Swagger UI's, by name."""
    assets = {}
    for folder in (files("server.playground"), files("fastapi_offline") / "static"):
        for file in folder.iterdir():
            if _extension(file.name) in _MEDIA_TYPE_BY_EXTENSION:
                assets[file.name] = file
    return assets


_ASSETS = _find_assets()


class MarkdownRequest(RequestBody):
    text: str = Field(max_length=50_000)


@router.post("/markdown")
async def markdown(context: CurrentContext) -> Response:
    """Render a reply's Markdown as HTML that is safe to insert into the page."""
    html = await context.prepare(MarkdownRequest, _render_markdown)
    return await json_response({"html": html})


def _render_markdown(_: RequestContext, request: MarkdownRequest) -> str:
    tokens = _MARKDOWN.parse(request.text)
    # Markdown wraps a list's items in <p> only once the list has a blank line. Wrapping them from
    # the start keeps the shape of a growing reply, and so a reader's selection in it.
    for token in tokens:
        token.hidden = False
    html = _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
    return _HTML_SANITIZER.clean(html)


@router.get(ASSETS_PREFIX + "{name}")
def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    return Response(
        _ASSETS[name].read_bytes(),
        media_type=_MEDIA_TYPE_BY_EXTENSION[_extension(name)],
        headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY, "Cache-Control": "no-cache"},
    )


@router.get("/")
def playground() -> Response:
    return asset("index.html")


@router.get("/docs")
def docs() -> Response:
    return asset("docs.html")


@router.get("/docs/")
def docs_with_slash() -> Response:
    """Redirect to /docs. The address is relative, so it works behind a proxy that adds a prefix."""
    return RedirectResponse("../docs")
