"""These checks name the value in config.json that a model cannot be built with."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping

from huggingface_hub.errors import StrictDataclassError

from worker.errors import LoadError, summarize_error

# Tokenwell reads these keys before transformers has checked anything.
_REQUIRED_TYPES = {"model_type": str, "auto_map": dict, "text_config": dict}
_JSON_TYPE_NAMES = {str: "a string", dict: "an object"}
_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")  # Examples are 64, -0.5 and 1e4.
_MENTIONS_STR = re.compile(r"\bstr\b")


def require_types(checkpoint_name: str, config: Mapping[str, object]) -> None:
    """Raise LoadError if a key that Tokenwell reads itself has a value of the wrong type."""
    for key, required_type in _REQUIRED_TYPES.items():
        value = config.get(key)
        if value and not isinstance(value, required_type):
            raise _config_error(checkpoint_name, f"{key} must be {_JSON_TYPE_NAMES[required_type]}")


@contextlib.contextmanager
def explaining_config_errors(checkpoint_name: str, config: Mapping[str, object]) -> Iterator[None]:
    """Turn an exception that points to a value of config.json into a LoadError that names it."""
    try:
        yield
    except StrictDataclassError as error:
        # The first line of this error is only a heading, and its cause has the details.
        details = str(error.__cause__ or error)
        raise _config_error(checkpoint_name, " ".join(details.split())) from error
    except (KeyError, AttributeError, TypeError) as error:
        problem = _describe_faulty_value(error, config)
        if problem is None:
            raise
        raise _config_error(checkpoint_name, problem) from error


def _describe_faulty_value(error: Exception, config: Mapping[str, object]) -> str | None:
    """Describe the string in the config that probably caused an error, if there is one."""
    for key, text in _string_values(config):
        if isinstance(error, TypeError):
            if _NUMBER.fullmatch(text) and _MENTIONS_STR.search(str(error)):
                problem = f"{key} is the string {json.dumps(text)}, not a number"
                return f"{problem} ({summarize_error(error)})"
        elif str(error).endswith(repr(text)):  # A lookup of the string as a name has failed.
            problem = f"{key} is {json.dumps(text)}, which the model's code does not know"
            if text != text.lower():
                problem += ". Such names are usually in lower case"
            return problem
    return None


def _string_values(config: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string value with its dotted path, but no versions, which look like numbers."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _string_values(value, f"{prefix}{key}.")
        elif isinstance(value, str) and "version" not in key:
            yield prefix + key, value


def _config_error(checkpoint_name: str, problem: str) -> LoadError:
    return LoadError(f"config.json of {checkpoint_name} cannot be used: {problem.rstrip('.')}.")
