"""TOKENWELL_ variables: none of them is lost in silence."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping

from worker.api import TokenwellError

PREFIX = "TOKENWELL_"
# What Kubernetes sets in every pod, for a Service whose name starts with tokenwell.
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT.*|PORT_\d+_[A-Z_]+)")
_LINK_VALUE = re.compile(r"(tcp|udp|sctp)://")


class SettingsError(TokenwellError):
    pass


def read_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the values of our variables, by the setting's name."""
    return {name: value for name, value in _ours(environment) if not _LINK_VALUE.match(value)}


def complaints(environment: Mapping[str, str], known: Collection[str]) -> Iterator[str]:
    """Yield a warning for each variable that sets nothing. None quotes a value: it may be a key."""
    for name, value in _ours(environment):
        key = PREFIX + name.upper()
        if _LINK_VALUE.match(value):
            if name in known:
                yield f"Ignoring {key}, which Kubernetes has set to the address of a Service"
        elif name not in known and not _SERVICE_LINK.fullmatch(key):
            yield f"Ignoring {ascii(key)[1:-1]}: there is no such setting{nearest(name, known)}"


def nearest(name: str, known: Collection[str]) -> str:
    """Return a remark that names the most similar variable, or nothing if none is similar."""
    matches = difflib.get_close_matches(name, known, 1, cutoff=0.5)
    return "".join(f" (the nearest is {PREFIX}{match.upper()})" for match in matches)


def _ours(environment: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for key, value in environment.items():
        if key.upper().startswith(PREFIX) and value:
            yield key[len(PREFIX) :].lower(), value
