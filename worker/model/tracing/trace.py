"""What one forward of the twin gave to its matrices and norms."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from worker.model.spec import Projection
from worker.model.tracing.kinds import MoeBlock

# What the routers return: noise; the same for every token; or scores that use every expert in turn.
Routing = Literal["random", "fixed", "covering"]


@dataclass(frozen=True)
class Product:
    projection: Projection
    x: Tensor  # [tokens, inputs]
    y: Tensor
    expert: int | None


@dataclass(frozen=True)
class Normed:
    name: str
    module: nn.Module
    x: Tensor  # as the module got it
    y: Tensor


@dataclass(frozen=True)
class Lookup:
    table: Projection
    ids: Tensor
    y: Tensor


@dataclass(frozen=True)
class Repeat:
    """A MoE block that was not run, because an identical one was. It gave that one's output."""

    block: MoeBlock
    original: MoeBlock
    x: Tensor


Event = Product | Normed | Lookup | Repeat


@dataclass
class Trace:
    """Events before the first layer, in each layer, and after the last."""

    gain: float = 1.0  # of all the noise and, if above 1, of every norm's output
    routing: Routing = "random"
    stages: list[list[Event]] = field(default_factory=lambda: [[]])
    logits: Tensor = field(default_factory=lambda: torch.empty(0))

    @property
    def is_complete(self) -> bool:
        """True for the quiet forward that is read. A trial needs only the matrices' inputs."""
        return self.gain < 1

    def add(self, event: Event) -> None:
        self.stages[-1].append(event)

    def events(self) -> list[Event]:
        return [event for stage in self.stages for event in stage]

    def inputs(self) -> dict[str, Tensor]:
        """Return what each matrix was given. Experts show in what comes of them."""
        inputs = {}
        for event in self.events():
            if isinstance(event, Product) and event.expert is None:
                inputs[event.projection.name] = event.x
            elif isinstance(event, Repeat):
                inputs[event.block.name] = event.x
        return inputs
