"""Token ids to text, one id at a time, over any tokenizer's `decode`."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_CHARACTER_TOKENS = 4  # a UTF-8 character has at most four bytes
_LONGEST_WAIT = 32  # tokens; bounds the cost of a long run of invalid bytes


class Detokenizer:
    """Decodes each new id behind a short left context, and holds back partial characters.

    The context is needed because SentencePiece drops the space that starts a text. It always
    begins on a character boundary, because byte fallback spoils a whole run of bytes otherwise.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int] = ()) -> None:
        self._decode = decode
        self._context: list[int] = []
        self._pending: list[int] = []
        self._given = ""  # the part of decode(context + pending) that is already out
        for count in range(1, min(len(prompt), 4 * _CHARACTER_TOKENS) + 1):
            tail = list(prompt[-count:])
            text = decode(tail)
            if text and _INCOMPLETE not in text:
                self._context, self._given = tail, text
                break

    def feed(self, token_id: int) -> str:
        """The text that this id completes."""
        self._pending.append(token_id)
        text = self._decode_window()
        if not text.endswith(_INCOMPLETE):
            new = text[len(self._given) :]
            self._advance()
            return new
        if len(self._pending) > _LONGEST_WAIT:
            return self._give_up_waiting(text)
        new = text.rstrip(_INCOMPLETE)[len(self._given) :]
        self._given += new
        return new

    def flush(self) -> str:
        """Whatever is held back, as `decode` shows it."""
        if not self._pending:
            return ""
        new = self._decode_window(final=True)[len(self._given) :]
        self._context, self._pending, self._given = [], [], ""
        return new

    def _decode_window(self, final: bool = False) -> str:
        text = self._decode(self._context + self._pending)
        if text.startswith(self._given) or (text.endswith(_INCOMPLETE) and not final):
            return text
        # An invalid byte has spoilt the bytes before it, which the reader already has.
        self._context, self._given = [], ""
        return self._decode(self._pending)

    def _advance(self) -> None:
        # Tokens that decode to nothing, such as control tokens, are no use as context,
        # unless they are all there is: a first space vanishes, but the next one must not.
        alone = self._decode(self._pending)
        if alone or not self._given:
            self._context = self._pending if alone else (self._context + self._pending)[-8:]
            self._given = alone or self._decode(self._context)
        else:
            self._given = self._decode(self._context)
        self._pending = []

    def _give_up_waiting(self, text: str) -> str:
        new = text[len(self._given) : -1]
        self._context, self._pending = [], self._pending[-_CHARACTER_TOKENS:]
        self._given = self._decode(self._pending)[:-1]
        return new
