"""How a request body is read, and what becomes of a field that it does not define.

A field that asks for something is honoured or refused, never ignored. The tables have what
clients of OpenAI, Anthropic, vLLM, llama.cpp, Ollama, TGI, SGLang and transformers send.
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

from worker.errors import RequestError, first_problem
from worker.request_types.json_values import DEEPEST, Json, require_sound

log = logging.getLogger(__name__)

# Each with the values that ask for nothing. Any other is refused where the field is not defined.
_ASKING: dict[str, tuple[object, ...]] = {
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
# What to send in place of a field that is refused.
_ADVICE = {
    **dict.fromkeys(
        ["n", "n_cmpl", "num_return_sequences"],
        "send a request for each answer, or give n to one of the /v1 routes",
    ),
    **dict.fromkeys(["system", "system_prompt"], "send it as a message with the role system"),
    **dict.fromkeys(
        ["options", "parameters", "sampling_params"],
        "give its values at the top level of the body, as temperature, max_tokens and so on",
    ),
    **dict.fromkeys(["images", "image_data", "multi_modal_data"], "this server takes only text"),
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
# They change nothing in an answer.
_HINTS = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "cache_prompt", "priority", "request_id"}
    | {"stream", "stream_options", "guided_decoding_backend", "parallel_tool_calls", "best_of"}
    | {"prompt_cache_options", "keep_alive"}
)
_MOST_REPORTED = 100
_reported: set[str] = set()


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


T = TypeVar("T")
Integer = Annotated[int, BeforeValidator(_not_bool)]
Number = Annotated[float, BeforeValidator(_not_bool), Field(allow_inf_nan=False)]
List = Annotated[list[T], Field(fail_fast=True)]  # or each wrong item would make an error


class RequestObject(BaseModel):
    """A JSON object in which `null` means the default."""

    model_config = ConfigDict(protected_namespaces=(), populate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return cls._settle({key: value for key, value in data.items() if value is not None})

    @classmethod
    def _settle(cls, data: Json) -> Json:
        return data


class RequestBody(RequestObject):
    """A whole request."""

    checks_model: ClassVar[bool] = False  # a name other than --served-model-name is refused
    hints: ClassVar[frozenset[str]] = frozenset()  # beyond those of every route
    refused: ClassVar[dict[str, str]] = {}  # fields, each with the reason
    model: str | None = Field(None, description="An adapter's name chooses it.")

    @classmethod
    def parse(cls, data: object, depth: int = DEEPEST) -> Self:
        """Validate a request body, or raise a RequestError that names the field."""
        if not isinstance(data, dict):
            raise RequestError("The request body must be a JSON object.")
        for key, value in data.items():
            try:
                require_sound({key: value}, depth)
            except UnicodeEncodeError:
                raise RequestError("text is not valid Unicode", ascii(key).strip("'")) from None
            except RecursionError:
                raise too_deep(depth) from None
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            field, message = first_problem(error)
            raise RequestError(message, field or None) from None

    @classmethod
    def _settle(cls, data: Json) -> Json:
        own = set(cls.model_fields)
        for field in cls.model_fields.values():
            if isinstance(field.validation_alias, AliasChoices):
                own.update(map(str, field.validation_alias.choices))
        if data.get("best_of") not in (None, 1, data.get("n")):
            raise RequestError("it is not supported by this server", "best_of")
        for name in [name for name in data if name not in own and name not in _HINTS | cls.hints]:
            if name in cls.refused:
                if data[name]:
                    raise RequestError(cls.refused[name], name)
                continue
            if data[name] in _ASKING.get(name, ()):
                continue
            if same := [s for group in _SYNONYMS if name in group for s in group if s in own]:
                ours = next((s for s in same if s in data), same[0])
                if data.setdefault(ours, data[name]) != data[name]:
                    raise RequestError(f"it differs from {ours}, which means the same", name)
            elif name in _ASKING:
                raise RequestError(_ADVICE.get(name, "it is not supported here"), name)
            else:
                _report(name, own)
        return data


def one_of(what: str, *types: str) -> BeforeValidator:
    """For an object whose `type` must be one of these, if it has one."""

    def check(value: object) -> object:
        if isinstance(value, dict) and (kind := value.get("type") or types[0]) not in types:
            shown = ascii(kind)[:60]
            raise ValueError(
                f"{what} of the type {shown} is not supported, only {', '.join(types)}"
            )
        return value

    return BeforeValidator(check)


def too_deep(depth: int) -> RequestError:
    return RequestError(f"The JSON is nested more than {depth} deep (--max-json-depth).")


def _report(name: object, known: set[str]) -> None:
    shown = ascii(str(name)[:40])
    if shown not in _reported and len(_reported) < _MOST_REPORTED:
        _reported.add(shown)
        nearest = difflib.get_close_matches(shown, known, 1)
        log.warning(
            "Ignoring the unknown request field %s%s", shown, "".join(f" ({n}?)" for n in nearest)
        )
