"""Who may call the server."""

import hashlib
import hmac
import ipaddress

from starlette.datastructures import Headers

from server.http.errors import Refusal
from server.settings import Settings

ASSETS = "/assets/"
_PUBLIC_PATHS = {"/", "/docs", "/docs/", "/openapi.json", "/health", "/metrics"}


def require_access(settings: Settings, path: str, headers: Headers) -> None:
    """`path` is the ASGI path: a URL built from the Host header can be made to lie."""
    origin = headers.get("origin")
    if origin is not None and not _is_welcome(settings, origin.lower(), headers.get("host", "")):
        raise Refusal(403, "Requests from this web origin are refused (see --cors-origins).")
    if settings.api_key is not None and path not in _PUBLIC_PATHS and not path.startswith(ASSETS):
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = [key] * (scheme.lower() == "bearer") + headers.getlist("x-api-key")[:1]
        right = _digest(settings.api_key.get_secret_value())
        if not any(hmac.compare_digest(_digest(key.strip()), right) for key in given):
            raise Refusal(
                401, "The API key is missing or wrong: send `Authorization: Bearer <key>`."
            )


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _is_welcome(settings: Settings, origin: str, host: str) -> bool:
    if origin in settings.origins or "*" in settings.origins:
        return True
    if origin.partition("://")[2] != host.lower():
        return False
    # Any site can point its own name at this machine, so a name proves nothing without a key.
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return settings.api_key is not None or is_loopback(name) or _address(name) is not None


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()  # so that the length does not show either
