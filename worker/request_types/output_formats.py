"""These fields ask for structured output, under OpenAI's, vLLM's, llama.cpp's and our names."""

import json
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from worker.errors import RequestError
from worker.request_types.base import List, RequestBody, RequestObject
from worker.request_types.json_values import Json, require_safe_json

FormatKind = Literal["schema", "regex", "choice", "grammar"]
FormatValue = Json | str | list[str]

_ANY_OBJECT_SCHEMA = {"type": "object"}
_MAX_SCHEMA_TEXT_DEPTH = 64  # A schema that is sent as JSON text may nest this deep.


@dataclass(frozen=True)
class OutputFormat:
    """An output format is the JSON schema, regex, choices or grammar that a reply must follow."""

    field: str  # An error about the format names this field of the request body.
    kind: FormatKind
    value: FormatValue
    # If this is true, a schema keyword that cannot be enforced is refused. It is otherwise skipped.
    strict: bool = False


def _parse_schema_text(schema: object) -> object:
    """Parse a schema that was sent as JSON text, and return any other as it is."""
    if not isinstance(schema, str):
        return schema
    try:
        parsed_schema = json.loads(schema)
        require_safe_json(parsed_schema, _MAX_SCHEMA_TEXT_DEPTH)
    except RecursionError:
        raise ValueError(f"it is nested more than {_MAX_SCHEMA_TEXT_DEPTH} deep") from None
    return parsed_schema


Schema = Annotated[Json, BeforeValidator(_parse_schema_text, json_schema_input_type=Json | str)]
Choices = Annotated[List[str], Field(min_length=1)]


class JsonSchema(RequestObject):
    """This is the `json_schema` object of OpenAI's `response_format`."""

    schema_: Json | None = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(JsonSchema):
    """This is OpenAI's `response_format`. The schema may also stand directly beside `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _require_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.schema_ is None:
            raise ValueError("type json_schema needs a json_schema object")
        return self

    def output_format(self) -> OutputFormat | None:
        """Return the format that this asks for, or None for plain text."""
        if self.type == "text":
            return None
        nested = self.json_schema or self
        schema: Json
        if nested.schema_ is not None:
            schema = nested.schema_
        elif self.schema_ is not None:
            schema = self.schema_
        elif self.type == "json_object":
            schema = _ANY_OBJECT_SCHEMA
        else:
            schema = {}  # The empty schema allows any JSON value.
        strict = nested.strict or self.strict
        return OutputFormat("response_format", "schema", schema, strict=strict)


class StructuredOutputs(RequestObject):
    """This is vLLM's `structured_outputs` object."""

    model_config = ConfigDict(extra="forbid")

    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False  # Whitespace is always fixed, so this has no effect.
    disable_fallback: bool = False
    disable_additional_properties: Literal[False] = False


class FormatFields(RequestBody):
    """A request may ask for structured output with any one of these fields."""

    response_format: ResponseFormat | None = None
    json_schema: Schema | None = Field(None, description="The output is JSON of this schema.")
    regex: str | None = Field(None, description="The whole output matches this expression.")
    choice: Choices | None = Field(None, description="The output is one of these.")
    grammar: str | None = Field(None, description="The output follows this GBNF or Lark grammar.")
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    structured_outputs: StructuredOutputs | None = None

    def output_format(self) -> OutputFormat | None:
        """Return the output format that the request asks for, or None if it asks for none.

        A client that talks to several servers may send one format under two names. RequestError is
        raised only if the formats differ.
        """
        formats = self._given_formats()
        if not formats:
            return None
        first = formats[0]
        for other in formats:
            if other.kind != first.kind or other.value != first.value:
                field_names = " and ".join(given.field for given in formats)
                raise RequestError(f"Give only one of {field_names}.")
        return first

    def _given_formats(self) -> list[OutputFormat]:
        """Return a format for each field that is set, with `response_format` first."""
        formats = []
        if self.response_format:
            openai_format = self.response_format.output_format()
            if openai_format:
                formats.append(openai_format)

        nested = self.structured_outputs or StructuredOutputs()
        any_object = _ANY_OBJECT_SCHEMA if nested.json_object else None
        candidates: list[tuple[str, FormatKind, FormatValue | None]] = [
            ("json_schema", "schema", self.json_schema),
            ("regex", "regex", self.regex),
            ("choice", "choice", self.choice),
            ("grammar", "grammar", self.grammar or None),  # llama.cpp's default is "".
            ("guided_json", "schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar or None),
            ("structured_outputs.json", "schema", nested.json_),
            ("structured_outputs.json_object", "schema", any_object),
            ("structured_outputs.regex", "regex", nested.regex),
            ("structured_outputs.choice", "choice", nested.choice),
            ("structured_outputs.grammar", "grammar", nested.grammar),
        ]
        for field, kind, value in candidates:
            if value is not None:
                formats.append(OutputFormat(field, kind, value))
        return formats
