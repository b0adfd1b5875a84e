"""This module reads the `.env` file, with python-dotenv's parser and its expansion of variables.

python-dotenv's own `dotenv_values` skips a line that it cannot parse, and expands an unset variable
to nothing. Either could start a server with no API key, so its two stages are called separately.
"""

import io
import json
import logging
import re
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from pathlib import Path

from dotenv.parser import Binding, parse_stream
from dotenv.variables import Variable, parse_variables

from server.environment import VARIABLE_PREFIX, SettingsError, nearest_variable_hint

log = logging.getLogger(__name__)

DOTENV = Path(".env")
# The Hugging Face client reads these from the environment itself.
_HUB_PREFIXES = ("HF_", "HUGGING_FACE_", "HUGGINGFACE_")
# These values are never Windows paths, so a backslash in them is always an escape.
_NEVER_PATHS = (f"{VARIABLE_PREFIX}API_KEY", f"{VARIABLE_PREFIX}CORS_ORIGINS", "HF_TOKEN")
_CURLY_QUOTES = ("“", "‘", "„")  # noqa: RUF001
# Only a name like SOME_VARIABLE is logged. Any other may be a line of a multi-line secret.
_LOGGABLE_NAME = re.compile(r"[A-Z\d]+(_[A-Z\d]+)+")
# These escapes are probably intended, even in a quoted Windows path.
_INTENDED_ESCAPE = re.compile(
    r"""\\\\                # an escaped backslash
      | ,(\\[nrt]|\s)+      # a line break after a comma, in a list of paths
    """,
    re.VERBOSE,
)
# A shell or cmd.exe would expand these, so one that is left in a value is probably a mistake.
_UNEXPANDED_VARIABLE = re.compile(
    r"""\$\{\w+\}                                       # ${NAME}, anywhere
      | ^(\$[A-Z_][A-Z\d_]* | %[A-Z_]+%) ([/\\]|$)      # $NAME or %NAME%, at the start of a path
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class _Entry:
    """An entry is one NAME=value of the file. A message may name it, but never quotes its value."""

    key: str
    value: str
    location: str  # This names the file and the line, for messages.
    problem: str | None = None  # If this is set, it says why the value must not be used.


def read_dotenv(
    environment: Mapping[str, str], setting_names: Collection[str], wanted: Collection[str]
) -> dict[str, str]:
    """Return the values that the file gives the `wanted` settings, by the setting's name."""
    entries: dict[str, _Entry] = {}
    for entry in _read_entries(environment):
        key = entry.key.upper()
        if VARIABLE_PREFIX not in key:
            continue
        name = key.removeprefix(VARIABLE_PREFIX).lower()
        if name not in setting_names:
            hint = nearest_variable_hint(name, setting_names)
            raise SettingsError(f"{entry.location}: there is no such setting as {key}{hint}.")
        if name in wanted and entry.value:
            entries[name] = entry

    # A problem matters only in an entry that is used, and not in one that a later line replaces.
    for entry in entries.values():
        if entry.problem:
            raise SettingsError(f"{entry.location}: {entry.problem}.")
    return {name: entry.value for name, entry in entries.items()}


def export_dotenv(environment: MutableMapping[str, str]) -> None:
    """Set the file's Hugging Face variables, and log what in the file has no effect.

    This must run before huggingface_hub is imported, which is when it reads most of them.
    """
    entries = {entry.key: entry for entry in _read_entries(environment) if entry.value}
    ignored_keys = []
    for key, entry in entries.items():
        if environment.get(key):
            continue
        is_hub_variable = key.startswith(_HUB_PREFIXES)
        if not is_hub_variable and VARIABLE_PREFIX not in key.upper():
            if _LOGGABLE_NAME.fullmatch(key):
                ignored_keys.append(key)
            continue
        if entry.problem:
            log.warning("Ignoring %s: %s", entry.location, entry.problem)
            continue
        if _UNEXPANDED_VARIABLE.search(entry.value):
            hint = "Only ${NAME} is expanded, and only if NAME is set"
            log.warning("%s: %s is taken as it is written. %s", entry.location, key, hint)
        if is_hub_variable:
            environment[key] = entry.value
            log.info("Using %s from %s", key, DOTENV)

    if ignored_keys:
        names = ", ".join(ignored_keys)
        log.info("Only TOKENWELL_ and HF_ lines of %s apply, not %s", DOTENV, names)


def _read_entries(environment: Mapping[str, str]) -> Iterator[_Entry]:
    """Yield the file's entries, and raise at a malformed line that is meant for Tokenwell.

    A value may refer to the environment or to an earlier line. As in python-dotenv's
    `load_dotenv`, the environment takes precedence.
    """
    earlier_values: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(_read_file(), newline=None)):
        source = binding.original.string
        location = _locate(binding)
        if binding.key is not None and binding.value is not None:
            variables = {**earlier_values, **environment}
            entry = _expand_entry(binding.key, binding, location, variables)
            earlier_values[entry.key] = "" if entry.problem else entry.value
            yield entry
        elif binding.error and VARIABLE_PREFIX in source.upper():
            hint = " A backslash escapes the quote after it." if '\\"' in source else ""
            raise SettingsError(f"{location}: expected NAME=value, with any quotes closed.{hint}")
        elif binding.key and VARIABLE_PREFIX in binding.key.upper():
            raise SettingsError(f"{location}: expected NAME=value.")


