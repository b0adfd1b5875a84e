"""A custom tool takes free text in place of JSON arguments. Codex's patch tool is one.

Chat templates know only functions, so the model is shown a function of one string.
"""

import json
import re
from typing import Literal

from worker.api import Function, Json, RequestObject

_PARAMETER_NAME = "input"
# This matches the arguments up to the opening quote of their first value, as in `{"input": "`.
_STRING_OPENING = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*"')
# This matches as much of a JSON string's content as can be decoded without seeing more of it.
_DECODABLE_CONTENT = re.compile(
    r"""(?: [^"\\]+                               # plain characters
        | \\["\\/bfnrt]                           # a short escape
        | \\u(?![dD][89abAB])[0-9a-fA-F]{4}       # a Unicode escape that is no high surrogate
        | \\u[0-9a-fA-F]{4}                       # a high surrogate, once it is followed by
          (?: \\u[0-9a-fA-F]{4}                   #   the next Unicode escape,
            | (?=[^\\]|\\[^u]) )                  #   or by something that cannot become one
    )*+""",
    re.VERBOSE,
)


class CustomFormat(RequestObject):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


def custom_tool_as_function(
    name: str, description: str | None, input_format: CustomFormat | None
) -> Function:
    """Return a function of one string. It is strict, so that a call has that string and no more."""
    input_description = "The tool's whole input, as plain text."
    if input_format and input_format.definition:
        syntax = "regular expression" if input_format.syntax == "regex" else "Lark grammar"
        input_description += f" It must match this {syntax}:\n{input_format.definition}"
    parameters = {
        "type": "object",
        "properties": {_PARAMETER_NAME: {"type": "string", "description": input_description}},
        "required": [_PARAMETER_NAME],
        "additionalProperties": False,
    }
    return Function(name=name, description=description, parameters=parameters, strict=True)


def custom_input_as_arguments(text: str) -> Json:
    """Return the arguments with which the model would have passed this text to a custom tool."""
    return {_PARAMETER_NAME: text}


class CustomInputParser:
    """This parser extracts a custom tool's text from the JSON arguments, as they are streamed."""

    def __init__(self) -> None:
        self._buffer = ""
        self._string_started = False
        self._string_ended = False

    def feed(self, arguments_delta: str) -> str:
        """Take the next part of the arguments, and return the text that it completes."""
        if self._string_ended:
            return ""
        self._buffer += arguments_delta

        if not self._string_started:
            opening = _STRING_OPENING.match(self._buffer)
            if opening is None:
                return ""
            self._buffer = self._buffer[opening.end() :]
            self._string_started = True

        decodable = _DECODABLE_CONTENT.match(self._buffer)
        escaped_text = decodable[0] if decodable else ""
        self._buffer = self._buffer[len(escaped_text) :]
        self._string_ended = self._buffer.startswith('"')
        return str(json.loads(f'"{escaped_text}"', strict=False))
