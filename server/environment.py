"""This module reads the TOKENWELL_* environment variables, and warns of any that set nothing."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping

from worker.api import TokenwellError

VARIABLE_PREFIX = "TOKENWELL_"
# If a Kubernetes Service's name starts with "tokenwell", every pod gets "service link" variables
# such as TOKENWELL_SERVICE_HOST=10.0.0.1 and TOKENWELL_PORT=tcp://10.0.0.1:80.
_SERVICE_LINK_NAME = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT.*|PORT_\d+_[A-Z_]+)")
_SERVICE_LINK_VALUE = re.compile(r"(tcp|udp|sctp)://")


class SettingsError(TokenwellError):
    """A flag, a variable or the `.env` file has a mistake."""


def read_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the values of the TOKENWELL_* variables, by the setting's name."""
    values = {}
    for name, value in _tokenwell_variables(environment):
        if not _SERVICE_LINK_VALUE.match(value):
            values[name] = value
    return values


def unused_variable_warnings(
    environment: Mapping[str, str], setting_names: Collection[str]
) -> Iterator[str]:
    """Yield a warning for each variable that sets nothing. None quotes a value: it may be a key."""
    for name, value in _tokenwell_variables(environment):
        variable = VARIABLE_PREFIX + name.upper()
        if _SERVICE_LINK_VALUE.match(value):
            if name in setting_names:
                yield f"Ignoring {variable}, which Kubernetes has set to the address of a Service"
        elif name not in setting_names and not _SERVICE_LINK_NAME.fullmatch(variable):
            escaped = ascii(variable)[1:-1]  # The slice drops the quotes.
            hint = nearest_variable_hint(name, setting_names)
            yield f"Ignoring {escaped}: there is no such setting{hint}"


def nearest_variable_hint(name: str, setting_names: Collection[str]) -> str:
    """Return a remark that names the most similar variable, or "" if none is similar."""
    matches = difflib.get_close_matches(name, setting_names, n=1, cutoff=0.5)
    if not matches:
        return ""
    return f" (the nearest is {VARIABLE_PREFIX}{matches[0].upper()})"


def _tokenwell_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the setting's name and the value of each TOKENWELL_* variable that is not empty."""
    for variable, value in environment.items():
        if variable.upper().startswith(VARIABLE_PREFIX) and value:
            yield variable[len(VARIABLE_PREFIX) :].lower(), value
