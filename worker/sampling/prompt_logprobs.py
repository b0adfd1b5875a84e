"""This module computes the log-probabilities of a prompt's own tokens."""

from streaming import TokenScore
from worker.errors import TokenwellError
from worker.sampling.cpu import has_finite_max, log_softmax, score_token
from worker.sampling.metadata import non_finite_logits_error
from worker.sampling.params import FloatArray


class PromptScorer:
    """It scores one chunk of a prompt. The logits come a few rows at a time, to bound memory."""

    def __init__(self, prompt: list[int], start: int, num_top_logprobs: int) -> None:
        self._prompt = prompt
        self._start = start
        self._num_alternatives = num_top_logprobs
        self._scores: list[TokenScore] = []
        self._error: TokenwellError | None = None

    @property
    def result(self) -> list[TokenScore] | TokenwellError:
        return self._error or self._scores

    def feed(self, first_position: int, logits: FloatArray) -> None:
        """Take the logits of consecutive positions. Those before the chunk are ignored."""
        for position, row in enumerate(logits, first_position):
            is_last = position == len(self._prompt) - 1  # No prompt token follows that position.
            if position < self._start or is_last or self._error:
                continue
            if not has_finite_max(row):
                self._error = non_finite_logits_error()
                return
            next_token = self._prompt[position + 1]
            self._scores.append(score_token(log_softmax(row), next_token, self._num_alternatives))
