"""The `.env` file, which python-dotenv parses and expands.

Its `dotenv_values` skips a line that it cannot parse, and expands an unset variable to nothing.
Either could start a server with no API key, so its two stages are called here one by one.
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

from server.environment import PREFIX, SettingsError, nearest

log = logging.getLogger(__name__)

DOTENV = Path(".env")
# The Hugging Face client reads these from the environment itself.
_HUB_PREFIXES = ("HF_", "HUGGING_FACE_", "HUGGINGFACE_")
_NEVER_PATHS = (f"{PREFIX}API_KEY", f"{PREFIX}CORS_ORIGINS", "HF_TOKEN")
# These may be meant in a quoted path: an escaped backslash, and a line break in a list.
_MEANT_ESCAPE = re.compile(r"\\\\|,(\\[nrt]|\s)+")
# A shell or cmd.exe would expand these, so one that is left in a value is probably a mistake.
_LIKE_A_VARIABLE = re.compile(r"\$\{\w+\}|^(\$[A-Z_][A-Z\d_]*|%[A-Z_]+%)([/\\]|$)")


@dataclass(frozen=True)
class Entry:
    """One NAME=value of the file. A message may name it, but never quotes its value."""

    key: str
    value: str
    where: str
    problem: str | None = None  # why the value must not be used


def read_dotenv(
    environment: Mapping[str, str], known: Collection[str], wanted: Collection[str]
) -> dict[str, str]:
    """Return the values that the file gives the `wanted` settings, by the setting's name."""
    entries: dict[str, Entry] = {}
    for entry in _read_entries(environment):
        key = entry.key.upper()
        if PREFIX not in key:
            continue
        name = key.removeprefix(PREFIX).lower()
        if name not in known:
            raise SettingsError(
                f"{entry.where}: there is no such setting as {key}{nearest(name, known)}."
            )
        if name in wanted and entry.value:
            entries[name] = entry
    for entry in entries.values():
        if entry.problem:
            raise SettingsError(f"{entry.where}: {entry.problem}.")
    return {name: entry.value for name, entry in entries.items()}


def export_dotenv(environment: MutableMapping[str, str]) -> None:
    """Set the file's Hugging Face variables, and log what in the file has no effect.

    This must run before huggingface_hub is imported, which is when it reads most of them.
    """
    entries = {entry.key: entry for entry in _read_entries(environment) if entry.value}
    ignored = []
    for key, entry in entries.items():
        if environment.get(key):
            continue
        for_hub = key.startswith(_HUB_PREFIXES)
        if not for_hub and PREFIX not in key.upper():
            if re.fullmatch(r"[A-Z\d]+(_[A-Z\d]+)+", key):  # another name may be part of a secret
                ignored.append(key)
            continue
        if entry.problem:
            log.warning("Ignoring %s: %s", entry.where, entry.problem)
            continue
        if _LIKE_A_VARIABLE.search(entry.value):
            hint = "Only ${NAME} is expanded, and only if NAME is set"
            log.warning("%s: %s is taken as it is written. %s", entry.where, key, hint)
        if for_hub:
            environment[key] = entry.value
            log.info("Using %s from %s", key, DOTENV)
    if ignored:
        log.info("Only TOKENWELL_ and HF_ lines of %s apply, not %s", DOTENV, ", ".join(ignored))


def _read_entries(environment: Mapping[str, str]) -> Iterator[Entry]:
    """Yield the file's entries. As in `load_dotenv`, the environment beats an earlier line."""
    earlier: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(_read_text(), newline=None)):
        source = binding.original.string
        blank_lines = source.removesuffix(source.lstrip()).count("\n")
        where = f"{DOTENV}, line {binding.original.line + blank_lines}"
        if binding.key is not None and binding.value is not None:
            entry = _entry(binding.key, binding, where, {**earlier, **environment})
            earlier[entry.key] = "" if entry.problem else entry.value
            yield entry
        elif binding.error and PREFIX in source.upper():
            hint = " A backslash escapes the quote after it." if '\\"' in source else ""
            raise SettingsError(f"{where}: expected NAME=value, with any quotes closed.{hint}")
        elif binding.key and PREFIX in binding.key.upper():
            raise SettingsError(f"{where}: expected NAME=value.")


def _read_text() -> str:
    if not DOTENV.is_file():
        return ""
    try:
        saved = DOTENV.read_bytes()
        text = saved.decode(json.detect_encoding(saved))
    except OSError as error:
        raise SettingsError(f"Cannot read {DOTENV}: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SettingsError(f"{DOTENV} is not UTF-8 text: save it as UTF-8.")
    return text


def _entry(key: str, binding: Binding, where: str, variables: Mapping[str, str]) -> Entry:
    value = binding.value or ""
    quote = binding.original.string.partition("=")[2].lstrip()[:1]
    if quote in ("'", '"') and key.upper() not in _NEVER_PATHS:
        value = _windows_path(binding) or value
    value = value.strip()
    if value.startswith(("“", "‘", "„")):  # noqa: RUF001
        return Entry(key, value, where, "the value has curly quotes; use straight ones")

    atoms = list(parse_variables(value))
    for atom in atoms:
        if isinstance(atom, Variable) and atom.default is None and not variables.get(atom.name):
            if quote == "'" or not atom.name.isidentifier():
                return Entry(key, value, where)  # a password may hold any characters
            problem = f"{key} refers to ${{{atom.name}}}, which is not set, or is empty"
            return Entry(key, value, where, problem)
    filled = {name: text for name, text in variables.items() if text}  # so that defaults apply
    return Entry(key, "".join(atom.resolve(filled) for atom in atoms).strip(), where)


def _windows_path(binding: Binding) -> str | None:
    r"""Return a quoted value with its backslashes kept, if it is a path such as "C:\temp\new"."""
    doubled = binding.original.string.replace("\\", "\\\\")
    as_written = next(parse_stream(io.StringIO(doubled))).value or ""
    return as_written if "\\" in _MEANT_ESCAPE.sub("", as_written) else None
