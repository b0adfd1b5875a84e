"""Turning a request's fields into jobs, with the checkpoint's defaults and limits."""

import logging
from dataclasses import replace
from typing import Any

from worker.engine.job import Job, Sampling
from worker.errors import RequestError, summary
from worker.intake.chat import Chat
from worker.intake.codec import Codec
from worker.intake.grammar import GrammarConstraint, Grammars, grammar_of
from worker.intake.request import GenerateRequest, SamplingFields

log = logging.getLogger(__name__)

_GENERATE_TOP_K = 50  # transformers' default


class JobBuilder:
    """Safe to use from any thread. Tokenising and compiling happen here, not on the engine."""

    def __init__(
        self, codec: Codec, chat: Chat, settings: dict[str, Any], eos_ids: set[int], context: int
    ) -> None:
        """`settings` is the checkpoint's generation config."""
        self.codec = codec
        self.chat = chat
        self.context = context
        self._settings = settings
        self._eos_ids = frozenset(eos_ids)
        self._grammars: Grammars | None = None
        try:  # now, because building it holds the GIL and would stall every stream
            self._grammars = Grammars(codec, eos_ids | chat.stop_ids)
        except Exception as error:
            log.warning("This tokenizer allows no structured output: %s", summary(error))

    def from_request(self, request: GenerateRequest) -> Job:
        """What is left out behaves as under transformers' `generate`."""
        if request.messages is not None:
            variables = request.chat_template_kwargs
            field, ids = (
                "messages",
                self.chat.encode(request.messages, self.context, None, variables),
            )
        elif request.prompt is not None:
            field, ids = "prompt", self.encode(request.prompt)
        else:
            field, ids = "input_ids", request.input_ids or []
        own = (request.temperature, request.top_p, request.top_k, request.min_p, request.seed)
        samples = self._settings.get("do_sample") or any(value is not None for value in own)
        defaults = {"temperature": float(bool(samples)), "top_p": 1.0, "min_p": 0.0}
        defaults["top_k"] = self._settings.get("top_k", _GENERATE_TOP_K)
        [job] = self.build(request, [ids], field, request.max_new_tokens, defaults=defaults)
        return replace(job, logprobs=request.logprobs)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if not text:
            raise RequestError("it is empty", "prompt")
        self.codec.require_plausible_length([text], self.context, "prompt")
        ids = self.codec.encode_prompt(text, add_special_tokens, "prompt")
        return self.codec.without_doubled_start(ids) if add_special_tokens else ids

    def build(
        self,
        fields: SamplingFields,
        prompts: list[list[int]],
        field: str,
        max_tokens: int | None,
        *,
        copies: int = 1,
        defaults: dict[str, Any] | None = None,
        grammar: tuple[str, str] | None = None,
    ) -> list[Job]:
        """`copies` jobs for each prompt. `field` is where the prompts came from."""
        for ids in prompts:
            self._require_fit(ids, field)
        self.codec.require_known(fields.stop_token_ids, "stop_token_ids")
        self.codec.require_known(fields.logit_bias, "logit_bias")
        if max_tokens is not None and fields.min_tokens > max_tokens:
            raise RequestError(f"it is more than the {max_tokens} tokens allowed", "min_tokens")
        sampling = self._sampling(fields, {**self._settings, **(defaults or {})})
        grammar = grammar or grammar_of(fields)
        constraint = self._compile(*grammar) if grammar else None
        is_chat = field == "messages"
        ends = self._eos_ids | (self.chat.stop_ids if is_chat else set())
        chat_stops = self.chat.stop if is_chat and not fields.ignore_eos else ()
        return [
            Job(
                prompt=ids,
                max_tokens=max(1, min(max_tokens or self.context, self.context - len(ids))),
                sampling=sampling
                if sampling.seed is None
                else replace(sampling, seed=sampling.seed + n),
                min_tokens=fields.min_tokens,
                stop_ids=frozenset(fields.stop_token_ids) | (set() if fields.ignore_eos else ends),
                stop=(*fields.stop, *chat_stops),
                constraint=constraint.copy() if constraint else None,
                # A grammar counts a first space, so the text must show it.
                continues_prompt=not is_chat or constraint is not None,
            )
            for ids in prompts
            for n in range(copies)
        ]

    def _compile(self, grammar: str, field: str) -> GrammarConstraint:
        if self._grammars is None:
            raise RequestError("it cannot be enforced with this model's tokenizer", field)
        return self._grammars.compile(grammar, field)

    def _require_fit(self, ids: list[int], field: str) -> None:
        if not ids:
            raise RequestError("it is empty", field)
        if len(ids) > self.context:
            raise RequestError(
                f"it has {len(ids)} tokens, and the context holds {self.context}", field
            )
        self.codec.require_known(ids, field)

    @staticmethod
    def _sampling(fields: SamplingFields, defaults: dict[str, Any]) -> Sampling:
        def chosen(name: str, neutral: float) -> Any:
            values = (getattr(fields, name), defaults.get(name), neutral)
            return next(value for value in values if value is not None)

        return Sampling(
            temperature=chosen("temperature", 1.0),
            top_p=chosen("top_p", 1.0),
            top_k=chosen("top_k", 0),
            min_p=chosen("min_p", 0.0),
            repetition_penalty=chosen("repetition_penalty", 1.0),
            presence_penalty=fields.presence_penalty,
            frequency_penalty=fields.frequency_penalty,
            logit_bias=fields.logit_bias,
            seed=fields.seed,
        )
