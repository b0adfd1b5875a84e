"""This module gets an image's bytes from its URL, and decodes them within the server's limits.

Each ValueError completes a sentence that starts with "image 2".
"""

import base64
import io
import time

import httpx
from PIL import Image, ImageOps, UnidentifiedImageError

from worker.options import format_size

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_MAX_REDIRECTS = 5
_FETCH_SECONDS = 10


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_bytes(url: str, allowed_hosts: list[str], max_bytes: int) -> bytes:
    if not is_data_url(url):
        return _fetch(url, allowed_hosts, max_bytes)
    header, _, payload = url.partition(",")
    payload = "".join(payload.split())  # The `base64` command wraps its lines.
    if len(payload.rstrip("=")) * 3 // 4 > max_bytes:
        raise _too_large(max_bytes)
    try:
        if header.lower().endswith(";base64"):
            return base64.b64decode(payload + "=" * (-len(payload) % 4), "-_", validate=True)
    except ValueError:
        pass
    raise ValueError("is not a data URL in base64")


def decode(data: bytes, max_pixels: int) -> Image.Image:
    """Return the picture in RGB as a viewer shows it: upright, and on white where it is clear."""
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)  # This reads only the header.
        is_too_large = image.width * image.height > max_pixels
        if not is_too_large:
            return _to_rgb(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        raise ValueError(f"is damaged, or is none of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        pass
    except Exception:  # Pillow raises many classes of error for a damaged file.
        raise ValueError("is damaged") from None
    raise ValueError(f"has more than {max_pixels} pixels (--max-image-pixels)")


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Converting a PNG of 16 bits would clip it to white.
        image = image.point(lambda value: value / 256)
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _fetch(url: str, allowed_hosts: list[str], max_bytes: int) -> bytes:
    """Download from an allowed host. Each redirect must lead to an allowed host too."""
    deadline = time.monotonic() + _FETCH_SECONDS
    headers = {"Accept-Encoding": "identity"}  # A compressed body could grow past the limit.
    try:
        target = httpx.URL(url)
        for _ in range(1 + _MAX_REDIRECTS):
            _require_allowed(target, allowed_hosts)
            seconds_left = _seconds_until(deadline)
            with httpx.stream("GET", target, headers=headers, timeout=seconds_left) as response:
                if response.next_request is None:
                    return _read_body(response, max_bytes, deadline)
                target = response.next_request.url
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ValueError(f"cannot be fetched ({type(error).__name__})") from None
    raise ValueError(f"is behind more than {_MAX_REDIRECTS} redirects")


def _require_allowed(url: httpx.URL, allowed_hosts: list[str]) -> None:
    """A host that is listed without a port is allowed only on the ports of HTTP and HTTPS."""
    if url.scheme not in ("http", "https"):
        raise ValueError("must be a data URL, or a URL of HTTP or HTTPS")
    if url.netloc.decode("ascii") not in allowed_hosts:
        raise ValueError(
            "is on a host that --image-hosts does not list, or redirects to one: send it as a "
            "data URL"
        )


def _read_body(response: httpx.Response, max_bytes: int, deadline: float) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise ValueError(f"cannot be fetched (status {response.status_code})")
    data = bytearray()
    for chunk in response.iter_raw():
        data += chunk
        if len(data) > max_bytes:
            raise _too_large(max_bytes)
        _seconds_until(deadline)
    return bytes(data)


def _seconds_until(deadline: float) -> float:
    seconds = deadline - time.monotonic()
    if seconds <= 0:
        raise ValueError(f"took more than {_FETCH_SECONDS} s to fetch")
    return seconds


def _too_large(max_bytes: int) -> ValueError:
    return ValueError(f"is larger than {format_size(max_bytes)} (--max-image-size)")
