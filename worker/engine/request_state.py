"""One job's output in progress: drawn tokens go in, token events come out."""

import time
from collections.abc import Callable
from functools import cached_property

from streaming import TokenEvent, TokenScore, TokenStreamer, Usage
from streaming.detokenizer import Detokenizer
from streaming.events import FinishReason
from streaming.stops import StopMatcher
from worker.engine.request import Decode, EngineRequest, StopFinder
from worker.engine.sequence import Sequence
from worker.engine.speculative.prompt_lookup import Drafter, Guess
from worker.engine.stats import RequestStats
from worker.sampling.cpu import is_sound, log_probabilities, score
from worker.sampling.metadata import SamplerOutput, SamplingMetadata, not_finite
from worker.sampling.params import FloatArray
from worker.sampling.sampler import Sampler


class RequestState:
    def __init__(
        self, job: EngineRequest, request: int, decode: Decode, cancel: Callable[[Sequence], None]
    ) -> None:
        scored = 0 if job.score_prompt else None
        salt, decode = job.cache_salt + job.adapter.to_bytes(4), job.decode or decode
        sequence = Sequence(list(job.prompt), request, len(job.prompt), scored, salt, job.adapter)
        self.sequence = sequence
        self.streamer = TokenStreamer(lambda: cancel(sequence))
        self.submitted_at = time.monotonic()
        self.first_token_at: float | None = None
        self.last_token_at: float | None = None
        self.drafts = True
        self._drafter: Drafter | None = None
        self._job = job
        self._text = Detokenizer(
            lambda ids: decode(ids, job.keep_special_tokens),
            job.prompt if job.continues_prompt else (),
        )
        self._characters = 0
        self._stops = StopMatcher(job.stopping.strings, job.stopping.kept)
        self._tentative: list[int] = []  # tokens whose text the constraint may yet discard
        self._prompt_scores: list[TokenScore] = []

    @cached_property
    def _sampler(self) -> Sampler:
        """Made at the first token, so that a waiting sequence holds none of its state."""
        return Sampler(self._job)

    @cached_property
    def _stop_finder(self) -> StopFinder | None:
        return self._job.new_stop_finder() if self._job.new_stop_finder else None

    @property
    def room(self) -> int:
        """For guesses. The last token needs none, since nothing is drawn after it."""
        made = len(self.sequence.tokens) - len(self._job.prompt)
        return self._job.max_tokens - made - 1 if made and self.drafts else 0

    def life(self, now: float) -> RequestStats:
        prompt, queued = len(self._job.prompt), self.streamer.queued_seconds or 0.0
        first = self.first_token_at or now
        prefill = first - self.submitted_at - queued
        return RequestStats(
            prompt, len(self.sequence.tokens) - prompt, queued, prefill, now - first
        )

    def guesses(self, of_model: list[int] | None = None) -> list[Guess]:
        if not self.room:
            return []
        drafter = self._drafter = self._drafter or Drafter(self.sequence.tokens)
        guesses = drafter.adopt(of_model) if of_model else drafter.guess(self._sampler.constraint)
        return guesses[: self.room]

    def model_chance(self) -> float:
        return self._drafter.model_chance() if self._drafter and self.room else 0.0

    def score_prompt(self, position: int, logits: FloatArray) -> None:
        """Take the logits of prompt positions from `position` on. Repeats are ignored."""
        prompt, scores = self._job.prompt, self._prompt_scores
        for at in range(len(scores), min(position + len(logits), len(prompt) - 1)):
            if not is_sound(logits[at - position]):
                raise not_finite()
            logprobs = log_probabilities(logits[at - position])
            scores.append(score(logprobs, prompt[at + 1], self._job.logprobs or 0))
        self.sequence.scored = len(scores)

    def next_draw(self) -> SamplingMetadata:
        return self._sampler.next_draw()

    def advance(self, drawn: SamplerOutput) -> TokenEvent:
        """Add a token to the sequence."""
        job, sequence, offset, token = self._job, self.sequence, self._characters, drawn.token
        self._sampler.note(token, drawn.redrawn)
        if self._drafter:
            self._drafter.note(token)
        sequence.tokens.append(token)
        sequence.dials = self._sampler.dials
        count = len(sequence.tokens) - len(job.prompt)
        if drawn.redrawn:
            self._tentative.clear()
        text, finish = self._text_of(token, count)
        stop = self._find_stop(text, finish) or self._stops.matched
        if stop:
            finish = "stop"
        prompt_scores = None if sequence.scored is None else tuple(self._prompt_scores)
        sequence.scored = None
        return TokenEvent(
            token,
            text,
            finish,
            Usage(len(job.prompt), count, sequence.reused or 0) if finish else None,
            drawn.score,
            prompt_scores,
            offset,
            stop,
        )

    def _text_of(self, token: int, count: int) -> tuple[str, FinishReason | None]:
        job, constraint = self._job, self._sampler.constraint
        is_end_token = token in job.stopping.ids
        finish: FinishReason | None = None
        if is_end_token or (constraint and constraint.complete):
            finish = "stop"
        elif count >= job.max_tokens:
            finish = "length"
        if not is_end_token:
            self._tentative.append(token)
        if constraint and constraint.tentative and not finish:
            return "", None
        piece = "".join(map(self._text.feed, self._tentative))
        self._tentative.clear()
        if finish:
            piece += self._text.flush()
        self._characters += len(piece)
        text = self._stops.feed(piece, may_stop=count > job.stopping.min_tokens)
        if self._stops.stopped:
            return text, "stop"
        return text + self._stops.flush() if finish else text, finish

    def _find_stop(self, text: str, finish: FinishReason | None) -> str | None:
        """Return a stop string that has ended a chat's answer. The reply's parser cuts it off."""
        if self._stop_finder is None:
            return None
        self._stop_finder.feed(text)
        if finish:
            self._stop_finder.finish(cut=finish == "length")
        return self._stop_finder.matched
