"""This module reads the file that --chat-template names.

People copy a template out of JSON, Python or Markdown. Any text is valid Jinja, so a wrapper that
was left around the template would end up in every prompt. It is removed if it is valid JSON, and
refused otherwise.
"""

import json
import re
from pathlib import Path

from worker.errors import LoadError, summarize_error

# This is the Jinja source of one template, or of several by name, as in tokenizer_config.json.
TemplateSources = str | dict[str, str]

_USED_TEMPLATE_NAMES = ("default", "tool_use")
_QUOTES = "\"'`\u201c\u201d\u2018\u2019"  # The last four are typographic quotes.
_QUOTED_TEXT = re.compile(
    rf"""
    \s* [rf(]? \s*               # A Python string may have a prefix or an opening bracket.
    [{_QUOTES}] .* [{_QUOTES}]
    [\s,;)]*                     # Some of the code after the string may have been copied too.
    """,
    re.DOTALL | re.VERBOSE,
)
_KEY_OR_ASSIGNMENT = re.compile(
    r"""
    \A \s* [\w.]*template \s* =           # Python has `tokenizer.chat_template = ...`.
    | \A \s* chat_template \s* :          # YAML has `chat_template: ...`.
    | "chat_template" \s* : \s* ["\[]     # JSON has `"chat_template": "..."`.
    """,
    re.IGNORECASE | re.VERBOSE,
)
# This matches {{ an expression }}, {% a statement %} and {# a comment #}.
_JINJA_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}", re.DOTALL)


def read_template_file(path: Path) -> TemplateSources:
    """Return the file's Jinja source. A JSON file gives its string, or its `chat_template`."""
    if _JINJA_TAG.search(str(path)):
        raise LoadError(
            "--chat-template takes a file: save the template in one, and give its path."
        )
    text = _read_text(path)
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        _require_no_wrapper(text, path)
        return text
    return _templates_from_json(value, path)


def _read_text(path: Path) -> str:
    """Read a file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        content = path.expanduser().read_bytes()
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise LoadError(f"The chat template {path} is not UTF-8 text.") from None
    except Exception as error:
        raise LoadError(
            f"The chat template {path} cannot be used: {summarize_error(error)}"
        ) from None


def _templates_from_json(value: object, path: Path) -> TemplateSources:
    if isinstance(value, dict):
        value = value.get("chat_template")
    if isinstance(value, str):
        _require_no_wrapper(value, path)
        return value

    # Several templates are saved as a list of objects with a `name` and a `template`.
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        value = {str(entry.get("name")): entry.get("template") for entry in value}
    if isinstance(value, dict):
        sources = {name: value[name] for name in _USED_TEMPLATE_NAMES if name in value}
        if sources and all(isinstance(source, str) for source in sources.values()):
            return sources
    raise LoadError(
        f"The chat template {path} is JSON, but its `chat_template` is neither a string nor a "
        "list with a template named default or tool_use."
    )


def _require_no_wrapper(source: str, path: Path) -> None:
    """Raise LoadError if the source still has some of the text that it was copied out of."""
    literal_text = _JINJA_TAG.sub("", source)
    if _QUOTED_TEXT.fullmatch(source):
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
