"""Custom tools, which take free text in place of JSON arguments. Codex's patch tool is one.

Chat templates know only functions, so the model is shown a function of one string.
"""

import json
import re
from typing import Literal

from worker.api import Function, Json, RequestObject

_KEY = "input"
_BEFORE_STRING = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*"')
# Characters and whole escapes. The first half of a surrogate pair waits for what follows it.
_WHOLE_CHARACTERS = re.compile(
    r"""(?: [^"\\]+
        | \\["\\/bfnrt]
        | \\u(?![dD][89abAB])[0-9a-fA-F]{4}
        | \\u[0-9a-fA-F]{4} (?: \\u[0-9a-fA-F]{4} | (?=[^\\]|\\[^u]) )
    )*+""",
    re.VERBOSE,
)


class CustomFormat(RequestObject):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


def as_function(name: str, description: str | None, form: CustomFormat | None) -> Function:
    """Return a function of one string. It is strict, so that a call has that string and no more."""
    about = "The tool's whole input, as plain text."
    if form and form.definition:
        kind = "regular expression" if form.syntax == "regex" else "Lark grammar"
        about += f" It must match this {kind}:\n{form.definition}"
    parameters = {
        "type": "object",
        "properties": {_KEY: {"type": "string", "description": about}},
        "required": [_KEY],
        "additionalProperties": False,
    }
    return Function(name=name, description=description, parameters=parameters, strict=True)


def as_arguments(text: str) -> Json:
    return {_KEY: text}


class InputReader:
    """Takes the JSON arguments of a call in pieces, and gives the text of their string."""

    def __init__(self) -> None:
        self._unread = ""
        self._begun = False
        self._ended = False

    def feed(self, piece: str) -> str:
        if self._ended:
            return ""
        self._unread += piece
        if not self._begun:
            if not (opening := _BEFORE_STRING.match(self._unread)):
                return ""
            self._unread = self._unread[opening.end() :]
            self._begun = True
        whole = _WHOLE_CHARACTERS.match(self._unread)
        escaped = whole[0] if whole else ""
        self._unread = self._unread[len(escaped) :]
        self._ended = self._unread.startswith('"')
        return str(json.loads(f'"{escaped}"', strict=False))
