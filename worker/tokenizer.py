"""This module wraps a Hugging Face tokenizer, so that it is safe for many threads and any id."""

import contextlib
import copy
import re
import threading
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Protocol

from transformers.convert_slow_tokenizer import bytes_to_unicode

from streaming.detokenizer import Detokenizer
from worker.errors import ContextLengthError, RequestError, summarize_error

# One call encodes at most this many characters, or decodes this many ids, while it holds the GIL.
_MAX_BLOCKING_LENGTH = 16_384
# A SentencePiece vocabulary with byte fallback has a piece such as <0x0A> for each byte.
_BYTE_FALLBACK_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SENTENCEPIECE_SPACE = "▁"
_BYTE_LEVEL_SPACE = "Ġ"
_INVALID_UTF8_BYTE = 0xFF
# Any tokenizer can encode this text, so it serves to show what is added around a text.
_ANCHOR_TEXT = "a"


class AddedToken(Protocol):
    """An added token was put in a vocabulary after training, and is never split."""

    content: str
    special: bool


class HFTokenizer(Protocol):
    """Tokenwell uses this part of transformers' `PreTrainedTokenizerBase`.

    Attributes that only some classes have, such as `backend_tokenizer`, are read with `getattr`.
    """

    chat_template: str | dict[str, str] | None
    eos_token_id: int | None
    added_tokens_decoder: Mapping[int, AddedToken]
    all_special_tokens: list[str]
    special_tokens_map: dict[str, object]

    def __len__(self) -> int: ...
    def get_vocab(self) -> dict[str, int]: ...
    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]: ...
    def decode(self, token_ids: list[int], *, clean_up_tokenization_spaces: bool) -> str: ...
    def convert_tokens_to_ids(self, token: str, /) -> int: ...
    def convert_ids_to_tokens(self, token_id: int, /) -> str | bytes | None: ...
    def build_inputs_with_special_tokens(self, token_ids: list[int], /) -> list[int]: ...
    def get_response_parser(self, *, prefix: str, tools: Sequence[object]) -> object: ...


class _Encoding(Protocol):
    """The `tokenizers` library returns this for each text that it encodes."""

    ids: list[int]


class _FastBackend(Protocol):
    """A fast tokenizer has this `tokenizers.Tokenizer`. Its batch methods release the GIL."""

    def no_truncation(self) -> None: ...
    def no_padding(self) -> None: ...
    def id_to_token(self, token_id: int, /) -> str | None: ...
    def decode(self, token_ids: list[int], /, skip_special_tokens: bool) -> str: ...
    def decode_batch(self, batch: list[list[int]], /, skip_special_tokens: bool) -> list[str]: ...
    def encode_batch_fast(
        self, texts: list[str], /, is_pretokenized: bool, add_special_tokens: bool
    ) -> list[_Encoding]: ...


