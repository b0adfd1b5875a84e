"""A `Sampler` holds one sequence's sampling state: its random numbers, penalties and constraint."""

import random

import numpy as np

from worker.sampling.constraint import Constraint
from worker.sampling.metadata import Resample, SamplingMetadata, TokenParams
from worker.sampling.params import FloatArray, IdArray, SamplingParams, StopConditions

_GREEDY_BELOW_TEMPERATURE = 1e-6
_MAX_TOP_K = 1 << 30


class Sampler:
    """It says how to sample each token. `cpu.py` or `gpu.py` then does so.

    Each token takes the next random number, so a seed's tokens do not depend on batching or drafts.
    """

    def __init__(
        self,
        params: SamplingParams,
        stopping: StopConditions,
        prompt: list[int],
        *,
        seed: int | None = None,
        logprobs: int | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self.constraint = constraint
        self._params = params
        self._stopping = stopping
        self._logprobs = logprobs
        self._num_sampled = 0
        # The seed is given as text, because an integer seed would make -1 and 1 the same.
        self._random = random.Random(None if seed is None else str(seed))
        # Resampling has its own numbers, so that first samples equal an unconstrained request's.
        self._resample_seed = self._random.random() if seed is None else seed

        self._penalizes_repetition = params.repetition_penalty != 1
        self._penalizes_counts = bool(params.presence_penalty or params.frequency_penalty)
        # The penalties need each distinct token so far, and how often it was generated.
        distinct = list(dict.fromkeys(prompt)) if self._penalizes_repetition else []
        self._seen_ids = np.array(distinct, dtype=np.intp)
        self._seen_counts = np.zeros(len(distinct), dtype=np.float32)
        self._index_in_seen = {token_id: index for index, token_id in enumerate(distinct)}

        self.token_params = self._next_token_params()

    def next_metadata(self) -> SamplingMetadata:
        repeated = None
        if self._penalizes_repetition:
            repeated = (self._seen_ids, self._params.repetition_penalty)
        return SamplingMetadata(
            self.token_params,
            repeated,
            self._logit_offsets(),
            self.constraint.allowed() if self.constraint else None,
            self._logprobs,
            self._next_resample(),
        )

    def append(self, token_id: int, was_resampled: bool = False) -> None:
        """Take the token that was sampled."""
        self._num_sampled += 1
        self.token_params = self._next_token_params()
        if self.constraint:
            self.constraint.advance(token_id, was_resampled)
        if self._penalizes_counts or self._penalizes_repetition:
            self._count(token_id)

    def _count(self, token_id: int) -> None:
        if token_id not in self._index_in_seen:
            self._index_in_seen[token_id] = len(self._seen_ids)
            self._seen_ids = np.append(self._seen_ids, token_id)
            self._seen_counts = np.append(self._seen_counts, np.float32(0))
        self._seen_counts[self._index_in_seen[token_id]] += 1

    def _logit_offsets(self) -> tuple[tuple[IdArray, FloatArray], ...]:
        """Return what the penalties, `logit_bias` and `min_tokens` add to the logits."""
        params = self._params
        offsets = []
        if self._penalizes_counts:
            frequency = params.frequency_penalty * self._seen_counts
            presence = params.presence_penalty * (self._seen_counts > 0)
            offsets.append((self._seen_ids, -(frequency + presence).astype(np.float32)))
        if params.logit_bias:
            offsets.append(params.bias)
        if self._num_sampled < self._stopping.min_tokens:
            offsets.append(self._stopping.stop_token_bias)
        return tuple(offsets)

    def _next_resample(self) -> Resample | None:
        accepted = self.constraint.accepted_unmasked() if self.constraint else None
        if accepted is None:
            return None
        generator = random.Random(f"{self._resample_seed} {self._num_sampled}")
        return Resample(accepted, generator.random())

    def _next_token_params(self) -> TokenParams:
        params = self._params
        if params.temperature < _GREEDY_BELOW_TEMPERATURE or params.top_k == 1:
            return TokenParams()
        return TokenParams(
            temperature=params.temperature,
            top_k=min(max(0, params.top_k), _MAX_TOP_K),
            top_p=params.top_p,
            min_p=params.min_p,
            uniform=self._random.random(),
        )
