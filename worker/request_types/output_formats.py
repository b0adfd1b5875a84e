"""The fields that constrain an output: OpenAI's, vLLM's, llama.cpp's and our own."""

import json
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from worker.errors import RequestError
from worker.request_types.base import List, RequestBody, RequestObject
from worker.request_types.json_values import Json, require_sound

Kind = Literal["schema", "regex", "choice", "grammar"]
_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class OutputFormat:
    field: str
    kind: Kind
    value: Json | str | list[str]
    strict: bool = False  # a schema's keyword that cannot be enforced is refused, not skipped


def _parsed(schema: object) -> object:
    if isinstance(schema, str):
        try:
            require_sound(schema := json.loads(schema), 64)
        except RecursionError:
            raise ValueError("it is nested more than 64 deep") from None
    return schema


Schema = Annotated[Json, BeforeValidator(_parsed, json_schema_input_type=Json | str)]
Choices = Annotated[List[str], Field(min_length=1)]


class JsonSchema(RequestObject):
    schema_: Json | None = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _needs_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.schema_ is None:
            raise ValueError("type json_schema needs a json_schema object")
        return self

    def format(self) -> OutputFormat | None:
        inner = self.json_schema or self
        schemas = (inner.schema_, self.schema_, _ANY_OBJECT if self.type == "json_object" else {})
        schema = next(schema for schema in schemas if schema is not None)
        wanted = OutputFormat("response_format", "schema", schema, inner.strict or self.strict)
        return None if self.type == "text" else wanted


class StructuredOutputs(RequestObject):
    model_config = ConfigDict(extra="forbid")

    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False  # spacing is always fixed
    disable_fallback: bool = False
    disable_additional_properties: Literal[False] = False


class FormatFields(RequestBody):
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

    def format(self) -> OutputFormat | None:
        """The one that is asked for. Clients of several servers may send it under two names."""
        nested = self.structured_outputs or StructuredOutputs()
        any_object = _ANY_OBJECT if nested.json_object else None
        given: list[tuple[str, Kind, Json | str | list[str] | None]] = [
            ("json_schema", "schema", self.json_schema),
            ("regex", "regex", self.regex),
            ("choice", "choice", self.choice),
            ("grammar", "grammar", self.grammar or None),  # llama.cpp's default is ""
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
        formats = [
            OutputFormat(field, kind, value) for field, kind, value in given if value is not None
        ]
        if standard := self.response_format and self.response_format.format():
            formats.insert(0, standard)
        if any((f.kind, f.value) != (formats[0].kind, formats[0].value) for f in formats):
            raise RequestError(f"Give only one of {' and '.join(f.field for f in formats)}.")
        return formats[0] if formats else None
