"""One sequence's sampling state: what its next draw asks for, given the tokens so far."""

import random

import numpy as np

from worker.engine.request import EngineRequest
from worker.sampling.metadata import Resample, SamplingMetadata, TokenParams
from worker.sampling.params import FloatArray, Ids

_GREEDY_BELOW = 1e-6


class Sampler:
    """Random numbers are taken token by token, so a seed's tokens do not depend on the steps."""

    def __init__(self, job: EngineRequest) -> None:
        self.constraint = job.new_constraint() if job.new_constraint else None
        self._job, s = job, job.sampling
        # Seeded by text, because an integer seed would make -1 and 1 the same.
        self._random = random.Random(None if job.seed is None else str(job.seed))
        # Redraws have their own numbers, so first draws match those of an unconstrained request.
        self._redraw_seed = self._random.random() if job.seed is None else job.seed
        self._drawn = 0
        self._counts_tokens = bool(s.presence_penalty or s.frequency_penalty)
        # Distinct tokens so far, and how often each was generated.
        seen = dict.fromkeys(job.prompt if s.repetition_penalty != 1 else ())
        self._slot_of = {token: slot for slot, token in enumerate(seen)}
        self._seen = np.array(list(seen), dtype=np.intp)
        self._counts = np.zeros(len(seen), dtype=np.float32)
        self.dials = self._next_dials()

    def next_draw(self) -> SamplingMetadata:
        s, stopping = self._job.sampling, self._job.stopping
        added: list[tuple[Ids, FloatArray]] = []
        if self._counts_tokens:
            cost = s.frequency_penalty * self._counts + s.presence_penalty * (self._counts > 0)
            added.append((self._seen, -cost.astype(np.float32)))
        if s.logit_bias:
            added.append(s.bias)
        if self._drawn < stopping.min_tokens:
            added.append(stopping.ban)
        return SamplingMetadata(
            self.dials,
            (self._seen, s.repetition_penalty) if s.repetition_penalty != 1 else None,
            tuple(added),
            self.constraint.allowed() if self.constraint else None,
            self._job.logprobs,
            self._next_redraw(),
        )

    def note(self, token: int, redrawn: bool = False) -> None:
        self._drawn += 1
        self.dials = self._next_dials()
        if self.constraint:
            self.constraint.advance(token, redrawn)
        if self._counts_tokens or self._job.sampling.repetition_penalty != 1:
            if token not in self._slot_of:
                self._slot_of[token] = len(self._seen)
                self._seen = np.append(self._seen, token)
                self._counts = np.append(self._counts, np.float32(0))
            self._counts[self._slot_of[token]] += 1

    def _next_redraw(self) -> Resample | None:
        kept = self.constraint.kept() if self.constraint else None
        if kept is None:
            return None
        return Resample(kept, random.Random(f"{self._redraw_seed} {self._drawn}").random())

    def _next_dials(self) -> TokenParams:
        s = self._job.sampling
        if s.temperature < _GREEDY_BELOW or s.top_k == 1:
            return TokenParams()
        return TokenParams(
            s.temperature, min(max(0, s.top_k), 1 << 30), s.top_p, s.min_p, self._random.random()
        )
