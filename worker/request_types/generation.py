"""These types hold the sampling fields of a request, and its protocol-independent form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from worker.request_types.base import Integer, List, Number
from worker.request_types.messages import Conversation
from worker.request_types.output_formats import FormatFields


def _wrap_string_in_list(value: object) -> object:
    if isinstance(value, str):
        return [value]
    return value


StopStrings = Annotated[
    List[str], BeforeValidator(_wrap_string_in_list, json_schema_input_type=str | list[str])
]
LogitBias = Annotated[dict[int, Annotated[Number, Field(ge=-100, le=100)]], Field(fail_fast=True)]


@dataclass(frozen=True)
class Infill:
    """The model is to write what goes between these two texts."""

    prefix: str
    suffix: str


# A prompt is raw text, token ids, a gap to fill, or a conversation for the chat template.
Prompt = str | list[int] | Infill | Conversation


class SamplingFields(FormatFields):
    """Every route that generates text has these fields."""

    temperature: Number | None = Field(None, ge=0, le=100, description="0 is greedy. Default 1.")
    top_p: Number | None = Field(None, ge=0, le=1, description="Default 1.")
    top_k: Integer | None = Field(None, ge=-1, description="0 or -1 for no limit.")
    min_p: Number | None = Field(None, ge=0, le=1)
    do_sample: bool | None = Field(None, description="false is greedy.")
    repetition_penalty: Number | None = Field(None, ge=0.01, le=100)
    presence_penalty: Number = Field(0, ge=-2, le=2)
    frequency_penalty: Number = Field(0, ge=-2, le=2)
    logit_bias: LogitBias = Field(default_factory=dict)
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    stop: StopStrings = Field(default_factory=list)
    stop_token_ids: List[Integer] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: Integer = Field(
        0, ge=0, description="Nothing stops the reply before it has this many tokens."
    )
    skip_special_tokens: bool = True
    cache_salt: str = Field(
        "", description="Only requests with the same salt share the prefix cache."
    )


@dataclass(frozen=True)
class GenerationRequest:
    """The request body of every protocol is converted to this, for the input processor."""

    prompts: Sequence[Prompt]
    # An error about a prompt names this field of the request body.
    prompt_field: str
    sampling_fields: SamplingFields
    # None allows the rest of the context.
    max_tokens: int | None
    # Each prompt gets this many sequences. It is OpenAI's `n`.
    n: int = 1
    # This applies only to a prompt that is text.
    add_special_tokens: bool = True
    # Each token is scored, with this many top logprobs. None turns scoring off.
    logprobs: int | None = None
    # If this is true, the reply repeats the prompts, and `logprobs` applies to them too.
    echo: bool = False
    # If this is true, the reply is split into content, reasoning and tool calls.
    parse_reply: bool = False
    # The model is made to end its reasoning after this many tokens.
    reasoning_budget: int | None = None
    # If this is true, sampling fields that are left out default as on GLM-4-Voice's server.
    use_glm_voice_defaults: bool = False


class GenerateRequest(SamplingFields, Conversation):
    """This is the body of /generate_stream. Give one of `prompt`, `input_ids` and `messages`."""

    refused_fields: ClassVar[dict[str, str]] = {
        "template": "send messages, which the model's chat template writes",
        "context": "send the whole text as prompt, or the tokens as input_ids",
        "inputs": "send the text as prompt",
    }

    prompt: str | None = Field(
        None, description="Raw text, in which special tokens are read as special tokens."
    )
    add_special_tokens: bool = True
    input_ids: List[Integer] | None = None
    max_new_tokens: Integer = Field(
        256, ge=1, validation_alias=AliasChoices("max_new_tokens", "max_tokens")
    )
    logprobs: Integer | None = Field(
        None,
        ge=0,
        le=20,
        description="Return each token's logprob, with this many top alternatives.",
    )

    @model_validator(mode="after")
    def _require_one_prompt(self) -> Self:
        prompt_fields = (self.prompt, self.input_ids, self.messages)
        given = [value for value in prompt_fields if value is not None]
        if len(given) != 1:
            raise ValueError("Give exactly one of prompt, input_ids and messages.")
        return self

    def to_generation_request(self) -> GenerationRequest:
        """Convert the body to the request that the input processor takes."""
        prompts: Sequence[Prompt]
        if isinstance(self.prompt, str):
            field = "prompt"
            prompts = [self.prompt]
        elif self.prompt is not None:  # A subclass may allow a list of prompts.
            field = "prompt"
            prompts = self.prompt
        elif self.input_ids is not None:
            field = "input_ids"
            prompts = [self.input_ids]
        else:
            field = "messages"
            prompts = [self]
        return GenerationRequest(
            prompts=prompts,
            prompt_field=field,
            sampling_fields=self,
            max_tokens=self.max_new_tokens,
            add_special_tokens=self.add_special_tokens,
            logprobs=self.logprobs,
            use_glm_voice_defaults=True,
        )
