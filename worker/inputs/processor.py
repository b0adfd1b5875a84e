"""The input processor turns a request into engine requests, one for each sequence."""

import copy
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from worker.engine.request import EngineRequest
from worker.errors import ContextLengthError, RequestError, summarize_error
from worker.inputs.images import ImageEncoder, ImagePromptBuilder
from worker.inputs.infill import InfillFormat
from worker.inputs.prepared import PreparedRequest
from worker.inputs.renderer import ChatRenderer
from worker.inputs.reply_plan import ReplyPlan
from worker.inputs.sampling_defaults import resolve_sampling_params
from worker.request_types.generation import GenerationRequest, Infill, Prompt, SamplingFields
from worker.request_types.json_values import Json
from worker.request_types.limits import RequestLimits
from worker.request_types.messages import Conversation
from worker.request_types.output_formats import OutputFormat
from worker.sampling.constraint import Constraint
from worker.sampling.params import StopConditions
from worker.sequence import PlacedImage
from worker.structured.compiler import GrammarCache, GrammarCompiler
from worker.structured.grammar import GrammarBackend
from worker.structured.rules import grammar_of
from worker.tokenizer import Tokenizer
from worker.tool_calls.deltas import Parser, PlainTextParser
from worker.tool_calls.stops import AnswerStops, targets_markup

log = logging.getLogger(__name__)

_CACHE_SALT_BYTES = 16


@dataclass(frozen=True)
class _OutputHandling:
    """This says how a request's replies are constrained and parsed. The default is plain text."""

    new_constraint: Callable[[], Constraint] | None = None
    new_parser: Callable[[], Parser] = PlainTextParser
    # The parser must see these special tokens, even if the request skips special tokens.
    parser_token_ids: frozenset[int] = frozenset()
    # These stop strings count only in the answer, and not in reasoning or in tool calls.
    answer_stops: tuple[str, ...] = ()


