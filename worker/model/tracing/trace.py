"""A trace records the calls that one forward pass made to linear layers, norms and embeddings."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from worker.model.spec import Projection
from worker.model.tracing.equivalence import MoEBlock

# The routing mode sets the scores that MoE routers return. "random" scores are noise, "fixed"
# scores are the same for every token, and "round_robin" scores choose every expert in turn.
Routing = Literal["random", "fixed", "round_robin"]


@dataclass(frozen=True, eq=False)
class LinearCall:
    """A linear call is one multiplication by a weight matrix."""

    projection: Projection
    input: Tensor  # The shape is [tokens, in_features].
    output: Tensor  # This includes the bias. It is empty unless the trace is detailed.
    expert: int | None  # This is the index of the routed expert that owns the matrix, if any.


@dataclass(frozen=True, eq=False)
class NormCall:
    """A norm call is one call of a normalization module, in the shapes that the module saw."""

    name: str
    module: nn.Module
    input: Tensor
    output: Tensor
    is_gated: bool = False  # The module takes a gate as its second argument.


@dataclass(frozen=True, eq=False)
class EmbeddingCall:
    """An embedding call is one lookup in a table of token or position embeddings."""

    table: Projection
    ids: Tensor
    output: Tensor


@dataclass(frozen=True, eq=False)
class SkippedMoECall:
    """This MoE block did not run. It returned the output of an equivalent block that did."""

    block: MoEBlock
    representative: MoEBlock
    input: Tensor


Call = LinearCall | NormCall | EmbeddingCall | SkippedMoECall
C = TypeVar("C", bound=Call)


def calls_of_type(call_type: type[C], calls: Iterable[Call]) -> list[C]:
    """Return the calls of one type, in their order."""
    return [call for call in calls if isinstance(call, call_type)]


@dataclass
class Trace:
    """A trace holds the calls of one forward pass, and the settings that the pass ran with."""

    # The gain scales all the noise. If it is above 1, it also scales every norm's output.
    gain: float = 1.0
    routing: Routing = "random"
    # The first segment holds the calls before the first layer, and the last holds those after the
    # last layer. Between them is one segment for each layer.
    segments: list[list[Call]] = field(default_factory=lambda: [[]])
    logits: Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def is_detailed(self) -> bool:
        """True for the low-gain trace that the readers get, which also keeps outputs and norms.

        Verification needs only the inputs of the linear calls.
        """
        return self.gain < 1

    def add(self, call: Call) -> None:
        self.segments[-1].append(call)

    def start_segment(self) -> None:
        self.segments.append([])

    def calls(self) -> list[Call]:
        """Return the calls of all segments, in their order."""
        calls = []
        for segment in self.segments:
            calls += segment
        return calls

    def inputs_by_name(self) -> dict[str, Tensor]:
        """Return the input of each weight matrix and of each skipped MoE block.

        Routed experts are left out, because they may get their tokens in any order. An error in
        one of them shows in the input of a later matrix.
        """
        inputs = {}
        for call in self.calls():
            if isinstance(call, LinearCall) and call.expert is None:
                inputs[call.projection.name] = call.input
            elif isinstance(call, SkippedMoECall):
                inputs[call.block.name] = call.input
        return inputs


class Recorder:
    """The recorder holds the current trace, to which fake weights and hooks add their calls."""

    def __init__(self) -> None:
        self.trace = Trace()

    def record(self, forward: Callable[[], Tensor], gain: float, routing: Routing) -> Trace:
        """Run a function that returns logits, and return its trace.

        The gain and the routing stay in force afterwards. So a reader that then tries a candidate
        on the fake weights gets the same noise, and leaves the returned trace unchanged.
        """
        trace = Trace(gain, routing)
        self.trace = trace
        try:
            trace.logits = forward()
        finally:
            self.trace = Trace(gain, routing)
        return trace
