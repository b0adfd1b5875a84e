"""Every error that Tokenwell raises.

TokenwellError
├── LoadError              the model cannot be served
│   └── MissingPackageError
├── RequestError           the request is at fault
└── GenerationError        a sound request could not be finished
    ├── QueueFullError
    └── UnavailableError   the engine is stopping, or has died
"""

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
    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field


class GenerationError(TokenwellError):
    pass


class QueueFullError(GenerationError):
    pass


class UnavailableError(GenerationError):
    pass


_PIP_NAMES = {"PIL": "pillow", "cv2": "opencv-python", "sklearn": "scikit-learn", "yaml": "pyyaml"}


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
    return isinstance(error, MemoryError) or any(p in str(error).lower() for p in phrases)


def is_device_lost(error: BaseException) -> bool:
    """Such errors are sticky: every later call on the device fails too."""
    return not is_out_of_memory(error) and (
        type(error).__name__ == "AcceleratorError" or "CUDA error" in str(error)
    )
