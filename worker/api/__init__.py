"""The server imports the worker through this package and no other.

Importing it is quick, because nothing here needs torch. What does need torch, or the hub's client,
is in a submodule: `model_worker`, `quantize` and `preflight`.

This is not the public interface of the library, which docs/library.md describes.
"""

from worker.client import EngineClient
from worker.engine.stats import EngineStats, Outcome, RequestStats, StatLogger
from worker.errors import (
    ContextLengthError,
    ConversationTooLargeError,
    QueueFullError,
    RequestError,
    TokenwellError,
    UnavailableError,
    UnknownModelError,
    first_validation_error,
    summarize_error,
)
from worker.inputs.prepared import PreparedRequest
from worker.ndjson import error_line, score_fields, token_line
from worker.options import (
    DEFAULT_CALIBRATION_TOKENS,
    DEFAULT_HEAD_BITS,
    INT8_BITS,
    NF4_BITS,
    Task,
    TokenCount,
    WorkerOptions,
    byte_size_validator,
    format_size,
)
from worker.pooling.client import PoolingClient
from worker.pooling.job import PoolingJob
from worker.request_types.base import (
    Integer,
    List,
    RequestBody,
    RequestObject,
    nesting_error,
    require_type_in,
)
from worker.request_types.generation import (
    GenerateRequest,
    GenerationRequest,
    Infill,
    SamplingFields,
)
from worker.request_types.json_values import Json, nested_values
from worker.request_types.limits import RequestLimits
from worker.request_types.messages import (
    Conversation,
    Function,
    Message,
    image_url_of,
    normalize_role,
    replace_media_with_notes,
    without_billing_line,
)
from worker.request_types.pooling import EmbeddingRequest, PoolingRequest, RerankRequest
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
    "DEFAULT_CALIBRATION_TOKENS",
    "DEFAULT_HEAD_BITS",
    "INT8_BITS",
    "NF4_BITS",
    "ArgumentsDelta",
    "ContextLengthError",
    "Conversation",
    "ConversationTooLargeError",
    "Delta",
    "EmbeddingRequest",
    "EngineClient",
    "EngineStats",
    "Function",
    "GenerateRequest",
    "GenerationRequest",
    "Infill",
    "Integer",
    "Json",
    "List",
    "Message",
    "Outcome",
    "Parser",
    "PlainTextParser",
    "PoolingClient",
    "PoolingJob",
    "PoolingRequest",
    "PreparedRequest",
    "QueueFullError",
    "ReasoningDelta",
    "RequestBody",
    "RequestError",
    "RequestLimits",
    "RequestObject",
    "RequestStats",
    "RerankRequest",
    "SamplingFields",
    "StatLogger",
    "Task",
    "TokenCount",
    "TokenwellError",
    "ToolCallEnd",
    "ToolCallStart",
    "UnavailableError",
    "UnknownModelError",
    "WorkerOptions",
    "byte_size_validator",
    "error_line",
    "first_validation_error",
    "format_size",
    "image_url_of",
    "nested_values",
    "nesting_error",
    "normalize_role",
    "replace_media_with_notes",
    "require_type_in",
    "score_fields",
    "summarize_error",
    "token_line",
    "token_name",
    "without_billing_line",
]
