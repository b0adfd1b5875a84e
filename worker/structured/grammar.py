"""This module wraps llguidance, which computes the mask of tokens that a grammar allows next."""

import re
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask

from worker.errors import RequestError
from worker.sampling.constraint import Constraint
from worker.sampling.params import TokenMask
from worker.structured.rules import Grammar
from worker.tokenizer import Tokenizer

T = TypeVar("T")

# llguidance only masks. The model chooses how forced text splits into tokens, as it always does.
_GRAMMAR_OPTIONS = '%llguidance {"no_forcing": true}\n'
# llguidance takes a token that starts with this byte for one that no text matches.
_SPECIAL_PREFIX = b"\xff"
# These leave room for any schema within our own limits. The defaults fail at 501 optional keys.
_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=50_000, step_max_items=500_000, verbose_errors=False
)
_MATCHES_NOTHING = b"(?!)"

# Masks are computed on the engine thread, so an ambiguous grammar would stall other requests.
# A grammar may take 50 ms a token on average, and may run ahead of that by one second.
_MASK_SECONDS_PER_TOKEN = 0.05
_MASK_RESERVE_SECONDS = 1.0

# The text that a grammar forces is proposed as draft tokens for speculative decoding.
_MAX_DRAFT_BYTES = 64
_MAX_DRAFT_SECONDS = 0.01  # A grammar that takes longer to give that text is not asked again.

_BASE_STACK_MEGABYTES = 16
_CHARACTERS_PER_STACK_MEGABYTE = 2000
_stack_size_lock = threading.Lock()  # The stack size of new threads is a process-wide setting.

_MAX_REASON_CHARACTERS = 300


class _Vocabulary:
    """This is the tokenizer interface that llguidance's `TokenizerWrapper` expects."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], eos_token_id: int) -> None:
        self.tokens = tokens
        self.eos_token_id = eos_token_id
        self.ids_by_bytes = {text: token_id for token_id, text in enumerate(tokens)}

    def __call__(self, text: bytes) -> list[int]:
        """Return one token for each byte, and skip the bytes that have no token."""
        token_ids = []
        for byte in text:
            token_id = self.ids_by_bytes.get(bytes([byte]))
            if token_id is not None:
                token_ids.append(token_id)
        return token_ids


class GrammarBackend:
    """This compiles grammars for one vocabulary, without holding the GIL."""

    def __init__(self, tokenizer: Tokenizer, eos_ids: Iterable[int]) -> None:
        end_ids = sorted(eos_ids)
        tokens = _token_bytes_for_llguidance(tokenizer, end_ids)
        if not end_ids:
            # llguidance needs an end token. This one lies beyond the logits, so is never sampled.
            end_ids = [len(tokens)]
            tokens.append(_SPECIAL_PREFIX + b"<end>")
        vocabulary = _Vocabulary(tokens, eos_token_id=end_ids[0])
        self.vocab_size = len(tokens)
        self._ids_by_bytes = vocabulary.ids_by_bytes
        self._ll_tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=end_ids)

        self._special_ids: dict[bytes, int] = {}
        for token_id, name in tokenizer.special_tokens.items():
            self._special_ids[name.encode()] = token_id
        longest_first = sorted(filter(None, self._special_ids), key=len, reverse=True)
        any_name = b"|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING
        self._special_token_pattern = re.compile(b"(%s)" % any_name)

    def compile(self, grammar: Grammar) -> "GrammarConstraint":
        """Return a constraint at the start of the grammar, or raise RequestError."""
        source = f"{_GRAMMAR_OPTIONS}start: {grammar.start}\n{grammar.rules}"

        def build_matcher() -> LLMatcher:
            lark = LLMatcher.grammar_from_lark(source)
            matcher = LLMatcher(self._ll_tokenizer, lark, log_level=0, limits=_PARSER_LIMITS)
            if not matcher.is_error():
                matcher.compute_bitmask()  # The first mask is slow, and may reveal more errors.
            return matcher

        matcher = _run_on_deep_stack(build_matcher, len(source))
        _raise_if_failed(matcher, grammar.field)
        return GrammarConstraint(matcher, self, grammar.field)

    def encode_bytewise(self, text: bytes) -> list[int]:
        """Return one token for each special token in the text, and one for each other byte."""
        token_ids = []
        for segment in self._special_token_pattern.split(text):
            if segment in self._special_ids:
                token_ids.append(self._special_ids[segment])
                continue
            for byte in segment:
                token_ids.append(self._ids_by_bytes.get(bytes([byte]), 0))
        return token_ids

    def encode_greedily(self, text: bytes) -> list[int]:
        """Encode the start of a text by longest match. Draft tokens need no exact tokenizer."""
        token_ids = []
        text = text[:_MAX_DRAFT_BYTES]
        while token := self._longest_token_at_start(text):
            token_ids.append(self._ids_by_bytes[token])
            text = text[len(token) :]
        return token_ids

    def _longest_token_at_start(self, text: bytes) -> bytes:
        for length in range(len(text), 0, -1):
            if text[:length] in self._ids_by_bytes:
                return text[:length]
        return b""


class GrammarConstraint(Constraint):
    """This constraint holds one sequence's position in a compiled grammar."""

    def __init__(self, matcher: LLMatcher, backend: GrammarBackend, field: str) -> None:
        self._matcher = matcher
        self._backend = backend
        self._field = field
        self._mask = allocate_token_bitmask(1, backend.vocab_size)
        self._reserve_seconds = _MASK_RESERVE_SECONDS
        self._proposes_drafts = True

    def copy(self) -> "GrammarConstraint":
        return GrammarConstraint(self._matcher.deep_copy(), self._backend, self._field)

    def allowed(self) -> TokenMask:
        started = time.thread_time()
        fill_next_token_bitmask(self._matcher, self._mask)
        _raise_if_failed(self._matcher, self._field)
        elapsed = time.thread_time() - started
        reserve = self._reserve_seconds + _MASK_SECONDS_PER_TOKEN - elapsed
        if reserve < 0:
            raise RequestError("it takes too long to enforce: make it less ambiguous", self._field)
        self._reserve_seconds = min(reserve, _MASK_RESERVE_SECONDS)
        mask: TokenMask = self._mask[0]
        return mask

    def forced(self) -> list[int]:
        if not self._proposes_drafts:
            return []
        started = time.thread_time()
        # Asking for the forced bytes commits a matcher to them, so a copy is asked.
        forced_bytes = self._matcher.deep_copy().compute_ff_bytes()
        self._proposes_drafts = time.thread_time() - started < _MAX_DRAFT_SECONDS
        return self._backend.encode_greedily(forced_bytes)

    def advance(self, token_id: int, was_resampled: bool = False) -> None:
        self._matcher.consume_token(token_id)
        _raise_if_failed(self._matcher, self._field)

    def try_advance(self, token_id: int) -> bool:
        """Take the token if the grammar allows it. Otherwise return False, and change nothing."""
        return self._matcher.try_consume_tokens([token_id]) == 1

    def try_advance_text(self, text: bytes) -> bool:
        """Take text that was generated unconstrained, and return False if the grammar forbids it.

        Any text past the end of the grammar is ignored.
        """
        for token_id in self._backend.encode_bytewise(text):
            if not self.is_accepting and not self.try_advance(token_id):
                return False
        return True

    @property
    def is_accepting(self) -> bool:
        """True if the text so far matches the grammar, whether or not more may follow."""
        return self._matcher.is_accepting()

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()


