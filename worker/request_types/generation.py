"""What a client may ask of generation, and the order that every protocol makes of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from worker.request_types.base import Integer, List, Number
from worker.request_types.messages import Conversation
from worker.request_types.output_formats import FormatFields


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Strings = Annotated[List[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])]
Biases = Annotated[dict[int, Annotated[Number, Field(ge=-100, le=100)]], Field(fail_fast=True)]
Prompt = str | list[int] | Conversation


class SamplingFields(FormatFields):
    """The fields that every generating route shares."""

    temperature: Number | None = Field(None, ge=0, le=100, description="0 is greedy. Default 1.")
    top_p: Number | None = Field(None, ge=0, le=1, description="Default 1.")
    top_k: Integer | None = Field(None, ge=-1, description="0 or -1 for no limit.")
    min_p: Number | None = Field(None, ge=0, le=1)
    do_sample: bool | None = Field(None, description="false is greedy.")
    repetition_penalty: Number | None = Field(None, ge=0.01, le=100)
    presence_penalty: Number = Field(0, ge=-2, le=2)
    frequency_penalty: Number = Field(0, ge=-2, le=2)
    logit_bias: Biases = Field(default_factory=dict)
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Strings = Field(default_factory=list)
    stop_token_ids: List[Integer] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: Integer = Field(0, ge=0, description="Tokens before which nothing stops.")
    skip_special_tokens: bool = True
    cache_salt: str = Field("", description="Only requests with the same one share prefixes.")


@dataclass(frozen=True)
class GenerationRequest:
    """`copies` sequences for each prompt."""

    prompts: Sequence[Prompt]
    field: str  # where the prompts came from
    settings: SamplingFields
    max_tokens: int | None  # None for the rest of the context
    copies: int = 1
    add_special_tokens: bool = True  # to text
    logprobs: int | None = None
    echo: bool = False  # the reply has the prompts too, scored if there are `logprobs`
    parsed: bool = False  # the reply is split into content, reasoning and tool calls
    thinking_tokens: int | None = None  # after which a thought is closed
    like_generate: bool = False  # what is left out is as on GLM-4-Voice's server


class GenerateRequest(SamplingFields, Conversation):
    """The body of /generate_stream. Give one of `prompt`, `input_ids` and `messages`."""

    refused: ClassVar[dict[str, str]] = {
        "template": "send messages, which the model's chat template writes",
        "context": "send the whole text as prompt, or the tokens as input_ids",
        "inputs": "send the text as prompt",
    }

    prompt: str | None = Field(None, description="Raw text: control tokens are control tokens.")
    add_special_tokens: bool = True
    input_ids: List[Integer] | None = None
    max_new_tokens: Integer = Field(
        256, ge=1, validation_alias=AliasChoices("max_new_tokens", "max_tokens")
    )
    logprobs: Integer | None = Field(
        None, ge=0, le=20, description="Score each token, with this many alternatives."
    )

    @model_validator(mode="after")
    def _one_prompt(self) -> Self:
        if sum(x is not None for x in (self.prompt, self.input_ids, self.messages)) != 1:
            raise ValueError("Give exactly one of prompt, input_ids and messages.")
        return self

    def order(self) -> GenerationRequest:
        prompts: Sequence[Prompt]
        if self.prompt is not None:
            field, prompts = (
                "prompt",
                [self.prompt] if isinstance(self.prompt, str) else self.prompt,
            )
        elif self.input_ids is not None:
            field, prompts = "input_ids", [self.input_ids]
        else:
            field, prompts = "messages", [self]
        return GenerationRequest(
            prompts,
            field,
            self,
            self.max_new_tokens,
            add_special_tokens=self.add_special_tokens,
            logprobs=self.logprobs,
            like_generate=True,
        )
