"""The tokenizer, made safe for many threads and for any id."""

import contextlib
import copy
import re
import threading
from collections.abc import Container, Iterable
from functools import cached_property
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from streaming.detokenizer import Detokenizer
from worker.errors import ContextError, RequestError, summary

_SLICE = 16_384  # characters that are tokenised without letting other threads run
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, hf_tokenizer: Any, vocabulary: int) -> None:
        """`vocabulary` is the model's, which may be larger or smaller than the tokenizer's."""
        self.hf_tokenizer = hf_tokenizer
        self.vocab_size = vocabulary
        # The engine decodes with a copy, so that it never waits for a long prompt.
        backend = getattr(hf_tokenizer, "backend_tokenizer", None)
        self._decoder = copy.deepcopy(backend)
        # A fast tokenizer changes its settings as it encodes.
        self._lock = contextlib.nullcontext() if backend is None else threading.Lock()
        if self._decoder is not None:
            self._decoder.no_truncation()
            self._decoder.no_padding()
        added = hf_tokenizer.added_tokens_decoder
        self.added_tokens = {i: token.content for i, token in added.items()}
        special = {i: token.content for i, token in added.items() if token.special}
        for holder in (hf_tokenizer, getattr(hf_tokenizer, "tokenizer", None)):
            own = getattr(holder, "special_tokens", None)
            if isinstance(own, dict):  # control tokens that the class keeps to itself
                special |= {i: text for text, i in own.items() if isinstance(i, int)}
        for text in hf_tokenizer.all_special_tokens:
            special.setdefault(hf_tokenizer.convert_tokens_to_ids(text), text)
        self.special_tokens: dict[int, str] = special
        self._newline = self.encode("\n", False)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > _SLICE and self._decoder is not None:  # with neither the lock nor the GIL
            [encoding] = self._decoder.encode_batch_fast([text], False, add_special_tokens)
            return list(encoding.ids)
        with self._lock:
            return list(self.hf_tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def without_doubled_start(self, ids: list[int]) -> list[int]:
        """For a text that spells the special tokens which the tokenizer puts before it."""
        count = len(self._prefix)
        return ids[count:] if ids[:count] == self._prefix == ids[count : 2 * count] else ids

    def encode_continuation(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        ids, count = self.encode("\n" + text, False), len(self._newline)
        return ids[count:] if ids[:count] == self._newline else self.encode(text, False)

    def encode_prompt(self, text: str, add_special_tokens: bool, field: str) -> list[int]:
        try:
            return self.encode(text, add_special_tokens)
        except Exception as error:
            raise RequestError("the tokenizer cannot read it", field, summary(error)) from error

    def require_plausible_length(self, texts: list[str], context: int | None, field: str) -> None:
        """Refuses megabytes of text early, as tokenising it whole would stall other requests."""
        if context is None or sum(map(len, texts)) <= _SLICE:
            return
        count, text = 0, " ".join(texts)
        for start in range(0, len(text), _SLICE):
            count += len(self.encode_prompt(text[start : start + _SLICE], False, field))
            if count > 2 * context + _SLICE:
                raise ContextError(str(count), context, field, counted_all=False)

    def require_known(self, ids: Iterable[int], field: str) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"token id {token} is outside the vocabulary of {self.vocab_size}", field
                )

    def decode(self, ids: list[int], keep_special: bool = False, shown: Container[int] = ()) -> str:
        """Ids that the tokenizer does not know add nothing. The `shown` ones are always kept."""
        special = self.special_tokens
        if not keep_special:
            ids = [token for token in ids if token not in special or token in shown]
        if self._decoder is not None:
            return self._decode(ids)
        # Python classes disagree on control tokens, so those are spelt here.
        text, run = "", list[int]()
        for token in ids:
            if token in special:
                text, run = text + self._decode(run) + special[token], []
            else:
                run.append(token)
        return text + self._decode(run)

    def offsets(self, text: str, ids: list[int]) -> list[int]:
        """Where each token starts in the text that the ids came from, or decode to."""
        pieces, starts, at = Detokenizer(lambda some: self.decode(some, True)), [], 0
        for token in ids:
            starts.append(min(at, len(text)))
            piece = pieces.feed(token)
            # The tokenizer may have added a control token, or a space after one.
            spelt = next((p for p in (piece, piece[1:]) if p and text.startswith(p, at)), None)
            at += len(spelt or piece.strip() * (token not in self.special_tokens))
        return starts

    def _decode(self, ids: list[int]) -> str:
        if self._decoder is not None and len(ids) > _SLICE:  # without the GIL
            return str(self._decoder.decode_batch([ids], skip_special_tokens=False)[0])
        if self._decoder is not None:
            return str(self._decoder.decode(ids, skip_special_tokens=False))
        try:
            return (
                str(self.hf_tokenizer.decode(ids, clean_up_tokenization_spaces=False))
                if ids
                else ""
            )
        except Exception:  # each class has its own way to fail on an unknown id
            if len(ids) == 1:
                return ""
            known = [token for token in ids if self._piece(token) is not None]
            return self._decode(known) if len(known) < len(ids) else ""

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text, which may be part of a character."""
        if name := self.special_tokens.get(token) or self.added_tokens.get(token):
            return name.encode()
        piece = self._piece(token)
        if not isinstance(piece, str):
            return piece or b""
        if self._byte_of is not None:
            return bytes(self._byte_of.get(character, 0xFF) for character in piece)
        if match := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        if piece.replace("▁", "").isalnum():
            return piece.replace("▁", " ").encode()
        return self._decode([*self._anchor, token]).removeprefix("a").encode()

    def _piece(self, token: int) -> str | bytes | None:
        try:
            if self._decoder is not None:
                return self._decoder.id_to_token(token)  # type: ignore[no-any-return]
            return self.hf_tokenizer.convert_ids_to_tokens(token) or None
        except Exception:
            return None

    @cached_property
    def _prefix(self) -> list[int]:
        framed = self.encode("a", True)
        return framed[: framed.index(self._anchor[0])] if self._anchor[0] in framed else []

    @cached_property
    def _anchor(self) -> list[int]:
        return self.encode("a", False)

    @cached_property
    def _byte_of(self) -> dict[str, int] | None:
        """Byte-level BPE spells each byte as a printable character. None for other kinds."""
        pieces = [self._piece(token) for token in self.encode("a b", False)]
        if not any(isinstance(piece, str) and "Ġ" in piece for piece in pieces):
            return None
        return {character: byte for byte, character in bytes_to_unicode().items()}