def is_valid_rule(rule: str) -> bool:
    """Return True if llguidance can compile this right-hand side of a rule, for any vocabulary."""
    lark = LLMatcher.grammar_from_lark(f"start: {rule}")
    error = _run_on_deep_stack(lambda: LLMatcher.validate_grammar(lark), len(rule))
    return not error


def _token_bytes_for_llguidance(tokenizer: Tokenizer, end_ids: list[int]) -> list[bytes]:
    """Return each token's bytes. A token that text must not match is named by its id instead."""
    tokens = []
    for token_id in range(tokenizer.vocab_size):
        text = tokenizer.token_bytes(token_id)
        is_special = token_id in tokenizer.special_tokens or token_id in end_ids
        if is_special or not text or text.startswith(_SPECIAL_PREFIX):
            text = _SPECIAL_PREFIX + b"<[%d]>" % token_id
        tokens.append(text)
    return tokens


def _run_on_deep_stack(function: Callable[[], T], grammar_characters: int) -> T:
    """Run a function in a thread whose stack is sized for the grammar.

    llguidance recurses along a chain of rules or `$ref`s, and a stack overflow ends the process.
    """
    megabytes = _BASE_STACK_MEGABYTES + grammar_characters // _CHARACTERS_PER_STACK_MEGABYTE
    with ThreadPoolExecutor(1) as pool:
        with _stack_size_lock:
            previous_size = threading.stack_size(megabytes << 20)
            try:
                future = pool.submit(function)
            finally:
                threading.stack_size(previous_size)
        return future.result()


def _raise_if_failed(matcher: LLMatcher, field: str) -> None:
    if matcher.is_error():
        raise RequestError("it cannot be enforced", field, _error_reason(matcher.get_error()))


def _error_reason(message: str) -> str:
    """Return the reason in llguidance's message, without the grammar and the parser's state."""
    lines = [line.strip() for line in message.splitlines() if line.strip()]
    reason = lines[0]
    for line in lines:
        if line.startswith("error:"):
            reason = line
            break
    if reason.startswith("at "):
        # A position such as "at 2(8): " refers to our grammar, which the client never sees.
        reason = reason.split("): ", 1)[-1]
    return reason[:_MAX_REASON_CHARACTERS]
