"""The lengths and the types at which a model's code does something else.

The trials can only run short prompts, and only in float32. So each length that the code tests for
must belong to a part, and the code must do the same arithmetic in the type that it is served in.
"""

import itertools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import torch

from worker.compat.operands import Threshold
from worker.model.dataflow.taint import Observations
from worker.model.spec import Decoder, UnsupportedError
from worker.model.tracing.stepping import Stepper

_SHORT_PASTS = (range(14, 24), range(24, 48))  # one length from each
_SLACK = 2  # tokens, by which `<`, `<=` and counting from 0 or from 1 may differ


@dataclass(frozen=True)
class Audit:
    in_python: set[Threshold]
    in_tensors: set[Threshold]
    table_sizes: set[int]
    arithmetic: Counter[tuple[str, tuple[float, ...]]]

    @classmethod
    def of(cls, stepper: Stepper) -> "Audit":
        """Compare two prefills, and two steps after a past, that differ only in length."""
        steps = {}
        for lengths in _SHORT_PASTS:
            length = next(n for n in lengths if stepper.is_distinct(n, 1))
            steps[length] = stepper.step(length, 1, "operands")[2]
        in_python, in_tensors = set(), set()
        for forwards in (stepper.prefills, steps):
            (length, seen), (other_length, other) = forwards.items()
            in_python |= seen.in_python.thresholds(length, other.in_python, other_length)
            in_tensors |= seen.in_tensors.thresholds(length, other.in_tensors, other_length)
        # The first forward of each kind may have filled a table, so the second is the one to keep.
        last: list[Observations] = [[*f.values()][-1] for f in (stepper.prefills, steps)]
        table_sizes = last[0].table_sizes | last[1].table_sizes
        return cls(in_python, in_tensors, table_sizes, last[0].arithmetic + last[1].arithmetic)

    def require_explained(self, decoder: Decoder, tried: range, declared: int | None) -> None:
        """`tried` holds the lengths that are served, but that no short trial reaches."""
        parts = {layer.mixer.sliding_window for layer in decoder.layers}
        parts |= {rotary.original_context or 0 for rotary in decoder.rotaries}
        # Python may also test whether a table of angles has to grow. A far trial sees the result.
        tables = {*self.table_sizes, declared or 0}
        unexplained = _unexplained(self.in_tensors, parts, tried)
        unexplained += _unexplained(self.in_python, parts | tables, tried)
        if unexplained:
            first = min(unexplained)
            raise UnsupportedError(
                f"it has no part for what its code does from about {first.length} tokens on "
                f"({first.site}), which --max-model-len {first.length - 1} would avoid"
            )

    def require_same_arithmetic(self, narrow: "Audit", dtype: torch.dtype) -> None:
        extra = narrow.arithmetic - self.arithmetic
        missing = self.arithmetic - narrow.arithmetic
        for name, _ in itertools.chain(extra, missing):
            type_name = str(dtype).removeprefix("torch.")
            raise UnsupportedError(f"its code computes differently in {type_name} ({name})")


def _unexplained(
    thresholds: set[Threshold], known: Collection[int], lengths: range
) -> list[Threshold]:
    return [
        threshold
        for threshold in thresholds
        if threshold.length in lengths and all(abs(threshold.length - n) > _SLACK for n in known)
    ]
