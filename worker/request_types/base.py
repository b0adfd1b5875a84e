"""These base classes validate a request body, and deal with the fields that it does not define.

A field that asks for something is honored or refused, and never ignored. The tables list the
fields that clients of OpenAI, Anthropic, vLLM, llama.cpp, Ollama, TGI, SGLang and transformers
send. A field that is in none of them is ignored, with a warning in the log.
"""

import difflib
import logging
from typing import Annotated, ClassVar, Self, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from worker.errors import RequestError, first_validation_error
from worker.options import Task
from worker.request_types.json_values import MAX_JSON_DEPTH, Json, require_safe_json

log = logging.getLogger(__name__)

# Each of these fields maps to its neutral values, which ask for nothing. On a route that does not
# define the field, a neutral value is accepted and any other is refused.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["n", "n_cmpl", "num_beams", "num_return_sequences", "typical_p"], (1,)),
    **dict.fromkeys(["echo", "use_beam_search", "add_special_tokens", "with_pieces"], (False,)),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids"], (False,)),
    **dict.fromkeys(["continue_final_message", "top_logprobs", "n_probs", "top_a"], (0,)),
    **dict.fromkeys(["no_repeat_ngram_size", "penalty_alpha", "mirostat", "mirostat_mode"], (0,)),
    **dict.fromkeys(["dry_multiplier", "xtc_probability", "dynatemp_range"], (0,)),
    **dict.fromkeys(["tools", "functions", "documents", "lora", "logits_processors"], ([],)),
    **dict.fromkeys(["bad_words", "bad_words_ids", "allowed_token_ids"], ([],)),
    **dict.fromkeys(["audio", "web_search_options", "structural_tag", "prompt_embeds"], ()),
    **dict.fromkeys(["prompt_logprobs", "truncate_prompt_tokens", "max_length"], ()),
    **dict.fromkeys(["moderation", "compaction"], ()),
    **dict.fromkeys(["suffix", "chat_template", "guided_whitespace_pattern"], ("",)),
    **dict.fromkeys(["system", "system_prompt", "format"], ("",)),
    **dict.fromkeys(["options", "parameters", "sampling_params", "multi_modal_data"], ({},)),
    **dict.fromkeys(["images", "image_data"], ([],)),
    **dict.fromkeys(["enable_thinking", "think", "thinking"], ()),
    **dict.fromkeys(["thinking_budget", "thinking_token_budget"], ()),
    "reasoning": ({},),
    **dict.fromkeys(["include_reasoning", "raw"], (True,)),
    "function_call": ("none",),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
    **dict.fromkeys(["n_predict", "num_predict"], (-1,)),
    "resumption": ({"type": "disabled"},),
    "tfs_z": (1,),
    "top_n_sigma": (0, -1),
}
# The error for one of these fields says what to send in its place.
_REFUSAL_ADVICE = {
    **dict.fromkeys(
        ["n", "n_cmpl", "num_return_sequences"],
        "send a request for each answer, or give n to one of the /v1 routes",
    ),
    **dict.fromkeys(["system", "system_prompt"], "send it as a message with the role system"),
    **dict.fromkeys(
        ["options", "parameters", "sampling_params"],
        "give its values at the top level of the body, as temperature, max_tokens and so on",
    ),
    **dict.fromkeys(
        ["images", "image_data", "multi_modal_data"],
        "send an image as a part of a message's content, of the type image_url",
    ),
    **dict.fromkeys(
        ["thinking_budget", "thinking_token_budget"],
        "a thinking budget is taken on /v1/chat/completions and /v1/messages",
    ),
    **dict.fromkeys(
        ["enable_thinking", "think", "thinking", "reasoning"],
        "switch thinking with enable_thinking or reasoning_effort, on a route that takes a chat",
    ),
    "format": "ask for JSON with response_format or json_schema",
    "raw": "a prompt is always raw: send messages to have the chat template applied",
}
# The names in a group mean the same, so a route that defines one of them accepts them all.
_SYNONYMS = (
    (
        "max_new_tokens",
        "max_tokens",
        "max_completion_tokens",
        "max_output_tokens",
        "n_predict",
        "num_predict",
    ),
    ("enable_thinking", "think"),
    ("thinking_budget", "thinking_token_budget"),
    ("min_tokens", "min_new_tokens"),
    ("stop", "stop_sequences", "stop_strings"),
    ("repetition_penalty", "repeat_penalty"),
)
# These fields change nothing in a reply, so every route accepts them with any value.
_IGNORED_FIELDS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "cache_prompt", "priority", "request_id"}
    | {"stream", "stream_options", "guided_decoding_backend", "parallel_tool_calls", "best_of"}
    | {"prompt_cache_options", "keep_alive"}
)

# The log names each unknown field once. Clients choose the names, so their number is bounded.
_MAX_REPORTED_FIELDS = 100
_reported_fields: set[str] = set()
# A client's text is cut to these lengths where it is repeated in the log or in an error.
_MAX_SHOWN_NAME_LENGTH = 40
_MAX_SHOWN_TYPE_LENGTH = 60


