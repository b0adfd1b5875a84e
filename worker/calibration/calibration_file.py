"""Reading a calibration file: plain text, or JSON records that have `text` or `messages`."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from worker.errors import LoadError, TokenwellError, summary

log = logging.getLogger(__name__)

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_NOT_SPACE = re.compile(r"[^\s\ufeff]")  # files that were joined by `cat` have several BOMs


def read_calibration_text(path: Path, tokenizer: Any, most_records: int) -> str:
    """Return the file's text. Of a large data set, only evenly spaced records are taken."""
    try:
        saved = path.expanduser().read_bytes()
        text = saved.decode(json.detect_encoding(saved)).replace("\r\n", "\n")
    except OSError as error:
        raise TokenwellError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise LoadError(f"{path} is not UTF-8 text: give plain text, or JSONL.") from None
    records = _records(path, text)
    if records is None:
        return text
    log.info("%s holds %d JSON records", path, len(records))
    documents = []
    for index in range(0, len(records), max(1, len(records) // most_records)):
        try:
            documents.append(_document(records[index], tokenizer))
        except ValueError as error:
            raise LoadError(f"{path}, record {index + 1}: {error}.") from error
    return "\n\n".join(documents)


def _records(path: Path, text: str) -> list[Any] | None:
    """Return the values of JSONL or the items of a JSON array, or None if the text is prose."""
    decoder = json.JSONDecoder(strict=False)
    records: list[Any] = []
    position = 0
    while start := _NOT_SPACE.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            # Prose may start with something that is valid JSON, but hardly with two objects.
            objects = sum(isinstance(record, dict) for record in records)
            if objects < 2 and path.suffix.lower() not in _JSON_SUFFIXES:
                return None
            raise LoadError(f"{path} is not valid JSON or JSONL: {error}.") from None
        records += value if isinstance(value, list) else [value]
    return records


def _document(record: object, tokenizer: Any) -> str:
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case {"messages": list(messages), **others}:
            return _chat(messages, others.get("tools"), tokenizer)
        case dict():
            found = f"it has {', '.join(map(ascii, record)) or 'no keys'}"
        case _:
            found = "it is no object"
    raise ValueError(f'expected a "text" string or a "messages" list, but {found}')


def _chat(messages: list[Any], tools: object, tokenizer: Any) -> str:
    """Write a conversation in the model's chat template, or as plain paragraphs if it has none."""
    turns = [_with_plain_content(message) for message in messages]
    if not turns or not getattr(tokenizer, "chat_template", None):
        return "\n\n".join(turn["content"] for turn in turns)
    try:
        return str(tokenizer.apply_chat_template(turns, tools=tools, tokenize=False))
    except Exception as error:
        raise ValueError(f"the chat template refuses its messages ({summary(error)})") from error


def _with_plain_content(message: object) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError('each message needs a "role" and a "content"')
    content = message.get("content") or ""
    if isinstance(content, list):
        parts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "".join(part for part in parts if isinstance(part, str))
    return message | {"role": message["role"].lower(), "content": str(content)}
