"""Every error that Tokenwell raises.

TokenwellError
├── LoadError              the model cannot be served
│   └── MissingPackageError
├── RequestError           the request is at fault
│   ├── ContextError
│   ├── OversizeError
│   └── UnknownModelError
└── GenerationError        a sound request could not be finished
    ├── QueueFullError
    └── UnavailableError   the engine is stopping, or has died
"""

import errno
import re

from pydantic import ValidationError


class TokenwellError(Exception):
    """The message is a sentence fit to show to a user."""


class LoadError(TokenwellError):
    pass


class MissingPackageError(LoadError):
    def __init__(self, module: str) -> None:
        top = module.partition(".")[0]
        package = _PIP_NAMES.get(top, top.replace("_", "-"))
        super().__init__(
            f"The checkpoint's code needs the package {package}, which is not installed: "
            f"run `pip install {package}`."
        )


class RequestError(TokenwellError):
    def __init__(self, message: str, field: str | None = None, quoting: str = "") -> None:
        """`quoting` is another library's complaint. It may repeat a prompt, so is never logged."""
        self.field, self.reason = field, f"{field}: {message}" if field else message
        super().__init__(f"{self.reason} ({quoting})" if quoting else self.reason)


class ContextError(RequestError):
    code = "context_length_exceeded"

    def __init__(self, tokens: str, context: int, field: str, counted_all: bool = True) -> None:
        """Counting stops early in a prompt that is far too long."""
        amount = tokens if counted_all else f"more than {tokens}"
        super().__init__(f"it has {amount} tokens, and the context holds {context}", field)
        self.tokens = tokens
        self.context = context
        self.counted_all = counted_all


class OversizeError(RequestError):
    """A conversation is past one of the server's limits, so its tokens were never counted."""


class UnknownModelError(RequestError):
    code = "model_not_found"

    def __init__(self, names: list[str]) -> None:
        super().__init__(
            f"This server has only the model{'s' * (len(names) > 1)} {', '.join(names)}."
        )


class GenerationError(TokenwellError):
    pass


class QueueFullError(GenerationError):
    @classmethod
    def at(cls, limit: int) -> "QueueFullError":
        return cls(f"The queue is full (--max-queue is {limit}). Try again shortly.")


class UnavailableError(GenerationError):
    pass


_PIP_NAMES = {"PIL": "pillow", "cv2": "opencv-python", "sklearn": "scikit-learn", "yaml": "pyyaml"}
# From CUDA's messages for the errors after which a process can no longer use the device.
_STICKY = re.compile(
    "illegal (memory|instruction)|device-side assert|launch (failure|timed out)|misaligned address"
    "|uncorrectable|hardware stack|invalid program counter|global/shared address space"
    "|unknown error|driver shutting down|context is destroyed|busy or unavailable"
)


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The field and the complaint, without the value: it may be a key or a prompt."""
    problems = error.errors(include_input=False, include_url=False)
    # A union reports each of its members; the one that got furthest is what was meant.
    rivals = [p for p in problems if p["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(rivals, key=lambda p: len(p["loc"]))
    path = [str(part) for part in problem["loc"] if not _is_type_label(str(part))]
    return ".".join(path), problem["msg"].removeprefix("Value error, ")


def _is_type_label(part: str) -> bool:
    return "[" in part or part in ("str", "int", "bool") or part[:1].isupper() or "-" in part


def summary(error: BaseException) -> str:
    """One line about an exception from code that is not ours."""
    if isinstance(error, TokenwellError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0][:400]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
    refused = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
    return refused or any(phrase in str(error).lower() for phrase in phrases)


def is_device_lost(error: BaseException) -> bool:
    """A library's status may hide such an error, but then the next call gives its own words."""
    from_cuda = type(error).__name__ == "AcceleratorError" or "CUDA error" in str(error)
    return from_cuda and bool(_STICKY.search(str(error).partition("\n")[0]))
