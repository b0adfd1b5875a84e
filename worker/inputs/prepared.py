"""The input processor returns this type."""

from collections.abc import Callable
from dataclasses import dataclass

from worker.engine.request import EngineRequest
from worker.tool_calls.deltas import Parser


@dataclass(frozen=True)
class PreparedRequest:
    """A prepared request is validated and tokenized, and can be submitted to the engine."""

    prompts: list[list[int]]
    # Each sequence has one engine request. All those of the first prompt come first.
    engine_requests: list[EngineRequest]
    # This makes the parser for the text of one sequence.
    new_parser: Callable[[], Parser]
