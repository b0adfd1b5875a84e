"""Turning an order into jobs, with the checkpoint's defaults and limits."""

import copy
import hashlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from worker.engine.request import EngineRequest
from worker.errors import ContextError, RequestError, summary
from worker.inputs.prepared import PreparedRequest
from worker.inputs.renderer import ChatRenderer
from worker.inputs.reply_plan import ReplyPlan
from worker.request_types.generation import GenerationRequest, Prompt
from worker.request_types.json_values import Json
from worker.request_types.limits import RequestLimits
from worker.request_types.messages import Conversation
from worker.sampling.constraint import Constraint
from worker.sampling.params import SamplingParams, StopConditions
from worker.structured.compiler import GrammarCache, GrammarCompiler
from worker.structured.grammar import GrammarBackend
from worker.structured.rules import grammar_of
from worker.tokenizer import Tokenizer
from worker.tool_calls.deltas import Parser, PlainTextParser
from worker.tool_calls.stops import AnswerStops, names_a_tag

log = logging.getLogger(__name__)

_GENERATE_TOP_K = 50  # transformers' default


class InputProcessor:
    """Safe to use from any thread. Tokenising and compiling happen here, not on the engine."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat: ChatRenderer,
        settings: Json,
        eos_ids: set[int],
        context: int,
    ) -> None:
        """`settings` is the checkpoint's generation config."""
        self.tokenizer = tokenizer
        self.chat = chat
        self.context = context
        self.adapter = 0
        self._settings = settings
        self._eos_ids = frozenset(eos_ids)
        self._grammars: GrammarBackend | None = None
        self._grammar_cache = GrammarCache()
        try:  # now, because building it holds the GIL and would stall every stream
            self._grammars = GrammarBackend(tokenizer, eos_ids | chat.stop_ids)
        except Exception as error:
            log.warning("This tokenizer allows no structured output: %s", summary(error))

    def for_adapter(self, index: int) -> "InputProcessor":
        other = copy.copy(self)
        other.adapter = index
        return other

    def encode(
        self, prompt: Prompt, add_special_tokens: bool = True, context: int | None = None
    ) -> list[int]:
        """Text that is far longer than `context`, if one is given, is refused unread."""
        if isinstance(prompt, Conversation):
            return self.chat.encode(prompt, context)
        if not isinstance(prompt, str):
            return prompt
        self.tokenizer.require_plausible_length([prompt], context, "prompt")
        ids = self.tokenizer.encode_prompt(prompt, add_special_tokens, "prompt")
        return self.tokenizer.without_doubled_start(ids) if add_special_tokens else ids

    def prepare(self, order: GenerationRequest, terms: RequestLimits) -> PreparedRequest:
        fields = order.settings
        self.tokenizer.require_known(fields.stop_token_ids, "stop_token_ids")
        self.tokenizer.require_known(fields.logit_bias, "logit_bias")
        if order.max_tokens is not None and fields.min_tokens > order.max_tokens:
            raise RequestError(
                f"it is more than the {order.max_tokens} tokens allowed", "min_tokens"
            )
        if not order.prompts:
            raise RequestError("it is empty", order.field)
        chat = order.prompts[0] if isinstance(order.prompts[0], Conversation) else None
        wanted = fields.format()
        prompts = [self._fitting(prompt, order, terms) for prompt in order.prompts]
        most = self._most_tokens(order, prompts, terms)
        salt = hashlib.blake2b(fields.cache_salt.encode(), digest_size=16).digest()
        compiler = GrammarCompiler(self._grammars, self._grammar_cache, salt, terms)
        constraints: Callable[[], Constraint] | None = None
        parsers: Callable[[], Parser] = PlainTextParser
        shown: frozenset[int] = frozenset()
        answer_stops: list[str] = []
        if chat:
            style = self.chat.style(bool(chat.offered_tools))
            plan = ReplyPlan(
                chat, wanted, self.tokenizer, style, prompts[0], order.parsed, compiler
            )
            constraints = plan.constraints(order.thinking_tokens)
            if order.parsed:
                parsers, shown = plan.parsers(fields.skip_special_tokens), plan.shown
                answer_stops = [stop for stop in fields.stop if not names_a_tag(stop, style)]
        elif wanted:
            constraints = compiler.compile(grammar_of(wanted, compiler.is_valid)).copy

        sampling = self._sampling(order)
        stopping = self._stopping(order, chat is not None, answer_stops)
        stop_finders = None
        if answer_stops:
            stop_finders = partial(
                AnswerStops, parsers, answer_stops, stopping.kept, stopping.min_tokens
            )
        jobs = [
            EngineRequest(
                ids,
                max(1, min(most, self.context - len(ids))),
                sampling,
                stopping,
                seed=None if fields.seed is None else fields.seed + number,
                new_constraint=constraints,
                new_stop_finder=stop_finders,
                logprobs=order.logprobs,
                score_prompt=order.echo and order.logprobs is not None,
                # A grammar counts a first space, so the text must show it.
                continues_prompt=not chat or chat.continue_final_message or bool(wanted),
                keep_special_tokens=not fields.skip_special_tokens,
                cache_salt=salt,
                adapter=self.adapter,
                decode=partial(self.tokenizer.decode, shown=shown),
            )
            for ids in prompts
            for number in range(order.copies)
        ]
        return PreparedRequest(prompts, jobs, stop_finders or parsers)

    def _fitting(self, prompt: Prompt, order: GenerationRequest, terms: RequestLimits) -> list[int]:
        terms.proceed()
        ids = self.encode(prompt, order.add_special_tokens, self.context) if prompt else []
        if not ids:
            raise RequestError("it is empty", order.field)
        if len(ids) > self.context:
            raise ContextError(str(len(ids)), self.context, order.field)
        self.tokenizer.require_known(ids, order.field)
        return ids

    def _most_tokens(
        self, order: GenerationRequest, prompts: list[list[int]], terms: RequestLimits
    ) -> int:
        """An order that sets no length gets as much as the server will hold."""
        most = order.max_tokens or self.context
        if terms.reply_tokens is None:
            return most
        weight = order.copies * (1 + (order.logprobs or 0))
        echoed = sum(map(len, prompts)) * order.echo
        new = 0 if terms.streamed else sum(min(most, self.context - len(ids)) for ids in prompts)
        if (echoed + new) * weight <= terms.reply_tokens:
            return most
        share = (terms.reply_tokens // weight - echoed) // len(prompts)
        if order.max_tokens is None and share >= max(1, order.settings.min_tokens):
            return share
        raise RequestError(
            f"The reply could hold {(echoed + new) * weight} tokens and alternatives, and "
            f"--max-reply-tokens is {terms.reply_tokens}: ask for fewer"
            + ("." if terms.streamed else ", or for a stream.")
        )

    def _stopping(
        self, order: GenerationRequest, is_chat: bool, answer_stops: list[str]
    ) -> StopConditions:
        """Return the rules that apply to the raw text. `answer_stops` are not among them."""
        fields = order.settings
        ids = self._eos_ids | self.chat.stop_ids if is_chat else self._eos_ids
        strings = self.chat.stop if is_chat and not fields.ignore_eos else ()
        return StopConditions(
            frozenset(fields.stop_token_ids).union(() if fields.ignore_eos else ids),
            (*(stop for stop in fields.stop if stop not in answer_stops), *strings),
            fields.min_tokens,
            frozenset(fields.stop if fields.include_stop_str_in_output else ()),
        )

    def _sampling(self, order: GenerationRequest) -> SamplingParams:
        fields, defaults = order.settings, self._settings
        samples = fields.do_sample is not False
        if order.like_generate:
            # GLM-4-Voice's server passes `generate` a temperature and top_p of its own, both 1.
            # Whether to sample, top_k and repetition_penalty are left to the checkpoint.
            own = (fields.temperature, fields.top_p, fields.top_k, fields.min_p, fields.seed)
            asks = fields.do_sample or any(value is not None for value in own)
            samples = samples and bool(asks or defaults.get("do_sample"))
            defaults = {
                "top_k": defaults.get("top_k", _GENERATE_TOP_K),
                "repetition_penalty": defaults.get("repetition_penalty"),
            }

        def chosen(name: str, neutral: float) -> Any:
            values = (getattr(fields, name), defaults.get(name), neutral)
            return next(value for value in values if value is not None)

        return SamplingParams(
            temperature=chosen("temperature", 1.0) if samples else 0.0,
            top_p=chosen("top_p", 1.0),
            top_k=chosen("top_k", 0),
            min_p=chosen("min_p", 0.0),
            repetition_penalty=chosen("repetition_penalty", 1.0),
            presence_penalty=fields.presence_penalty,
            frequency_penalty=fields.frequency_penalty,
            logit_bias=fields.logit_bias,
        )
