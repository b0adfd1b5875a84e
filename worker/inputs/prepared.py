"""What goes with an order into the intake, and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass

from worker.engine.request import EngineRequest
from worker.tool_calls.deltas import Parser


@dataclass(frozen=True)
class PreparedRequest:
    prompts: list[list[int]]
    engine_requests: list[EngineRequest]  # prompt by prompt
    new_parser: Callable[[], Parser]