class InputProcessor:
    """An input processor validates and tokenizes requests, and compiles their grammars.

    Any thread may use it. The work happens on the caller's thread, so it never delays the engine.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        renderer: ChatRenderer,
        generation_config: Json,
        eos_ids: set[int],
        max_model_len: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.renderer = renderer
        self.max_model_len = max_model_len
        self.adapter_index = 0  # This is the index of the LoRA adapter, or 0 for the base model.
        # The engine needs to know where the system prompt ends only if it keeps recurrent state.
        self.measures_system_prompts = False
        self.adapter_lease: object = None
        self.image_encoder: ImageEncoder | None = None
        self._infill_format = InfillFormat.find(tokenizer)
        self._generation_config = generation_config
        self._eos_ids = frozenset(eos_ids)
        self._grammar_cache = GrammarCache()
        self._grammar_backend: GrammarBackend | None = None
        # Building the backend holds the GIL. If it waited for the first request that needs it, it
        # would stall every stream.
        try:
            self._grammar_backend = GrammarBackend(tokenizer, eos_ids | renderer.stop_ids)
        except Exception as error:
            log.warning("This tokenizer allows no structured output: %s", summarize_error(error))

    def for_adapter(self, adapter_index: int) -> "InputProcessor":
        """Return a processor that shares this one's state, and whose requests use an adapter."""
        processor = copy.copy(self)
        processor.adapter_index = adapter_index
        return processor

    def encode(
        self,
        prompt: Prompt,
        add_special_tokens: bool = True,
        max_model_len: int | None = None,
        limits: RequestLimits | None = None,
    ) -> list[int]:
        """Return a prompt's token ids.

        If `max_model_len` is given, text that is far longer is refused before it is all tokenized.
        """
        if isinstance(prompt, Conversation):
            if self.image_encoder and prompt.image_urls:
                limits = limits or RequestLimits()
                return self._with_images(prompt, limits, salt=b"", runs_tower=False)[0]
            return self.renderer.encode(prompt, max_model_len)
        if isinstance(prompt, Infill):
            if self._infill_format is None:
                raise RequestError("this model has no fill-in-the-middle tokens", "suffix")
            texts = [prompt.prefix, prompt.suffix]
            self.tokenizer.require_plausible_length(texts, max_model_len, "prompt")
            return self._infill_format.encode(prompt.prefix, prompt.suffix, add_special_tokens)
        if not isinstance(prompt, str):
            return prompt
        self.tokenizer.require_plausible_length([prompt], max_model_len, "prompt")
        token_ids = self.tokenizer.encode_prompt(prompt, add_special_tokens, "prompt")
        if add_special_tokens:
            return self.tokenizer.without_duplicate_bos(token_ids)
        return token_ids

    def prepare(self, request: GenerationRequest, limits: RequestLimits) -> PreparedRequest:
        """Do all that comes before scheduling a request, or raise RequestError."""
        self._validate(request)
        fields = request.sampling_fields
        output_format = fields.output_format()
        salt_hash = hashlib.blake2b(fields.cache_salt.encode(), digest_size=_CACHE_SALT_BYTES)
        cache_salt = salt_hash.digest()
        first_prompt = request.prompts[0]
        images: tuple[PlacedImage, ...] = ()
        if (
            isinstance(first_prompt, Conversation)
            and first_prompt.image_urls
            and self.image_encoder
        ):
            token_ids, images = self._with_images(first_prompt, limits, cache_salt, runs_tower=True)
            prompts = [self._encode_and_check(token_ids, request, limits)]
        else:
            prompts = [self._encode_and_check(each, request, limits) for each in request.prompts]
        max_tokens = self._resolve_max_tokens(request, prompts, limits)
        compiler = GrammarCompiler(self._grammar_backend, self._grammar_cache, cache_salt, limits)

        system_prompt_length = 0
        if isinstance(first_prompt, Conversation):
            if self.measures_system_prompts:
                system_prompt_length = self.renderer.system_prompt_length(first_prompt, prompts[0])
            output = self._plan_chat_output(
                request, first_prompt, prompts[0], output_format, compiler
            )
            stopping = self._stop_conditions(fields, output.answer_stops, is_chat=True)
            # A new chat reply is a text of its own, so a leading space is dropped. But a grammar
            # counts that space, so with an output format the text must show it.
            continues_prompt = first_prompt.continue_final_message or output_format is not None
        else:
            output = _plan_completion_output(output_format, compiler)
            stopping = self._stop_conditions(fields, output.answer_stops, is_chat=False)
            if isinstance(first_prompt, Infill) and self._infill_format and not fields.ignore_eos:
                stop_ids = stopping.token_ids | self._infill_format.stop_ids
                stopping = replace(stopping, token_ids=stop_ids)
            continues_prompt = True

        new_stop_finder = None
        if output.answer_stops:
            # This wraps the parser, so it serves both the engine and the reader of the stream.
            new_stop_finder = partial(
                AnswerStops,
                output.new_parser,
                output.answer_stops,
                stopping.strings_to_keep,
                stopping.min_tokens,
            )
        sampling = resolve_sampling_params(request, self._generation_config)
        decode = partial(self.tokenizer.decode, always_keep=output.parser_token_ids)

        engine_requests = []
        for prompt_ids in prompts:
            room_in_context = self.max_model_len - len(prompt_ids)
            for sample_index in range(request.n):
                engine_request = EngineRequest(
                    prompt=prompt_ids,
                    max_tokens=max(1, min(max_tokens, room_in_context)),
                    sampling=sampling,
                    stopping=stopping,
                    seed=None if fields.seed is None else fields.seed + sample_index,
                    new_constraint=output.new_constraint,
                    new_stop_finder=new_stop_finder,
                    logprobs=request.logprobs,
                    score_prompt=request.echo and request.logprobs is not None,
                    continues_prompt=continues_prompt,
                    keep_special_tokens=not fields.skip_special_tokens,
                    cache_salt=cache_salt,
                    adapter=self.adapter_index,
                    adapter_lease=self.adapter_lease,
                    images=images,
                    system_prompt_length=system_prompt_length,
                    decode=decode,
                )
                engine_requests.append(engine_request)
        return PreparedRequest(prompts, engine_requests, new_stop_finder or output.new_parser)

    def _with_images(
        self, conversation: Conversation, limits: RequestLimits, salt: bytes, *, runs_tower: bool
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        assert self.image_encoder is not None
        builder = ImagePromptBuilder(self.renderer, self.image_encoder, self.max_model_len, limits)
        return builder.build(conversation, salt, runs_tower=runs_tower)

    def _validate(self, request: GenerationRequest) -> None:
        fields = request.sampling_fields
        self.tokenizer.require_in_vocabulary(fields.stop_token_ids, "stop_token_ids")
        self.tokenizer.require_in_vocabulary(fields.logit_bias, "logit_bias")
        if request.max_tokens is not None and fields.min_tokens > request.max_tokens:
            raise RequestError(
                f"it is more than the {request.max_tokens} tokens allowed", "min_tokens"
            )
        if not request.prompts:
            raise RequestError("it is empty", request.prompt_field)

    def _encode_and_check(
        self, prompt: Prompt, request: GenerationRequest, limits: RequestLimits
    ) -> list[int]:
        """Return a prompt's ids, if there are some, they fit the context, and all are known."""
        limits.raise_if_disconnected()
        token_ids = []
        if prompt:  # An empty text must not pass because the tokenizer adds BOS to it.
            token_ids = self.encode(prompt, request.add_special_tokens, self.max_model_len)
        if not token_ids:
            raise RequestError("it is empty", request.prompt_field)
        if len(token_ids) > self.max_model_len:
            raise ContextLengthError(str(len(token_ids)), self.max_model_len, request.prompt_field)
        self.tokenizer.require_in_vocabulary(token_ids, request.prompt_field)
        return token_ids

    def _resolve_max_tokens(
        self, request: GenerationRequest, prompts: list[list[int]], limits: RequestLimits
    ) -> int:
        """Return the number of tokens that each sequence may generate.

        If the reply could outgrow --max-reply-tokens, a request that sets a length is refused, and
        one that sets none gets as much as the server will hold.
        """
        max_tokens = request.max_tokens or self.max_model_len
        if limits.max_reply_tokens is None:
            return max_tokens

        num_echoed = sum(map(len, prompts)) if request.echo else 0
        num_generated = 0
        if not limits.streamed:
            for prompt_ids in prompts:
                num_generated += min(max_tokens, self.max_model_len - len(prompt_ids))
        # At each position, each sequence of a prompt holds one token and its top logprobs.
        entries_per_position = request.n * (1 + (request.logprobs or 0))
        reply_size = (num_echoed + num_generated) * entries_per_position
        if reply_size <= limits.max_reply_tokens:
            return max_tokens

        spare_positions = limits.max_reply_tokens // entries_per_position - num_echoed
        tokens_per_prompt = spare_positions // len(prompts)
        if request.max_tokens is None and tokens_per_prompt >= max(
            1, request.sampling_fields.min_tokens
        ):
            return tokens_per_prompt
        advice = "ask for fewer" if limits.streamed else "ask for fewer, or for a stream"
        raise RequestError(
            f"The reply could hold {reply_size} tokens and alternatives, and "
            f"--max-reply-tokens is {limits.max_reply_tokens}: {advice}."
        )

    def _plan_chat_output(
        self,
        request: GenerationRequest,
        conversation: Conversation,
        prompt_ids: list[int],
        output_format: OutputFormat | None,
        compiler: GrammarCompiler,
    ) -> _OutputHandling:
        reply_format = self.renderer.reply_format(tools=bool(conversation.offered_tools))
        plan = ReplyPlan(
            conversation=conversation,
            prompt_ids=prompt_ids,
            answer_format=output_format,
            reply_format=reply_format,
            tokenizer=self.tokenizer,
            compiler=compiler,
            parse_reply=request.parse_reply,
        )
        new_constraint = plan.constraint_factory(reasoning_budget=request.reasoning_budget)
        if not request.parse_reply:
            return _OutputHandling(new_constraint)

        fields = request.sampling_fields
        # A stop string that names one of the format's tags must still apply to the raw text.
        answer_stops = tuple(stop for stop in fields.stop if not targets_markup(stop, reply_format))
        return _OutputHandling(
            new_constraint=new_constraint,
            new_parser=plan.parser_factory(skip_special_tokens=fields.skip_special_tokens),
            parser_token_ids=plan.parser_token_ids,
            answer_stops=answer_stops,
        )

    def _stop_conditions(
        self, fields: SamplingFields, answer_stops: tuple[str, ...], *, is_chat: bool
    ) -> StopConditions:
        """Return the stops that apply to the raw text. `answer_stops` are not among them."""
        stop_ids = frozenset(fields.stop_token_ids)
        stop_strings = tuple(stop for stop in fields.stop if stop not in answer_stops)
        if not fields.ignore_eos:
            stop_ids |= self._eos_ids
            if is_chat:
                stop_ids |= self.renderer.stop_ids
                stop_strings += self.renderer.stop_strings
        kept_strings: frozenset[str] = frozenset()
        if fields.include_stop_str_in_output:
            kept_strings = frozenset(fields.stop)
        return StopConditions(
            token_ids=stop_ids,
            strings=stop_strings,
            min_tokens=fields.min_tokens,
            strings_to_keep=kept_strings,
        )


def _plan_completion_output(
    output_format: OutputFormat | None, compiler: GrammarCompiler
) -> _OutputHandling:
    """Return the handling of a reply to a raw prompt, which has no reasoning or tool calls."""
    if output_format is None:
        return _OutputHandling()
    constraint = compiler.compile(grammar_of(output_format, compiler.is_valid))
    return _OutputHandling(new_constraint=constraint.copy)
