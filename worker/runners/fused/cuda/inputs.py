"""What one pass of the torch back end is given."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Span:
    """Sequences that attend together: each has as many new tokens as the others.

    `slots` is [sequences, keys]: where each key lies in the cache. `positions` is
    [sequences, new tokens]. Padding points at a slot of zeros, beyond its row's position.
    """

    slots: Tensor
    positions: Tensor


@dataclass
class StepInputs:
    tokens: Tensor
    write_slots: Tensor
    angles: Tensor
    spans: list[Span]  # cover the rows in order

    def tensors(self) -> list[Tensor]:
        of_spans = (tensor for span in self.spans for tensor in (span.slots, span.positions))
        return [self.tokens, self.write_slots, self.angles, *of_spans]

    def to(self, device: torch.device) -> "StepInputs":
        spans = [Span(span.slots.to(device), span.positions.to(device)) for span in self.spans]
        return StepInputs(
            self.tokens.to(device), self.write_slots.to(device), self.angles.to(device), spans
        )
