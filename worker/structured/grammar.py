"""Structured output: llguidance says which tokens may come next, and the rest are masked."""

import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask

from worker.errors import RequestError
from worker.sampling.constraint import Constraint
from worker.sampling.params import Mask
from worker.structured.rules import Grammar
from worker.tokenizer import Tokenizer

T = TypeVar("T")

# Only masks: the model chooses how forced text splits into tokens, as it does unconstrained.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_SPECIAL = b"\xff"  # llguidance's mark for a token that no text matches
# Room for any schema within our own limits. The defaults fail at 501 optional properties.
_LIMITS = LLParserLimits(max_items_in_row=50_000, step_max_items=500_000, verbose_errors=False)
# Masks are made on the engine thread, so an ambiguous grammar must not take it from the others.
_MASK_SECONDS, _MASK_SECONDS_PER_TOKEN = 1.0, 0.05
_FORCED_BYTES = 64
_GUESS_SECONDS = 0.01  # a grammar that takes longer to say what it forces is not asked again
_stack_size_lock = threading.Lock()


class GrammarBackend:
    """Compiles grammars for one vocabulary, without the GIL."""

    def __init__(self, tokenizer: Tokenizer, eos_ids: Iterable[int]) -> None:
        ends = sorted(eos_ids)
        tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
        for token, text in enumerate(tokens):
            if (
                token in tokenizer.special_tokens
                or token in ends
                or not text
                or text[:1] == _SPECIAL
            ):
                tokens[token] = _SPECIAL + b"<[%d]>" % token
        if not ends:  # llguidance needs one; it lies beyond the logits
            tokens, ends = [*tokens, _SPECIAL + b"<end>"], [len(tokens)]
        by_bytes = self._by_bytes = {text: token for token, text in enumerate(tokens)}

        class Vocabulary(SimpleNamespace):
            def __call__(self, text: bytes) -> list[int]:
                return [by_bytes[b] for b in map(int.to_bytes, text) if b in by_bytes]

        vocabulary = Vocabulary(tokens=tokens, eos_token_id=ends[0], bos_token_id=None)
        self.size = len(tokens)
        self._special = {name.encode(): token for token, name in tokenizer.special_tokens.items()}
        names = sorted(filter(None, self._special), key=len, reverse=True)
        self._special_names = re.compile(b"(%s)" % (b"|".join(map(re.escape, names)) or b"(?!)"))
        self._hf_tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=ends)

    def compile(self, grammar: Grammar) -> "GrammarConstraint":
        text = f"{_OPTIONS}start: {grammar.start}\n{grammar.rules}"

        def build() -> LLMatcher:
            lark = LLMatcher.grammar_from_lark(text)
            matcher = LLMatcher(self._hf_tokenizer, lark, log_level=0, limits=_LIMITS)
            if not matcher.is_error():
                matcher.compute_bitmask()  # the first is the slow one, and may find more faults
            return matcher

        matcher = _on_deep_stack(build, text)
        if matcher.is_error():
            reason = _first_line(matcher.get_error())
            raise RequestError("it cannot be enforced", grammar.field, reason)
        return GrammarConstraint(matcher, self, grammar.field)

    def as_written(self, text: bytes) -> list[int]:
        """Byte by byte, but for control tokens."""
        tokens = []
        for part in self._special_names.split(text):
            each = [self._by_bytes.get(bytes([byte]), 0) for byte in part]
            tokens += [self._special[part]] if part in self._special else each
        return tokens

    def spell(self, text: bytes) -> list[int]:
        """By the longest token each time. A guess need not wait for the real tokenizer."""
        tokens, text = [], text[:_FORCED_BYTES]
        while size := next((n for n in range(len(text), 0, -1) if text[:n] in self._by_bytes), 0):
            tokens.append(self._by_bytes[text[:size]])
            text = text[size:]
        return tokens


def is_valid_rule(rule: str) -> bool:
    """True if llguidance can compile this right-hand side of a rule, for any vocabulary."""
    lark = LLMatcher.grammar_from_lark(f"start: {rule}")
    return not _on_deep_stack(lambda: LLMatcher.validate_grammar(lark), rule)


def _on_deep_stack(build: Callable[[], T], grammar: str) -> T:
    """llguidance recurses along a chain of rules or `$ref`s, and an overflow ends the process."""
    megabytes = 16 + len(grammar) // 2000
    with ThreadPoolExecutor(1) as pool:
        with _stack_size_lock:
            usual = threading.stack_size(megabytes << 20)
            try:
                building = pool.submit(build)
            finally:
                threading.stack_size(usual)
        return building.result()


class GrammarConstraint(Constraint):
    def __init__(self, matcher: LLMatcher, vocabulary: GrammarBackend, field: str) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._field = field
        self._mask = allocate_token_bitmask(1, vocabulary.size)
        self._seconds_left = _MASK_SECONDS
        self._guesses = True

    def copy(self) -> "GrammarConstraint":
        return GrammarConstraint(self._matcher.deep_copy(), self._vocabulary, self._field)

    def allowed(self) -> Mask:
        started = time.thread_time()
        fill_next_token_bitmask(self._matcher, self._mask)
        self._require_sound()
        left = self._seconds_left + _MASK_SECONDS_PER_TOKEN - (time.thread_time() - started)
        if left < 0:
            raise RequestError("it takes too long to enforce: make it less ambiguous", self._field)
        self._seconds_left = min(left, _MASK_SECONDS)
        words: Mask = self._mask[0]
        return words

    def forced(self) -> list[int]:
        if not self._guesses:
            return []
        started = time.thread_time()
        text = self._matcher.deep_copy().compute_ff_bytes()  # asking commits a parser to them
        self._guesses = time.thread_time() - started < _GUESS_SECONDS
        return self._vocabulary.spell(text)

    def advance(self, token_id: int, redrawn: bool = False) -> None:
        self._matcher.consume_token(token_id)
        self._require_sound()

    def try_advance(self, token_id: int) -> bool:
        """Take the token if the grammar allows it. Otherwise return False, and change nothing."""
        return self._matcher.try_consume_tokens([token_id]) == 1

    def follows(self, text: bytes) -> bool:
        """Take text that was written before this was in force. It may run past the end."""
        for token in self._vocabulary.as_written(text):
            if not self.satisfied and not self.try_advance(token):
                return False
        return True

    @property
    def satisfied(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            reason = _first_line(self._matcher.get_error())
            raise RequestError("it cannot be enforced", self._field, reason)


def _first_line(message: str) -> str:
    """llguidance follows its reason with the grammar and the parser's state."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    reason = next((line for line in lines if line.startswith("error:")), lines[0])
    return reason.split("): ", 1)[-1][:300] if reason.startswith("at ") else reason[:300]
