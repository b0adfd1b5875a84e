"""Anthropic's API and OpenAI's Responses API both have content that is a list of parts."""

from collections.abc import Sequence

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from worker.api import Json, RequestObject, image_url_of


class ContentPart(RequestObject):
    """A part is a text or an image."""

    text: str = ""
    url_of_image: SkipJsonSchema[str] = Field("", exclude=True)

    @classmethod
    def _normalize_raw_fields(cls, data: Json) -> Json:
        url = image_url_of(data)
        if url is None and data.get("type") in ("image", "input_image"):
            raise ValueError("an image must be given by its URL or in base64, and not as a file id")
        return {**data, "url_of_image": url or ""}


def chat_content(parts: Sequence[ContentPart]) -> str | list[Json]:
    """Return parts as the content of a chat completion's message."""
    if not any(part.url_of_image for part in parts):
        return "\n".join(part.text for part in parts)
    content: list[Json] = []
    for part in parts:
        if part.url_of_image:
            content.append({"type": "image_url", "image_url": part.url_of_image})
        else:
            content.append({"type": "text", "text": part.text})
    return content