def _locate(binding: Binding) -> str:
    """Return the file and line of a binding. The parser counts blank lines before it as its own."""
    source = binding.original.string
    leading_whitespace = source.removesuffix(source.lstrip())
    line = binding.original.line + leading_whitespace.count("\n")
    return f"{DOTENV}, line {line}"


def _read_file() -> str:
    """Return the file's text, or "" if there is no file. Windows editors' UTF-16 is accepted."""
    if not DOTENV.is_file():
        return ""
    not_text = SettingsError(f"{DOTENV} is not UTF-8 text: save it as UTF-8.")
    try:
        data = DOTENV.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SettingsError(f"Cannot read {DOTENV}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in text:
        raise not_text
    return text


def _expand_entry(
    key: str, binding: Binding, location: str, variables: Mapping[str, str]
) -> _Entry:
    """Return a binding as an entry, with each ${NAME} in its value replaced."""
    value = binding.value or ""
    value_as_written = binding.original.string.partition("=")[2].lstrip()
    if value_as_written.startswith(("'", '"')) and key.upper() not in _NEVER_PATHS:
        value = _as_windows_path(binding) or value
    value = value.strip()
    if value.startswith(_CURLY_QUOTES):
        return _Entry(key, value, location, "the value has curly quotes; use straight ones")

    # An empty variable counts as unset, so that the default in ${NAME:-default} applies.
    set_variables = {name: text for name, text in variables.items() if text}
    atoms = list(parse_variables(value))
    for atom in atoms:
        if isinstance(atom, Variable) and atom.default is None and atom.name not in set_variables:
            if value_as_written.startswith("'") or not atom.name.isidentifier():
                return _Entry(key, value, location)  # A password may hold any characters.
            problem = f"{key} refers to ${{{atom.name}}}, which is not set, or is empty"
            return _Entry(key, value, location, problem)
    expanded = "".join(atom.resolve(set_variables) for atom in atoms)
    return _Entry(key, expanded.strip(), location)


def _as_windows_path(binding: Binding) -> str | None:
    r"""Return a quoted value with its backslashes kept, if it is a path such as "C:\temp\new"."""
    # Parse again with literal backslashes. One that is not a deliberate escape marks a path.
    escaped_source = binding.original.string.replace("\\", "\\\\")
    literal_value = next(parse_stream(io.StringIO(escaped_source))).value or ""
    if "\\" in _INTENDED_ESCAPE.sub("", literal_value):
        return literal_value
    return None
