"""Reading the file that --chat-template names.

Any text is valid Jinja, so a wrapper that was left around a template would be in every prompt.
"""

import json
import re
from pathlib import Path

from worker.errors import LoadError, summary

Templates = str | dict[str, str]  # one template, or several by name as in tokenizer_config.json

_QUOTES = "\"'`\u201c\u201d\u2018\u2019"
_QUOTED = re.compile(rf"\s*[rf(]?\s*[{_QUOTES}].*[{_QUOTES}][\s,;)]*", re.DOTALL)
_KEY_OR_ASSIGNMENT = re.compile(
    r"""\A\s*([\w.]*template\s*=|chat_template\s*:)|"chat_template"\s*:\s*["\[]""", re.IGNORECASE
)
_JINJA_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}", re.DOTALL)


def templates_in(path: Path) -> Templates:
    """Return the file's Jinja source. A JSON file gives its string, or its `chat_template`."""
    if _JINJA_TAG.search(str(path)):
        raise LoadError(
            "--chat-template takes a file: save the template in one, and give its path."
        )
    try:
        saved = path.expanduser().read_bytes()
        text = saved.decode(json.detect_encoding(saved))
    except UnicodeDecodeError:
        raise LoadError(f"The chat template {path} is not UTF-8 text.") from None
    except Exception as error:
        raise LoadError(f"The chat template {path} cannot be used: {summary(error)}") from None
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        _require_bare(text, path)
        return text
    return _from_json(value, path)


def _from_json(value: object, path: Path) -> Templates:
    if isinstance(value, dict):
        value = value.get("chat_template")
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {str(entry.get("name")): entry.get("template") for entry in value}
    if isinstance(value, str):
        _require_bare(value, path)
        return value
    if isinstance(value, dict):
        used = {name: value[name] for name in ("default", "tool_use") if name in value}
        if used and all(isinstance(source, str) for source in used.values()):
            return used
    raise LoadError(
        f"The chat template {path} is JSON, but its `chat_template` is neither a string nor a "
        "list with a template named default or tool_use."
    )


def _require_bare(source: str, path: Path) -> None:
    literal_text = _JINJA_TAG.sub("", source)
    if _QUOTED.fullmatch(source):
        problem = "is inside quotes or a code fence"
    elif _KEY_OR_ASSIGNMENT.search(literal_text):
        problem = "has a key or an assignment before the template"
    elif "\n" not in source.strip() and "\\n" in literal_text:
        problem = "has \\n where it should have line breaks, as if copied out of a JSON string"
    else:
        return
    raise LoadError(
        f"The chat template {path} {problem}. Give a file with only the Jinja source, or valid "
        "JSON with a `chat_template`."
    )
