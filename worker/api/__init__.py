"""The server imports the worker through this package and no other.

Importing it is quick, because nothing here needs torch. What does need torch, or the hub's client,
is in a submodule: `model_worker`, `quantize` and `preflight`.

This is not the public interface of the library, which docs/library.md describes.
"""

from worker.client import EngineClient
from worker.engine.stats import EngineStats, Outcome, RequestStats, StatLogger
from worker.errors import (
    ContextError,
    OversizeError,
    QueueFullError,
    RequestError,
    TokenwellError,
    UnavailableError,
    UnknownModelError,
    first_problem,
    summary,
)
from worker.inputs.prepared import PreparedRequest
from worker.ndjson import error_line, score_fields, token_line
from worker.options import Tokens, WorkerOptions, format_size, size
from worker.request_types.base import Integer, List, RequestBody, RequestObject, one_of, too_deep
from worker.request_types.generation import GenerateRequest, GenerationRequest, SamplingFields
from worker.request_types.json_values import Json, nested_values
from worker.request_types.limits import RequestLimits
from worker.request_types.messages import (
    Conversation,
    Function,
    Message,
    folded_role,
    with_media_as_notes,
    without_billing_line,
)
from worker.tool_calls.deltas import (
    ArgumentsDelta,
    Delta,
    Parser,
    PlainTextParser,
    ReasoningDelta,
    ToolCallEnd,
    ToolCallStart,
    token_name,
)

__all__ = [
    "ArgumentsDelta",
    "ContextError",
    "Conversation",
    "Delta",
    "EngineClient",
    "EngineStats",
    "Function",
    "GenerateRequest",
    "GenerationRequest",
    "Integer",
    "Json",
    "List",
    "Message",
    "Outcome",
    "OversizeError",
    "Parser",
    "PlainTextParser",
    "PreparedRequest",
    "QueueFullError",
    "ReasoningDelta",
    "RequestBody",
    "RequestError",
    "RequestLimits",
    "RequestObject",
    "RequestStats",
    "SamplingFields",
    "StatLogger",
    "Tokens",
    "TokenwellError",
    "ToolCallEnd",
    "ToolCallStart",
    "UnavailableError",
    "UnknownModelError",
    "WorkerOptions",
    "error_line",
    "first_problem",
    "folded_role",
    "format_size",
    "nested_values",
    "one_of",
    "score_fields",
    "size",
    "summary",
    "token_line",
    "token_name",
    "too_deep",
    "with_media_as_notes",
    "without_billing_line",
]
