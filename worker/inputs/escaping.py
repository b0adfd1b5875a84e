"""This module keeps the control tokens that a client types in a message from acting as such.

A user who typed <|im_end|> could otherwise end their turn and forge another. So before the chat
template runs, a split marker is put inside each control token that a message spells. The prompt is
then tokenized in chunks, cut at the markers, and no tokenizer of any kind sees such a token whole.
"""

import re
from collections.abc import Iterable
from typing import TypeVar

from worker.request_types.json_values import map_json

SPLIT_MARKER = "\ufdd0"  # This is a Unicode noncharacter, so no real text has it.
_NEVER_MATCHES = "(?!)"

T = TypeVar("T")


class ControlTokenEscaper:
    """An escaper puts a split marker after the first character of each of the given tokens."""

    def __init__(self, tokens: Iterable[str]) -> None:
        self._tokens = {token for token in tokens if len(token) > 1}
        self._token_lengths = sorted(set(map(len, self._tokens)))
        # There may be thousands of tokens, so the regex finds only where one could start.
        first_characters = {re.escape(token[0]) for token in self._tokens}
        self._first_character = re.compile("|".join(first_characters) or _NEVER_MATCHES)

    def escape(self, value: T) -> T:
        """Return a copy of a JSON value, with the tokens marked in all of its strings and keys."""
        return map_json(value, self._escape_node)

    def _escape_node(self, node: object) -> object:
        if isinstance(node, str):
            return self._first_character.sub(self._mark_if_token, node)
        return node

    def _mark_if_token(self, match: re.Match[str]) -> str:
        text = match.string
        start = match.start()
        for length in self._token_lengths:
            if text[start : start + length] in self._tokens:
                return match[0] + SPLIT_MARKER
        return match[0]


def unescape(text: str) -> str:
    """Return a text without its split markers."""
    return text.replace(SPLIT_MARKER, "")
