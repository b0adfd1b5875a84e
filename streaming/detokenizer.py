"""Incremental detokenization turns ids into text one at a time, with any tokenizer's `decode`."""

from collections.abc import Callable, Sequence

# `decode` writes this character for bytes that are not, or not yet, a whole UTF-8 character.
_REPLACEMENT_CHARACTER = "\ufffd"
_MAX_TOKENS_PER_CHARACTER = 4  # A UTF-8 character has at most four bytes.
_MAX_PROMPT_CONTEXT_TOKENS = 4 * _MAX_TOKENS_PER_CHARACTER
_MAX_EMPTY_CONTEXT_TOKENS = 8  # This bounds a context whose tokens decode to nothing.
_MAX_PENDING_TOKENS = 32  # This bounds the cost of a long run of invalid bytes.


class Detokenizer:
    """A detokenizer returns the text of each new token, and holds back partial characters.

    It decodes a short window: the context, whose text the reader already has, followed by the
    pending tokens. The context is needed because SentencePiece drops the space that starts a text.
    It always begins on a character boundary, because byte fallback would otherwise turn a whole
    run of bytes into replacement characters.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int] = ()) -> None:
        self._decode = decode
        self._context_ids: list[int] = []
        self._pending_ids: list[int] = []
        self._emitted_text = ""  # The reader already has this start of the window's text.
        self._take_context_from(prompt)

    def feed(self, token_id: int) -> str:
        """Add a token, and return the text that it completes."""
        self._pending_ids.append(token_id)
        window_text = self._decode_window()
        if not window_text.endswith(_REPLACEMENT_CHARACTER):
            new_text = window_text[len(self._emitted_text) :]
            self._slide_window()
            return new_text
        if len(self._pending_ids) > _MAX_PENDING_TOKENS:
            return self._release_invalid_bytes(window_text)
        new_text = window_text.rstrip(_REPLACEMENT_CHARACTER)[len(self._emitted_text) :]
        self._emitted_text += new_text
        return new_text

    def flush(self) -> str:
        """Return the text that is held back, with replacement characters for any partial one."""
        if not self._pending_ids:
            return ""
        window_text = self._decode_window(final=True)
        new_text = window_text[len(self._emitted_text) :]
        self._drop_context()
        self._pending_ids = []
        return new_text

    def _take_context_from(self, prompt: Sequence[int]) -> None:
        """Use the shortest end of the prompt that decodes to whole characters as the context."""
        max_tokens = min(len(prompt), _MAX_PROMPT_CONTEXT_TOKENS)
        for num_tokens in range(1, max_tokens + 1):
            tail_ids = list(prompt[-num_tokens:])
            tail_text = self._decode(tail_ids)
            if tail_text and _REPLACEMENT_CHARACTER not in tail_text:
                self._context_ids = tail_ids
                self._emitted_text = tail_text
                return

    def _drop_context(self) -> None:
        self._context_ids = []
        self._emitted_text = ""

    def _decode_window(self, *, final: bool = False) -> str:
        """Return the text of the context and the pending tokens. No token follows a `final` one."""
        window_text = self._decode(self._context_ids + self._pending_ids)
        if window_text.startswith(self._emitted_text):
            return window_text
        if window_text.endswith(_REPLACEMENT_CHARACTER) and not final:
            return window_text  # A later token may still complete the character.
        # An invalid byte has corrupted the text before it, which the reader already has.
        self._drop_context()
        return self._decode(self._pending_ids)

    def _slide_window(self) -> None:
        """Make the pending tokens, whose text has been emitted, the context of the next token."""
        pending_text = self._decode(self._pending_ids)
        if pending_text:
            self._context_ids = self._pending_ids
            self._emitted_text = pending_text
        else:
            # Tokens that decode to nothing, such as special tokens, are no use as context, unless
            # there is no other: the first space of a text is dropped, but the second must not be.
            if not self._emitted_text:
                window_ids = self._context_ids + self._pending_ids
                self._context_ids = window_ids[-_MAX_EMPTY_CONTEXT_TOKENS:]
            self._emitted_text = self._decode(self._context_ids)
        self._pending_ids = []

    def _release_invalid_bytes(self, window_text: str) -> str:
        """Return all that is held back except the last character, which may yet become valid."""
        new_text = window_text[len(self._emitted_text) : -1]
        self._context_ids = []
        self._pending_ids = self._pending_ids[-_MAX_TOKENS_PER_CHARACTER:]
        self._emitted_text = self._decode(self._pending_ids)[:-1]
        return new_text
