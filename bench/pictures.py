"""Make pictures, and chat messages that carry them."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def picture(seed: int, size: tuple[int, int] = (150, 100)) -> Image.Image:
    """Return a picture of coloured blocks. Each seed gives another."""
    blocks = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST)


def disc(colour: str, size: tuple[int, int] = (640, 160)) -> Image.Image:
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] // 2, size[1] // 2), min(size) * 0.4, fill=colour)
    return image


def file_bytes(image: Image.Image, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", **options)
    return buffer.getvalue()


def data_url(image_or_bytes: Image.Image | bytes) -> str:
    data = image_or_bytes if isinstance(image_or_bytes, bytes) else file_bytes(image_or_bytes)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def user_message(*parts: str | Image.Image | dict[str, str]) -> dict[str, Any]:
    """Return an OpenAI message. A part is a text, a picture, or a dict that has an image's URL."""
    content: list[dict[str, Any]] = []
    for part in parts:
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        else:
            source = part if isinstance(part, dict) else {"url": data_url(part)}
            content.append({"type": "image_url", "image_url": source})
    return {"role": "user", "content": content}