def _reject_bool(value: object) -> object:
    """Refuse true and false, which pydantic would read as 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


T = TypeVar("T")
Integer = Annotated[int, BeforeValidator(_reject_bool)]
Number = Annotated[float, BeforeValidator(_reject_bool), Field(allow_inf_nan=False)]
# Validation stops at the first invalid item. A long list would otherwise make an error for each.
List = Annotated[list[T], Field(fail_fast=True)]


class RequestObject(BaseModel):
    """This is the base of each JSON object in a request. A `null` field takes its default."""

    model_config = ConfigDict(protected_namespaces=(), populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _prepare_raw_object(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        without_nulls = {name: value for name, value in data.items() if value is not None}
        return cls._normalize_raw_fields(without_nulls)

    @classmethod
    def _normalize_raw_fields(cls, data: Json) -> Json:
        """Return the raw fields to validate. A subclass overrides this to rewrite or check them."""
        return data


class RequestBody(RequestObject):
    """This is the base of the whole body of a request."""

    # The request needs a model for this task. None accepts a model for any.
    task: ClassVar[Task | None] = "generate"
    # If this is true, a `model` other than --served-model-name is refused.
    checks_model_name: ClassVar[bool] = False
    # The route accepts and ignores these fields, besides those that every route does.
    ignored_fields: ClassVar[frozenset[str]] = frozenset()
    # The route refuses these fields, unless they are empty or false. Each maps to the message.
    refused_fields: ClassVar[dict[str, str]] = {}

    model: str | None = Field(None, description="The name of a served model, or of an adapter.")

    @classmethod
    def parse(cls, data: object, depth: int = MAX_JSON_DEPTH) -> Self:
        """Validate a request body, or raise a RequestError that names the field.

        Lists and objects may nest at most `depth` deep.
        """
        if not isinstance(data, dict):
            raise RequestError("The request body must be a JSON object.")
        for name, value in data.items():
            try:
                require_safe_json({name: value}, depth)
            except UnicodeEncodeError:
                escaped_name = ascii(name).strip("'")
                raise RequestError("text is not valid Unicode", escaped_name) from None
            except RecursionError:
                raise nesting_error(depth) from None
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            field, message = first_validation_error(error)
            raise RequestError(message, field or None) from None

    @classmethod
    def _normalize_raw_fields(cls, data: Json) -> Json:
        """Accept, translate or refuse each field that the route does not define."""
        if data.get("best_of") not in (None, 1, data.get("n")):
            raise RequestError("it is not supported by this server", "best_of")
        defined_names = cls._defined_field_names()
        for name in list(data):  # The loop may add to `data`.
            is_ignored = name in _IGNORED_FIELDS or name in cls.ignored_fields
            if name not in defined_names and not is_ignored:
                cls._handle_undefined_field(name, data, defined_names)
        return data

    @classmethod
    def _defined_field_names(cls) -> set[str]:
        """Return the names of the route's fields, with their aliases."""
        names = set(cls.model_fields)
        for field in cls.model_fields.values():
            if isinstance(field.validation_alias, AliasChoices):
                names.update(map(str, field.validation_alias.choices))
        return names

    @classmethod
    def _handle_undefined_field(cls, name: str, data: Json, defined_names: set[str]) -> None:
        """Ignore the field, copy its value to a synonym in `data`, or raise RequestError."""
        value = data[name]
        if name in cls.refused_fields:
            if value:
                raise RequestError(cls.refused_fields[name], name)
            return
        if value in _NEUTRAL_VALUES.get(name, ()):
            return
        if synonym := _find_defined_synonym(name, data, defined_names):
            data.setdefault(synonym, value)
            if data[synonym] != value:
                raise RequestError(f"it conflicts with its alias {synonym}", name)
            return
        if name in _NEUTRAL_VALUES:
            raise RequestError(_REFUSAL_ADVICE.get(name, "it is not supported here"), name)
        _warn_of_unknown_field(name, defined_names)


def require_type_in(what: str, *types: str) -> BeforeValidator:
    """Return a validator that refuses an object whose `type` is given and is not among `types`.

    `what` names the object in the error, as in "a tool".
    """

    def check_type(value: object) -> object:
        if not isinstance(value, dict):
            return value
        given_type = value.get("type")
        if given_type and given_type not in types:
            shown_type = ascii(given_type)[:_MAX_SHOWN_TYPE_LENGTH]
            raise ValueError(
                f"{what} of the type {shown_type} is not supported, only {', '.join(types)}"
            )
        return value

    return BeforeValidator(check_type)


def nesting_error(depth: int) -> RequestError:
    """Return the error for a request whose JSON nests more than `depth` deep."""
    return RequestError(f"The JSON is nested more than {depth} deep (--max-json-depth).")


def _find_defined_synonym(name: str, data: Json, defined_names: set[str]) -> str | None:
    """Return the route's own name for a field, and prefer one that the request also gives."""
    candidates: list[str] = []
    for group in _SYNONYMS:
        if name in group:
            candidates += [synonym for synonym in group if synonym in defined_names]
    if not candidates:
        return None
    for synonym in candidates:
        if synonym in data:
            return synonym
    return candidates[0]


def _warn_of_unknown_field(name: object, defined_names: set[str]) -> None:
    """Log an unknown field once, with the defined field that it may be a misspelling of."""
    shown_name = ascii(str(name)[:_MAX_SHOWN_NAME_LENGTH])
    if shown_name in _reported_fields or len(_reported_fields) >= _MAX_REPORTED_FIELDS:
        return
    _reported_fields.add(shown_name)
    close_names = difflib.get_close_matches(shown_name, defined_names, n=1)
    suggestion = f" ({close_names[0]}?)" if close_names else ""
    log.warning("Ignoring the unknown request field %s%s", shown_name, suggestion)
