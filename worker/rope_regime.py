"""Some RoPE scalings change their frequencies once a sequence outgrows the original context.

Keys that were rotated with one set of frequencies cannot be reused under another, so the KV cache
manager needs this rule as much as the model does.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt


class PositionSpan(NamedTuple):
    """A span is the positions [start, end) of a sequence, with the lengths that RoPE may read."""

    start: int
    end: int
    sequence_length: int
    prompt_length: int | None
    # With M-RoPE, these positions of the shape [tokens, pairs] replace the span's own.
    rope_positions: npt.NDArray[np.int64] | None = None


@dataclass(frozen=True)
class RopeRegimes:
    """This rule says which frequencies a sequence uses. By default they never change.

    LongRoPE switches all positions to its long frequencies when the sequence passes
    `original_context`. Dynamic NTK derives the frequencies from the length, and each key keeps
    those of the length at which it was computed.
    """

    original_context: int | None = None
    is_dynamic: bool = False

    def is_long(self, length: int) -> bool:
        """Return True if a sequence of this length has outgrown the original context."""
        return self.original_context is not None and length > self.original_context

    def regime_of(self, sequence_length: int, prompt_length: int | None) -> int:
        """Return a number that two sequences share only if their cached keys are rotated alike.

        It is 0 within the original context.
        """
        if not self.is_dynamic:
            return int(self.is_long(sequence_length))
        prefill_length = prompt_length or sequence_length
        return prefill_length if self.is_long(prefill_length) else 0

    def frequency_length(self, span: PositionSpan, position: int) -> int:
        """Return the length from which this position's frequencies are computed.

        It is 0 for the frequencies of the original context.
        """
        if self.original_context is None:
            return 0
        if not self.is_dynamic:
            return self.original_context + 1 if self.is_long(span.sequence_length) else 0
        # A prompt is computed as if in one forward, and each later token in a forward of its own.
        length = max(span.prompt_length or span.sequence_length, position + 1)
        return length if self.is_long(length) else 0
