"""What is asked of a row of logits, wherever that row lies, and what comes back."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from streaming import TokenScore
from worker.errors import GenerationError, RequestError, TokenwellError
from worker.sampling.params import FloatArray, Ids, Mask

IMPOSSIBLE = -9999.0  # JSON has no infinity, so OpenAI's API gives this log-probability


class TokenParams(NamedTuple):
    """All that a plain draw needs. It is known before the step, so it can travel with it."""

    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # the random number, in [0, 1)


class Resample(NamedTuple):
    """Asks for a first draw with no mask. Only a token outside `kept` is drawn again, masked."""

    kept: Mask
    uniform: float  # for the second draw: the first number is biased once its token is rejected

    def keeps(self, token: int) -> bool:
        return is_allowed(self.kept, token)


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    """The changes apply in the order of the fields. Scores are those of the unchanged logits."""

    dials: TokenParams
    repeated: tuple[Ids, float] | None = None  # divided by the penalty; multiplied, if negative
    added: tuple[tuple[Ids, FloatArray], ...] = ()  # ids are distinct within each
    mask: Mask | None = None
    alternatives: int | None = None  # to report with the token's score, if that is wanted
    redraw: Resample | None = None

    def attempts(self) -> list["SamplingMetadata"]:
        """Return the plain draws that this one consists of: itself, or unmasked and then masked."""
        if self.redraw is None:
            return [self]
        dials = self.dials._replace(uniform=self.redraw.uniform)
        return [replace(self, mask=None, redraw=None), replace(self, dials=dials, redraw=None)]

    def within(self, width: int) -> "SamplingMetadata":
        """A model may read more tokens than it has logits for."""
        repeated = self.repeated and (self.repeated[0][self.repeated[0] < width], self.repeated[1])
        added = tuple((ids[ids < width], values[ids < width]) for ids, values in self.added)
        return replace(self, repeated=repeated, added=added) if repeated or added else self


class SamplerOutput(NamedTuple):
    token: int
    score: TokenScore | None = None
    redrawn: bool = False


def settle(
    draw: SamplingMetadata, results: Iterator[SamplerOutput | TokenwellError]
) -> SamplerOutput | TokenwellError:
    """Pick a draw's outcome from the results of its attempts, reading no more than it needs."""
    first = next(results)
    if draw.redraw is None or isinstance(first, TokenwellError) or draw.redraw.keeps(first.token):
        return first
    second = next(results)
    return second if isinstance(second, TokenwellError) else second._replace(redrawn=True)


def is_allowed(mask: Mask, token: int) -> bool:
    word, bit = divmod(token, 32)
    return word < len(mask) and bool(int(mask[word]) >> bit & 1)


class Logits(Protocol):
    """The logits of a step. They stay on the device that computed them."""

    def draw(
        self, rows: list[int], draws: list[SamplingMetadata]
    ) -> list[SamplerOutput | TokenwellError]:
        """A row can be drawn from once."""

    def numpy(self) -> FloatArray: ...


def not_finite() -> TokenwellError:
    return GenerationError("The model produced NaN or infinite logits for this request.")


def nothing_allowed() -> TokenwellError:
    return RequestError("No token satisfies all of the request's constraints.")
