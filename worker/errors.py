"""This module defines the errors that Tokenwell raises, and interprets those of other libraries.

TokenwellError
├── LoadError              The model cannot be served.
│   └── MissingPackageError
├── RequestError           The request is at fault.
│   ├── ContextError
│   ├── OversizeError
│   └── UnknownModelError
└── GenerationError        A valid request could not be finished.
    ├── QueueFullError
    └── UnavailableError
"""

import errno
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

# These modules are installed under another name than the one that they are imported by.
_PIP_NAMES = {"PIL": "pillow", "cv2": "opencv-python", "sklearn": "scikit-learn", "yaml": "pyyaml"}

# These phrases are from CUDA's "sticky" errors, after which a process cannot use the device again.
_STICKY_CUDA_ERROR = re.compile(
    "illegal (memory|instruction)|device-side assert|launch (failure|timed out)|misaligned address"
    "|uncorrectable|hardware stack|invalid program counter|global/shared address space"
    "|unknown error|driver shutting down|context is destroyed|busy or unavailable"
)
_OUT_OF_MEMORY_PHRASES = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "alloc_failed",
)
_MAX_SUMMARY_CHARACTERS = 400


class TokenwellError(Exception):
    """This is the base of Tokenwell's errors. The message of each is fit to show to a user."""


class LoadError(TokenwellError):
    """The model cannot be served."""


class MissingPackageError(LoadError):
    """The checkpoint's remote code imports a package that is not installed."""

    @classmethod
    def of_module(cls, module: str) -> "MissingPackageError":
        top_level_module = module.partition(".")[0]
        package = _PIP_NAMES.get(top_level_module, top_level_module.replace("_", "-"))
        return cls(
            f"The checkpoint's code needs the package {package}, which is not installed: "
            f"run `pip install {package}`."
        )


class RequestError(TokenwellError):
    """The request is invalid.

    `field` names the request field that is at fault, and `detail` is the message of another
    library's error. The client gets all of it. The log gets only `reason`, which leaves out the
    detail, because that may repeat a prompt.
    """

    def __init__(self, message: str, field: str | None = None, detail: str = "") -> None:
        if field:
            message = f"{field}: {message}"
        self.field = field
        self.loggable_message = message
        if detail:
            message = f"{message} ({detail})"
        super().__init__(message)


class ContextLengthError(RequestError):
    """The prompt is longer than the model's context.

    Counting stops early in a prompt that is far too long. `counted_all` is then false, and
    `tokens` is a lower bound.
    """

    code = "context_length_exceeded"

    def __init__(
        self, tokens: str, context: int, field: str, counted_all: bool = True, advice: str = ""
    ) -> None:
        amount = tokens if counted_all else f"more than {tokens}"
        super().__init__(f"it has {amount} tokens, and the context holds {context}{advice}", field)
        self.tokens = tokens
        self.max_model_len = context
        self.counted_all = counted_all


class ConversationTooLargeError(RequestError):
    """A conversation is past one of the server's limits, so its tokens were never counted."""


class UnknownModelError(RequestError):
    """The request's `model` names neither the served model nor one of its LoRA adapters."""

    code = "model_not_found"

    def __init__(self, names: list[str]) -> None:
        noun = "models" if len(names) > 1 else "model"
        super().__init__(f"This server has only the {noun} {', '.join(names)}.")


class GenerationError(TokenwellError):
    """A valid request could not be finished."""


class QueueFullError(GenerationError):
    """The request was turned away, because the queue of waiting sequences is full."""

    @classmethod
    def for_limit(cls, limit: int) -> "QueueFullError":
        """Return the error for a queue that holds `limit` sequences."""
        return cls(f"The queue is full (--max-queue is {limit}). Try again shortly.")


class UnavailableError(GenerationError):
    """The engine is stopping, or has died."""


def first_validation_error(error: "ValidationError") -> tuple[str, str]:
    """Return the dotted path of the first invalid field, and what is wrong with it.

    The field's value is left out, because it may be an API key or a prompt.
    """
    problems = error.errors(include_input=False, include_url=False)
    # A union reports a problem for each of its members. The member whose validation got deepest
    # is the one that the client meant.
    first_field = problems[0]["loc"][:1]
    problems_of_field = [problem for problem in problems if problem["loc"][:1] == first_field]
    deepest = max(problems_of_field, key=lambda problem: len(problem["loc"]))
    path = [segment for segment in map(str, deepest["loc"]) if not _is_type_label(segment)]
    return ".".join(path), deepest["msg"].removeprefix("Value error, ")


def _is_type_label(segment: str) -> bool:
    """Return True if a segment of pydantic's error path names a union's member, not a field.

    Examples are `str`, `list[int]`, `Tool` and `function-before`.
    """
    if segment in ("str", "int", "bool"):
        return True
    return "[" in segment or "-" in segment or segment[:1].isupper()


def summarize_error(error: BaseException) -> str:
    """Return a one-line description of an exception, which may come from another library."""
    if isinstance(error, TokenwellError):
        return str(error)
    type_name = type(error).__name__
    first_line = str(error).strip().partition("\n")[0]
    if not first_line:
        return type_name
    return f"{type_name}: {first_line[:_MAX_SUMMARY_CHARACTERS]}"


def is_out_of_memory(error: BaseException) -> bool:
    """Return True if the error reports a failed allocation, on the host or on a device."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    message = str(error).lower()
    return any(phrase in message for phrase in _OUT_OF_MEMORY_PHRASES)


def is_device_lost(error: BaseException) -> bool:
    """Return True if the error is one after which the process cannot use its GPU again.

    A library such as cuBLAS may report such an error as a status of its own, which is not
    recognized here. The next CUDA call then fails with CUDA's own message, which is.
    """
    message = str(error)
    if type(error).__name__ != "AcceleratorError" and "CUDA error" not in message:
        return False
    first_line = message.partition("\n")[0]
    return _STICKY_CUDA_ERROR.search(first_line) is not None


def find_missing_package(error: BaseException | None) -> Exception | None:
    """Return the error, or one of those that led to it, that says that a package is missing."""
    while error is not None:
        if isinstance(error, MissingPackageError | ModuleNotFoundError):
            return error
        error = error.__cause__ or error.__context__
    return None
