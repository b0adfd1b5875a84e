"""These types say how to sample from a row of logits, on whichever device it lies."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from streaming import TokenScore
from worker.errors import GenerationError, RequestError, TokenwellError
from worker.sampling.params import FloatArray, IdArray, TokenMask

MIN_LOGPROB = -9999.0  # JSON has no infinity, so OpenAI's API gives this log-probability.


class TokenParams(NamedTuple):
    """These suffice to sample one token without penalties or masks.

    They are known before the step, so they can be uploaded to a GPU with its inputs.
    """

    temperature: float = 0.0  # 0 takes the likeliest token.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # This is the token's random number, in [0, 1).


class Resample(NamedTuple):
    """This asks for a first sample with no mask. A token outside `accepted` is sampled again."""

    accepted: TokenMask
    # The second sample needs its own number, as the first is biased once its token is rejected.
    uniform: float

    def accepts(self, token: int) -> bool:
        return is_allowed(self.accepted, token)


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """This is everything that is needed to sample one token.

    The logits are changed in the order of the fields. Log-probabilities come from the raw logits.
    """

    params: TokenParams
    # The repetition penalty divides these tokens' positive logits, and multiplies negative ones.
    repetition_penalty: tuple[IdArray, float] | None = None
    # Each pair adds values to the logits of some tokens, which are distinct within the pair.
    logit_offsets: tuple[tuple[IdArray, FloatArray], ...] = ()
    mask: TokenMask | None = None
    # If the token's log-probability is wanted, this many alternatives come with it.
    num_top_logprobs: int | None = None
    resample: Resample | None = None

    def attempts(self) -> list["SamplingMetadata"]:
        """Return the samples that this may take: itself, or one unmasked and then one masked."""
        if self.resample is None:
            return [self]
        unmasked = replace(self, mask=None, resample=None)
        second_params = self.params._replace(uniform=self.resample.uniform)
        return [unmasked, replace(self, params=second_params, resample=None)]

    def clipped_to_vocab(self, width: int) -> "SamplingMetadata":
        """Drop the token ids that have no logit. A model may embed more tokens than it predicts."""
        if self.repetition_penalty is None and not self.logit_offsets:
            return self
        repeated = None
        if self.repetition_penalty is not None:
            token_ids, penalty = self.repetition_penalty
            repeated = (token_ids[token_ids < width], penalty)
        added = []
        for token_ids, values in self.logit_offsets:
            has_logit = token_ids < width
            added.append((token_ids[has_logit], values[has_logit]))
        return replace(self, repetition_penalty=repeated, logit_offsets=tuple(added))


class SamplerOutput(NamedTuple):
    """This is a sampled token, with its log-probability if that was wanted."""

    token_id: int
    score: TokenScore | None = None
    was_resampled: bool = False


def resolve_attempts(
    metadata: SamplingMetadata, results: Iterator[SamplerOutput | TokenwellError]
) -> SamplerOutput | TokenwellError:
    """Return the first attempt's result if it stands, and otherwise the second's."""
    first = next(results)
    if metadata.resample is None or isinstance(first, TokenwellError):
        return first
    if metadata.resample.accepts(first.token_id):
        return first
    second = next(results)
    if isinstance(second, TokenwellError):
        return second
    return second._replace(was_resampled=True)


def is_allowed(mask: TokenMask, token: int) -> bool:
    word, bit = divmod(token, 32)
    return word < len(mask) and bool(int(mask[word]) >> bit & 1)


class Logits(Protocol):
    """These are the logits of one step. They stay on the device that computed them."""

    def sample(
        self, rows: list[int], metadata: list[SamplingMetadata], /
    ) -> list[SamplerOutput | TokenwellError]:
        """Sample a token from each of these rows. Sampling may change a row, so do it only once."""

    def numpy(self) -> FloatArray: ...


def non_finite_logits_error() -> TokenwellError:
    return GenerationError("The model produced NaN or infinite logits for this request.")


def no_token_allowed_error() -> TokenwellError:
    return RequestError("No token satisfies all of the request's constraints.")
