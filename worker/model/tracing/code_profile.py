"""A code profile shows at which lengths, and in which dtypes, a model's code does something else.

Verification runs only short prompts and single steps, and only in float32. Two checks on the
profile cover the rest. Each length that the code tests for must belong to a part of the decoder
spec, and the code must do the same arithmetic in the dtype that it is served in.
"""

from collections.abc import Collection
from dataclasses import dataclass

import torch

from worker.compat.operands import Threshold
from worker.model.dataflow.findings import ArithmeticCounts, Observations
from worker.model.spec import Decoder, UnsupportedError
from worker.model.tracing.driver import ForwardDriver

# One decode step is profiled at a length from each of these ranges.
_DECODE_LENGTH_RANGES = (range(14, 24), range(24, 48))
# Thresholds may differ by this many tokens between `<` and `<=`, and between counting from 0 or 1.
_THRESHOLD_SLACK = 2


@dataclass(frozen=True)
class CodeProfile:
    """A profile sums up what the taint analysis saw in short prefills and decodes."""

    python_thresholds: set[Threshold]
    tensor_thresholds: set[Threshold]
    table_sizes: set[int]
    arithmetic: ArithmeticCounts

    def require_thresholds_explained(
        self, decoder: Decoder, long_lengths: range, declared_context: int | None
    ) -> None:
        """Decline the model if its code tests for a length that the decoder spec does not have.

        `long_lengths` holds the lengths that are served, but that no short prompt reaches.
        """
        spec_lengths = {attention.sliding_window for attention in decoder.attentions}
        spec_lengths |= {rotary.original_context or 0 for rotary in decoder.rotaries}
        # Python may also test whether a RoPE table has to grow. Verification sees the result.
        table_lengths = {*self.table_sizes, declared_context or 0}
        unexplained = _unexplained(self.tensor_thresholds, spec_lengths, long_lengths)
        unexplained += _unexplained(
            self.python_thresholds, spec_lengths | table_lengths, long_lengths
        )
        if unexplained:
            first = min(unexplained)
            raise UnsupportedError(
                f"its code changes behavior from about {first.length} tokens on "
                f"({first.site}), which --max-model-len {first.length - 1} would avoid"
            )

    def require_same_arithmetic(self, other: "CodeProfile", other_dtype: torch.dtype) -> None:
        """Decline the model if its profile in another dtype has other operations on activations."""
        extra = other.arithmetic - self.arithmetic
        missing = self.arithmetic - other.arithmetic
        differences = [*extra, *missing]
        if differences:
            operation_name, _ = differences[0]
            dtype_name = str(other_dtype).removeprefix("torch.")
            raise UnsupportedError(
                f"its code computes differently in {dtype_name} ({operation_name})"
            )


def profile_code(driver: ForwardDriver) -> CodeProfile:
    """Compare two prefills that differ only in length, and two such decode steps.

    An operand that differs between the two follows the length. Extrapolation then gives the length
    at which it reaches the constant that it is compared with.
    """
    prefills = {prefill.length: prefill.observations for prefill in driver.prefills}
    decodes = _observe_decodes(driver)
    python_thresholds: set[Threshold] = set()
    tensor_thresholds: set[Threshold] = set()
    for forwards in (prefills, decodes):
        first_length, second_length = forwards
        first, second = forwards.values()
        python_thresholds |= first.python_comparisons.thresholds(
            first_length, second.python_comparisons, second_length
        )
        tensor_thresholds |= first.tensor_comparisons.thresholds(
            first_length, second.tensor_comparisons, second_length
        )
    # The first prefill and the first decode may have filled a table, so the second ones are kept.
    _, prefill = prefills.values()
    _, decode = decodes.values()
    return CodeProfile(
        python_thresholds=python_thresholds,
        tensor_thresholds=tensor_thresholds,
        table_sizes=prefill.table_sizes | decode.table_sizes,
        arithmetic=prefill.arithmetic + decode.arithmetic,
    )


def _observe_decodes(driver: ForwardDriver) -> dict[int, Observations]:
    """Run two decode steps, and return their observations by the length of the sequence."""
    decodes = {}
    for lengths in _DECODE_LENGTH_RANGES:
        length = next(n for n in lengths if driver.is_unambiguous_length(n, num_new=1))
        decodes[length] = driver.run_step(length, num_new=1, analysis="comparisons").observations
    return decodes


def _unexplained(
    thresholds: set[Threshold], explained_lengths: Collection[int], long_lengths: range
) -> list[Threshold]:
    """Return the thresholds within `long_lengths` that are near none of the explained lengths."""
    unexplained = []
    for threshold in thresholds:
        if threshold.length not in long_lengths:
            continue
        if all(abs(threshold.length - length) > _THRESHOLD_SLACK for length in explained_lengths):
            unexplained.append(threshold)
    return unexplained
