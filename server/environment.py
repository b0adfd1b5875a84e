"""TOKENWELL_ variables and `.env` files: nothing in them is lost in silence."""

import difflib
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from dotenv.parser import parse_stream

from worker.errors import TokenwellError

PREFIX = "TOKENWELL_"
# What Kubernetes sets in every pod, for a Service whose name starts with tokenwell.
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT.*|PORT_\d+_[A-Z_]+)")
_LINK_VALUE = re.compile(r"(tcp|udp|sctp)://")


class SettingsError(TokenwellError):
    pass


def read_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Ours, by the setting's name."""
    return {name: value for name, value in _ours(environment) if not _LINK_VALUE.match(value)}


def complaints(environment: Mapping[str, str], known: Collection[str]) -> Iterator[str]:
    """About the variables that set nothing. Never a value: it may be a key."""
    for name, value in _ours(environment):
        key = PREFIX + name.upper()
        if _LINK_VALUE.match(value):
            if name in known:
                yield f"Ignoring {key}, which Kubernetes has set to the address of a Service"
        elif name not in known and not _SERVICE_LINK.fullmatch(key):
            yield f"Ignoring {ascii(key)[1:-1]}: there is no such setting{_nearest(name, known)}"


def read_dotenv(path: Path, known: Collection[str]) -> dict[str, str]:
    """Our entries of the file. Unlike pydantic's reader, this skips none of them."""
    if not path.is_file():
        return {}
    saved = path.read_bytes()
    try:
        text = saved.decode(json.detect_encoding(saved))
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SettingsError(f"{path} is not UTF-8 text: save it as UTF-8.")
    values = {}
    for entry in parse_stream(io.StringIO(text, newline=None)):
        where, key = f"{path}, line {entry.original.line}", (entry.key or "").upper()
        if entry.error and PREFIX in entry.original.string.upper():
            raise SettingsError(f"{where}: expected NAME=value, with any quotes closed.")
        if PREFIX not in key:
            continue
        name = key.removeprefix(PREFIX).lower()
        if entry.value is None:  # the rest of the line may be a key, so it is not quoted
            raise SettingsError(f"{where}: expected NAME=value.")
        if name not in known:
            raise SettingsError(
                f"{where}: there is no such setting as {key}{_nearest(name, known)}."
            )
        if entry.value.strip()[:1] in ("“", "‘", "„"):  # noqa: RUF001
            raise SettingsError(f"{where}: the value has curly quotes; use straight ones.")
        if entry.value.strip():
            values[name] = entry.value.strip()
    return values


def _ours(environment: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for key, value in environment.items():
        if key.upper().startswith(PREFIX) and value:
            yield key[len(PREFIX) :].lower(), value


def _nearest(name: str, known: Collection[str]) -> str:
    matches = difflib.get_close_matches(name, known, 1, cutoff=0.5)
    return "".join(f" (the nearest is {PREFIX}{match.upper()})" for match in matches)
