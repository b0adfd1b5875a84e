"""This package holds the model and its engine. docs/library.md describes the public names."""

from typing import TYPE_CHECKING

from worker.errors import GenerationError, LoadError, RequestError, TokenwellError
from worker.request_types.generation import GenerateRequest

if TYPE_CHECKING:
    from worker.model_worker import ModelWorker

__all__ = [
    "GenerateRequest",
    "GenerationError",
    "LoadError",
    "ModelWorker",
    "RequestError",
    "TokenwellError",
]


def __getattr__(name: str) -> object:
    # It is imported on first use, because torch takes seconds and `--help` should not wait.
    if name == "ModelWorker":
        from worker.model_worker import ModelWorker

        return ModelWorker
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
