"""This package holds the model and its engine. docs/library.md describes the public names."""

from typing import TYPE_CHECKING

from worker.errors import GenerationError, LoadError, RequestError, TokenwellError

if TYPE_CHECKING:
    from worker.model_worker import ModelWorker
    from worker.request_types.generation import GenerateRequest

__all__ = [
    "GenerateRequest",
    "GenerationError",
    "LoadError",
    "ModelWorker",
    "RequestError",
    "TokenwellError",
]


def __getattr__(name: str) -> object:
    # These are imported on first use. torch takes seconds, for which `--help` should not wait, and
    # the engine and its backends must run without pydantic, for `bench.gpu`.
    if name == "ModelWorker":
        from worker.model_worker import ModelWorker

        return ModelWorker
    if name == "GenerateRequest":
        from worker.request_types.generation import GenerateRequest

        return GenerateRequest
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
