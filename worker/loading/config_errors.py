"""Naming the value in config.json that a model cannot be built with."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from worker.errors import LoadError, summary

# These are read before transformers has checked anything.
_TYPES = {
    "model_type": (str, "a string"),
    "auto_map": (dict, "an object"),
    "text_config": (dict, "an object"),
}
_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")


def require_types(name: str, values: Mapping[str, Any]) -> None:
    for key, (wanted, words) in _TYPES.items():
        if values.get(key) and not isinstance(values[key], wanted):
            raise _refusal(name, f"{key} must be {words}")


@contextlib.contextmanager
def explaining_config_errors(name: str, values: Mapping[str, Any]) -> Iterator[None]:
    """Turn an exception that points to a value of config.json into a LoadError that names it."""
    try:
        yield
    except StrictDataclassError as error:  # its first line is only a heading
        raise _refusal(name, " ".join(str(error.__cause__ or error).split())) from error
    except (KeyError, AttributeError, TypeError) as error:
        if problem := _suspect(error, values):
            raise _refusal(name, problem) from error
        raise


def _suspect(error: Exception, values: Mapping[str, Any]) -> str | None:
    for key, text in _strings(values):
        if isinstance(error, TypeError):
            if _NUMBER.fullmatch(text) and re.search(r"\bstr\b", str(error)):
                return f"{key} is the string {json.dumps(text)}, not a number ({summary(error)})"
        elif str(error).endswith(repr(text)):
            hint = "" if text == text.lower() else ". Such names are usually in lower case"
            return f"{key} is {json.dumps(text)}, which the model's code does not know{hint}"
    return None


def _strings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string value with its dotted path, but no versions, which look like numbers."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _strings(value, f"{prefix}{key}.")
        elif isinstance(value, str) and "version" not in key:
            yield prefix + key, value


def _refusal(name: str, problem: str) -> LoadError:
    return LoadError(f"config.json of {name} cannot be used: {problem.rstrip('.')}.")
