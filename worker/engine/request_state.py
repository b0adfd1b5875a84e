"""A `RequestState` follows one sequence from its submission to its last token."""

import time
from collections.abc import Callable
from functools import cached_property

from streaming import TokenEvent, TokenScore, TokenStreamer, Usage
from worker.engine.output_text import OutputText
from worker.engine.request import Decode, EngineRequest
from worker.engine.speculative.ngram_cache import NgramCache
from worker.engine.speculative.proposer import DraftProposer, DraftToken
from worker.engine.stats import RequestStats
from worker.sampling.metadata import SamplerOutput, SamplingMetadata
from worker.sampling.sampler import Sampler
from worker.sequence import Sequence, SequenceInfo


class RequestState:
    """A request state holds the sampler, the detokenizer and the stream of one sequence.

    Sampled tokens go in, and the events for the sequence's `TokenStreamer` come out.
    """

    def __init__(
        self,
        request: EngineRequest,
        request_id: int,
        decode: Decode,
        cancel: Callable[[Sequence], None],
    ) -> None:
        sequence = _new_sequence(request, request_id)
        self.sequence = sequence
        self.streamer = TokenStreamer(lambda: cancel(sequence))
        self.submitted_at = time.monotonic()
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self.may_speculate = True
        self._request = request
        self._text = OutputText(request, request.decode or decode)
        self._proposer: DraftProposer | None = None
        self._prompt_scores: list[TokenScore] = []

    @cached_property
    def _sampler(self) -> Sampler:
        """Create the sampler at the first token, so that a waiting sequence holds no such state."""
        request = self._request
        constraint = request.new_constraint() if request.new_constraint else None
        return Sampler(
            request.sampling,
            request.stopping,
            request.prompt,
            seed=request.seed,
            logprobs=request.logprobs,
            constraint=constraint,
        )

    @property
    def num_generated(self) -> int:
        return len(self.sequence.tokens) - len(self._request.prompt)

    @property
    def max_draft_tokens(self) -> int:
        """Return how long a draft may be. The last token needs none, since nothing follows it."""
        if self.num_generated == 0 or not self.may_speculate:
            return 0
        return self._request.max_tokens - self.num_generated - 1

    def propose(self, ngram_cache: NgramCache) -> list[DraftToken]:
        """Return a draft from the grammar, prompt lookup and the n-gram cache."""
        if self.max_draft_tokens == 0:
            return []
        if self._proposer is None:
            info = self.sequence.info
            self._proposer = DraftProposer(info.tokens, ngram_cache, info.cache_salt)
        return self._proposer.propose(self._sampler.constraint)[: self.max_draft_tokens]

    def propose_from_model(self, tokens: list[int]) -> list[DraftToken]:
        """Return the draft model's tokens as a draft, in place of what `propose` returned."""
        if self._proposer is None:
            return []
        return self._proposer.propose_from_model(tokens)[: self.max_draft_tokens]

    def model_acceptance_rate(self) -> float:
        if self._proposer is None or self.max_draft_tokens == 0:
            return 0.0
        return self._proposer.model_acceptance_rate()

    def add_prompt_scores(self, position: int, scores: list[TokenScore]) -> None:
        """Append prompt log-probabilities from `position` on, skipping those already stored."""
        num_repeated = len(self._prompt_scores) - position
        self._prompt_scores.extend(scores[num_repeated:])
        self.sequence.num_scored = len(self._prompt_scores)

    def sampling_metadata(self) -> SamplingMetadata:
        return self._sampler.next_metadata()

    def append(self, sampled: SamplerOutput) -> TokenEvent:
        """Add a sampled token to the sequence, and return its event."""
        sequence = self.sequence
        self._sampler.append(sampled.token_id, sampled.was_resampled)
        if self._proposer:
            self._proposer.append(sampled.token_id)
        sequence.tokens.append(sampled.token_id)
        sequence.token_params = self._sampler.token_params
        update = self._text.append(
            sampled.token_id, sampled.was_resampled, self._sampler.constraint
        )

        # The prompt's scores go out once, with the first token.
        prompt_scores = None
        if sequence.prompt_logprobs is not None:
            prompt_scores = tuple(self._prompt_scores)
            sequence.prompt_logprobs = None
        usage = None
        if update.finish_reason:
            usage = Usage(len(self._request.prompt), self.num_generated, sequence.num_cached or 0)
        return TokenEvent(
            sampled.token_id,
            update.text,
            update.finish_reason,
            usage,
            sampled.score,
            prompt_scores,
            update.offset,
            update.stop_string,
        )

    def stats(self, finished_at: float) -> RequestStats:
        queued_seconds = self.streamer.queued_seconds or 0.0
        first_token_at = self.first_token_at or finished_at
        return RequestStats(
            prompt_tokens=len(self._request.prompt),
            generated_tokens=self.num_generated,
            queued_seconds=queued_seconds,
            prefill_seconds=first_token_at - self.submitted_at - queued_seconds,
            decode_seconds=finished_at - first_token_at,
        )


def _new_sequence(request: EngineRequest, request_id: int) -> Sequence:
    info = SequenceInfo(
        tokens=list(request.prompt),
        prompt_length=len(request.prompt),
        # An adapter changes the keys and values, so each one has a prefix cache of its own.
        cache_salt=request.cache_salt + request.adapter.to_bytes(4),
        adapter=request.adapter,
        images=request.images,
    )
    sequence = Sequence(info, request_id, request.system_prompt_length)
    if request.score_prompt:
        sequence.prompt_logprobs = request.logprobs or 0
    return sequence
