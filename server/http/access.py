"""This module decides who may call the server, by web origin and by API key."""

import hashlib
import hmac
import ipaddress

from starlette.datastructures import Headers

from server.http.errors import HTTPError
from server.settings import Settings

ASSETS_PREFIX = "/assets/"
_PUBLIC_PATHS = {"/", "/docs", "/docs/", "/openapi.json", "/health", "/metrics"}


def check_access(settings: Settings, path: str, headers: Headers) -> None:
    """Raise a 403 for a foreign web origin, or a 401 for a missing or wrong API key.

    `path` must be the ASGI path, because a URL built from the Host header can be forged.
    """
    origin = headers.get("origin")
    host = headers.get("host", "")
    if origin is not None and not _is_allowed_origin(settings, origin.lower(), host):
        raise HTTPError(403, "Requests from this web origin are refused (see --cors-origins).")

    if settings.api_key is None or path in _PUBLIC_PATHS or path.startswith(ASSETS_PREFIX):
        return
    if not _has_api_key(headers, settings.api_key.get_secret_value()):
        raise HTTPError(401, "The API key is missing or wrong: send `Authorization: Bearer <key>`.")


def is_loopback(host: str) -> bool:
    """Return True if the host is `localhost` or a loopback address."""
    address = _parse_ip_address(host)
    if address is None:
        return host.lower() == "localhost"
    return address.is_loopback


def _has_api_key(headers: Headers, api_key: str) -> bool:
    """Return True if the key is the bearer token, or is in Anthropic's `x-api-key` header."""
    candidates = []
    scheme, _, bearer_token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        candidates.append(bearer_token)
    if "x-api-key" in headers:
        candidates.append(headers["x-api-key"])
    expected = _digest(api_key)
    return any(hmac.compare_digest(_digest(key.strip()), expected) for key in candidates)


def _digest(key: str) -> bytes:
    """Return a hash of the key, so that the time of a comparison does not reveal its length."""
    return hashlib.sha256(key.encode()).digest()


def _is_allowed_origin(settings: Settings, origin: str, host: str) -> bool:
    """Return True if --cors-origins lists the origin, or if the origin is this server itself."""
    if origin in settings.origins or "*" in settings.origins:
        return True
    origin_host = origin.partition("://")[2]
    if origin_host != host.lower():
        return False
    if settings.api_key is not None:
        return True
    # Any site can point its own domain at this machine (DNS rebinding). Without an API key, a
    # matching domain therefore proves nothing, and only localhost and IP addresses are trusted.
    hostname = _without_port(host)
    return is_loopback(hostname) or _parse_ip_address(hostname) is not None


def _without_port(host: str) -> str:
    """Return the name or address in a Host header such as `example.com:80` or `[::1]:80`."""
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0]


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