class Tokenizer:
    """A tokenizer encodes and decodes text in the same way for fast and for Python classes."""

    def __init__(self, hf_tokenizer: HFTokenizer, vocab_size: int) -> None:
        """`vocab_size` is the model's, which may be larger or smaller than the tokenizer's."""
        self.hf_tokenizer = hf_tokenizer
        self.vocab_size = vocab_size

        self._backend: _FastBackend | None = None
        self._encode_lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        shared_backend: _FastBackend | None = getattr(hf_tokenizer, "backend_tokenizer", None)
        if shared_backend is not None:
            # A fast tokenizer changes its backend's settings as it encodes, so that takes a lock.
            self._encode_lock = threading.Lock()
            # The engine decodes with a copy, so that it never waits for a long prompt.
            self._backend = copy.deepcopy(shared_backend)
            self._backend.no_truncation()
            self._backend.no_padding()

        # Both of these map an id to the token's text.
        self.added_tokens = {
            token_id: token.content for token_id, token in hf_tokenizer.added_tokens_decoder.items()
        }
        self.special_tokens = _find_special_tokens(hf_tokenizer)
        self._newline_ids = self.encode("\n", add_special_tokens=False)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > _MAX_BLOCKING_LENGTH and self._backend is not None:
            # This call holds neither the lock nor the GIL.
            [encoding] = self._backend.encode_batch_fast(
                [text], is_pretokenized=False, add_special_tokens=add_special_tokens
            )
            return list(encoding.ids)
        with self._encode_lock:
            return list(self.hf_tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def encode_continuation(self, text: str) -> list[int]:
        """Encode a text that follows other text, without the space that SentencePiece prepends."""
        token_ids = self.encode("\n" + text, add_special_tokens=False)
        num_newline_ids = len(self._newline_ids)
        if token_ids[:num_newline_ids] == self._newline_ids:
            return token_ids[num_newline_ids:]
        # The line break has merged with the start of the text, so it cannot be taken off again.
        return self.encode(text, add_special_tokens=False)

    def encode_prompt(self, text: str, add_special_tokens: bool, field: str) -> list[int]:
        """Encode a client's text. If that fails, raise a RequestError that names `field`."""
        try:
            return self.encode(text, add_special_tokens)
        except Exception as error:
            raise RequestError(
                "the tokenizer cannot read it", field, summarize_error(error)
            ) from error

    def without_duplicate_bos(self, token_ids: list[int]) -> list[int]:
        """Drop the tokens that the tokenizer prepended, such as BOS, if the text had them too."""
        prefix_length = len(self.bos_ids)
        if token_ids[: 2 * prefix_length] == self.bos_ids + self.bos_ids:
            return token_ids[prefix_length:]
        return token_ids

    def require_plausible_length(
        self, texts: list[str], max_model_len: int | None, field: str
    ) -> None:
        """Raise ContextError if the texts are far too long for the context.

        Tokenizing megabytes in one call would stall other requests. So this counts tokens a slice
        at a time, and stops as soon as there is no doubt.
        """
        if max_model_len is None or sum(map(len, texts)) <= _MAX_BLOCKING_LENGTH:
            return
        # The limit is generous, because a count of slices is not that of the real prompt.
        max_tokens = 2 * max_model_len + _MAX_BLOCKING_LENGTH
        text = " ".join(texts)
        num_tokens = 0
        add_special_tokens = False
        for start in range(0, len(text), _MAX_BLOCKING_LENGTH):
            text_slice = text[start : start + _MAX_BLOCKING_LENGTH]
            num_tokens += len(self.encode_prompt(text_slice, add_special_tokens, field))
            if num_tokens > max_tokens:
                raise ContextLengthError(str(num_tokens), max_model_len, field, counted_all=False)

    def require_in_vocabulary(self, token_ids: Iterable[int], field: str) -> None:
        """Raise a RequestError that names `field` if an id is outside the model's vocabulary."""
        for token_id in token_ids:
            if not 0 <= token_id < self.vocab_size:
                raise RequestError(
                    f"token id {token_id} is outside the vocabulary of {self.vocab_size}", field
                )

    def decode(
        self, token_ids: list[int], keep_special: bool = False, always_keep: Container[int] = ()
    ) -> str:
        """Return the text of the ids. An id that the tokenizer does not know adds nothing.

        Special tokens are skipped, unless `keep_special` is true or they are in `always_keep`.
        """
        special_tokens = self.special_tokens
        if not keep_special:
            token_ids = [
                token_id
                for token_id in token_ids
                if token_id not in special_tokens or token_id in always_keep
            ]
        if self._backend is not None:
            return self._decode_all(token_ids)

        # Python tokenizer classes disagree on how to write special tokens, so they get only the
        # runs of ordinary tokens in between.
        text = ""
        ordinary_ids: list[int] = []
        for token_id in token_ids:
            if token_id in special_tokens:
                text += self._decode_all(ordinary_ids) + special_tokens[token_id]
                ordinary_ids = []
            else:
                ordinary_ids.append(token_id)
        return text + self._decode_all(ordinary_ids)

    def token_offsets(self, text: str, token_ids: Sequence[int]) -> list[int]:
        """Return where each token starts in `text`, which the ids encode or were decoded to."""
        detokenizer = Detokenizer(partial(self.decode, keep_special=True))
        offsets = []
        position = 0
        for token_id in token_ids:
            offsets.append(min(position, len(text)))
            token_text = detokenizer.feed(token_id)
            if text.startswith(token_text, position):
                position += len(token_text)
            elif len(token_text) > 1 and text.startswith(token_text[1:], position):
                # The tokenizer has added a leading space, as some do after a special token.
                position += len(token_text) - 1
            elif token_id not in self.special_tokens:
                # The tokenizer has normalized the text, so this length is an estimate. A special
                # token that the text lacks was added by the tokenizer, and takes no room.
                position += len(token_text.strip())
        return offsets

    def token_bytes(self, token_id: int) -> bytes:
        """Return the bytes that a token adds to a text, which may be part of a character."""
        added_text = self.special_tokens.get(token_id) or self.added_tokens.get(token_id)
        if added_text:
            return added_text.encode()
        piece = self._id_to_piece(token_id)
        if not isinstance(piece, str):  # The pieces of a tiktoken vocabulary are bytes already.
            return piece or b""
        byte_decoder = self._byte_decoder
        if byte_decoder is not None:
            return bytes(byte_decoder.get(character, _INVALID_UTF8_BYTE) for character in piece)
        if match := _BYTE_FALLBACK_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        if piece.replace(_SENTENCEPIECE_SPACE, "").isalnum():
            return piece.replace(_SENTENCEPIECE_SPACE, " ").encode()
        # Any other piece is decoded after the anchor, so that it keeps a leading space.
        text = self._decode_all([*self._anchor_ids, token_id])
        return text.removeprefix(_ANCHOR_TEXT).encode()

    def _decode_all(self, token_ids: list[int]) -> str:
        """Decode the ids without skipping any special token."""
        if self._backend is None:
            return self._decode_in_python(token_ids)
        if len(token_ids) > _MAX_BLOCKING_LENGTH:  # The batch method releases the GIL.
            return self._backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def _decode_in_python(self, token_ids: list[int]) -> str:
        """Decode with a tokenizer that has no fast backend, and leave out the ids that it lacks."""
        if not token_ids:
            return ""
        try:
            return str(self.hf_tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))
        except Exception:  # Each class has its own way to fail on an unknown id.
            if len(token_ids) == 1:
                return ""
            known_ids = [
                token_id for token_id in token_ids if self._id_to_piece(token_id) is not None
            ]
            if len(known_ids) == len(token_ids):
                return ""
            return self._decode_in_python(known_ids)

    def _id_to_piece(self, token_id: int) -> str | bytes | None:
        """Return a token as the vocabulary spells it, such as "Ġthe", or None if it is unknown."""
        try:
            if self._backend is not None:
                return self._backend.id_to_token(token_id)
            return self.hf_tokenizer.convert_ids_to_tokens(token_id) or None
        except Exception:
            return None

    @cached_property
    def _anchor_ids(self) -> list[int]:
        return self.encode(_ANCHOR_TEXT, add_special_tokens=False)

    @cached_property
    def bos_ids(self) -> list[int]:
        """Return the special tokens that the tokenizer puts before a text. There may be several."""
        token_ids = self.encode(_ANCHOR_TEXT, add_special_tokens=True)
        first_text_id = self._anchor_ids[0]
        if first_text_id not in token_ids:
            return []
        return token_ids[: token_ids.index(first_text_id)]

    @cached_property
    def _byte_decoder(self) -> dict[str, int] | None:
        """Return the byte that each character of a byte-level BPE vocabulary stands for.

        The result is None for a tokenizer of any other kind.
        """
        for token_id in self.encode("a b", add_special_tokens=False):
            piece = self._id_to_piece(token_id)
            if isinstance(piece, str) and _BYTE_LEVEL_SPACE in piece:
                return {character: byte for byte, character in bytes_to_unicode().items()}
        return None


def _find_special_tokens(hf_tokenizer: HFTokenizer) -> dict[int, str]:
    """Return the text of each special token by its id, from every place where one may be listed."""
    special_tokens = {}
    for token_id, token in hf_tokenizer.added_tokens_decoder.items():
        if token.special:
            special_tokens[token_id] = token.content

    # Some classes in remote code keep a table of their own, in themselves or an inner tokenizer.
    for owner in (hf_tokenizer, getattr(hf_tokenizer, "tokenizer", None)):
        private_table = getattr(owner, "special_tokens", None)
        if not isinstance(private_table, dict):
            continue
        for text, token_id in private_table.items():
            if isinstance(token_id, int):
                special_tokens[token_id] = text

    for text in hf_tokenizer.all_special_tokens:
        special_tokens.setdefault(hf_tokenizer.convert_tokens_to_ids(text), text)
    return special_tokens
