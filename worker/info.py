"""`Info` says what is being served, and how. docs/api.md describes its fields under /info."""

from dataclasses import dataclass

from worker.options import Task
from worker.runners.checks import Check


@dataclass(frozen=True)
class Info:
    """These fields are public, both as /info and as `ModelWorker.info`."""

    model: str
    revision: str | None
    dtype: str
    device: str
    runner: str
    runner_reason: str
    kernels: str
    threads: int
    context_length: int
    batching: bool
    max_batch_size: int
    chat_template: str
    weight_bytes: int
    cache_bytes: int
    shims: list[str]
    checks: list[Check]
    prefix_reuse: bool
    gpus: list[str]
    adapters: list[str]
    quantized_by: str | None
    tool_calls: str
    reasoning: str
    kv_cache_dtype: str | None = None  # The generic runner leaves the type to the model's code.
    draft_model: str | None = None
    task: Task = "generate"
    dimensions: int | None = None  # An embedder's vectors have so many.
    takes_images: bool = False
    images_reason: str = ""  # If a model that generates takes only text, this says why.
