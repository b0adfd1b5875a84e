"""Structured output: llguidance says which tokens may come next, and the rest are masked."""

import json
import re
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from worker.engine.job import Logits
from worker.errors import RequestError
from worker.intake.codec import Codec
from worker.intake.request import SamplingFields

# Only masks: the model chooses how forced text splits into tokens, as it does unconstrained.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# Whitespace is fixed, so that output cannot loop on it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPECIAL = b"\xff"  # llguidance's mark for a token that no text matches


def json_rule(schema: dict[str, Any]) -> str:
    """A schema as the right-hand side of a Lark rule."""
    return f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}"


def grammar_of(fields: SamplingFields) -> tuple[str, str] | None:
    """The Lark grammar that a request asks for, and the field that asks."""
    rules = {}
    if (wanted := fields.response_format) and wanted.type != "text":
        given = wanted.json_schema if wanted.type == "json_schema" else None
        rules["response_format"] = json_rule(given.schema_ if given else {"type": "object"})
    if fields.regex is not None:
        rules["regex"] = f"/{_escape_for_lark(fields.regex) or '()'}/"
    if fields.choice is not None:
        rules["choice"] = " | ".join(json.dumps(c, ensure_ascii=False) for c in fields.choice)
    if len(rules) > 1:
        raise RequestError(f"Give only one of {' and '.join(rules)}.")
    return next(((f"start: {rule}\n", field) for field, rule in rules.items()), None)


def _escape_for_lark(pattern: str) -> str:
    """Also narrows \\d, which would let in the digits of every script."""
    spelt = {"/": r"\/", "\n": r"\n", "\\\n": r"\n", r"\d": "[0-9]"}
    return re.sub(r"\\.|.", lambda match: spelt.get(match[0], match[0]), pattern, flags=re.DOTALL)


class Grammars:
    """Compiles grammars for one vocabulary, on the caller's thread and without the GIL."""

    def __init__(self, codec: Codec, eos_ids: Iterable[int]) -> None:
        ends = sorted(eos_ids)
        tokens = [codec.token_bytes(token) for token in range(codec.vocabulary)]
        for token, text in enumerate(tokens):
            if token in codec.special_tokens or token in ends or not text or text[:1] == _SPECIAL:
                tokens[token] = _SPECIAL + b"<[%d]>" % token
        if not ends:  # llguidance needs one; it lies beyond the logits
            tokens, ends = [*tokens, _SPECIAL + b"<end>"], [len(tokens)]
        by_bytes = {text: token for token, text in enumerate(tokens) if len(text) == 1}

        class Vocabulary(SimpleNamespace):
            def __call__(self, text: bytes) -> list[int]:
                return [by_bytes[b] for b in map(int.to_bytes, text) if b in by_bytes]

        vocabulary = Vocabulary(tokens=tokens, eos_token_id=ends[0], bos_token_id=None)
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends)

    def compile(self, grammar: str, field: str) -> "GrammarConstraint":
        matcher = LLMatcher(
            self._tokenizer, LLMatcher.grammar_from_lark(_OPTIONS + grammar), log_level=0
        )
        if not matcher.is_error():
            matcher.compute_bitmask()  # the first is the slow one, and may find more faults
        problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        if problems:
            raise RequestError(f"it cannot be enforced: {_first_line(problems[0])}", field)
        return GrammarConstraint(matcher)


class GrammarConstraint:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "GrammarConstraint":
        return GrammarConstraint(self._matcher.deep_copy())

    def restrict(self, logits: Logits) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._require_sound()
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(bool)
        np.putmask(logits, ~allowed, -np.inf)

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._require_sound()

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            reason = _first_line(self._matcher.get_error())
            raise RequestError(f"The output format cannot be enforced: {reason}")


def _first_line(message: str) -> str:
    """llguidance follows its reason with the grammar and the parser's state."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    reason = next((line for line in lines if line.startswith("error:")), lines[0])
    return reason.split("): ", 1)[-1][:300] if reason.startswith("at ") else reason[:300]
