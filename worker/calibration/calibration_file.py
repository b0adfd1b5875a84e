"""A calibration file holds plain text, or JSON records that have `text` or `messages`."""

import json
import logging
import re
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from worker.errors import LoadError, TokenwellError, summarize_error
from worker.request_types.json_values import Json

log = logging.getLogger(__name__)

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# This skips whitespace and byte order marks. Files that were joined by `cat` have several marks.
_VALUE_START = re.compile(r"[^\s\ufeff]")


def read_calibration_text(path: Path, tokenizer: PreTrainedTokenizerBase, max_records: int) -> str:
    """Return a file's text. A large data set gives about `max_records` evenly spaced records."""
    text = _read_text(path)
    records = _parse_records(path, text)
    if records is None:
        return text
    log.info("%s holds %d JSON records", path, len(records))
    stride = max(1, len(records) // max_records)
    documents = []
    for index in range(0, len(records), stride):
        try:
            documents.append(_record_text(records[index], tokenizer))
        except ValueError as error:
            raise LoadError(f"{path}, record {index + 1}: {error}.") from error
    return "\n\n".join(documents)


def _read_text(path: Path) -> str:
    try:
        raw = path.expanduser().read_bytes()
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n")
    except OSError as error:
        raise TokenwellError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise LoadError(f"{path} is not UTF-8 text: give plain text, or JSONL.") from None


def _parse_records(path: Path, text: str) -> list[object] | None:
    """Return the values of JSONL or the items of a JSON array, or None if the text is prose."""
    decoder = json.JSONDecoder(strict=False)
    records: list[object] = []
    position = 0
    while value_start := _VALUE_START.search(text, position):
        try:
            value, position = decoder.raw_decode(text, value_start.start())
        except json.JSONDecodeError as error:
            # Prose may start with something that is valid JSON, but hardly with two objects.
            objects = [record for record in records if isinstance(record, dict)]
            if len(objects) < 2 and path.suffix.lower() not in _JSON_SUFFIXES:
                return None
            raise LoadError(f"{path} is not valid JSON or JSONL: {error}.") from None
        if isinstance(value, list):
            records.extend(value)
        else:
            records.append(value)
    return records


def _record_text(record: object, tokenizer: PreTrainedTokenizerBase) -> str:
    """Return the text of one record, or raise ValueError."""
    match record:
        case str(text) | {"text": str(text)}:
            return text
        case {"messages": list(messages), **other_fields}:
            return _chat_text(messages, other_fields.get("tools"), tokenizer)
        case dict():
            problem = f"it has {', '.join(map(ascii, record)) or 'no keys'}"
        case _:
            problem = "it is not a JSON object"
    raise ValueError(f'expected a "text" string or a "messages" list, but {problem}')


def _chat_text(messages: list[object], tools: object, tokenizer: PreTrainedTokenizerBase) -> str:
    """Return a conversation in the model's chat template, or as paragraphs if it has none."""
    turns = [_normalize_message(message) for message in messages]
    if not turns or not getattr(tokenizer, "chat_template", None):
        return "\n\n".join(turn["content"] for turn in turns)
    try:
        return str(tokenizer.apply_chat_template(turns, tools=tools, tokenize=False))
    except Exception as error:
        raise ValueError(
            f"the chat template refuses its messages ({summarize_error(error)})"
        ) from error


def _normalize_message(message: object) -> Json:
    """Return a message whose role is in lower case, and whose content is a string."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError('each message needs a "role" and a "content"')
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "".join(map(_content_part_text, content))
    return message | {"role": message["role"].lower(), "content": str(content)}


def _content_part_text(content_part: object) -> str:
    match content_part:
        case str(text) | {"text": str(text)}:
            return text
        case _:
            return ""
