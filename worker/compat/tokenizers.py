"""This module makes custom Python tokenizers construct and run as they did in transformers 4.33."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from transformers import AddedToken, BatchEncoding, PreTrainedTokenizer

from worker.compat.shims import Shims


def adapt_tokenizer_class(
    tokenizer_class: type[PreTrainedTokenizer], source: str, shims: Shims
) -> type[PreTrainedTokenizer]:
    """Return a subclass of a custom tokenizer class that works with today's transformers.

    Its methods resolve in this order: `AdaptedTokenizer`, the custom class, `AdaptedBase`, and
    `PreTrainedTokenizer`. So the shims can act both around the custom code and beneath it.
    """

    class AdaptedBase(PreTrainedTokenizer):  # type: ignore[misc]
        """The custom class reaches these methods when it calls those of its base class."""

        _postponed_tokens: list[str | AddedToken] | None = None

        def _add_tokens(
            self, new_tokens: Sequence[str | AddedToken], special_tokens: bool = False
        ) -> int:
            # The base constructor adds the special tokens, which needs the vocabulary. Old code
            # loads its vocabulary only after calling that constructor.
            is_too_early = "_constructed" not in vars(self) and not _has_vocabulary(self)
            if is_too_early and shims.apply("late vocabulary"):
                self._postponed_tokens = list(new_tokens)
                return 0
            remaining_tokens = []
            for token in new_tokens or ():
                if not _register_under_existing_id(self, str(token), shims):
                    remaining_tokens.append(token)
            return int(super()._add_tokens(remaining_tokens, special_tokens))

        def _decode(
            self, token_ids: int | list[int], skip_special_tokens: bool = False, **options: object
        ) -> str:
            ids = [token_ids] if isinstance(token_ids, int) else token_ids
            if skip_special_tokens:
                special_ids = set(self.all_special_ids)
                ids = [token_id for token_id in ids if token_id not in special_ids]
            if not _has_byte_tokens(self) or not shims.apply("added token decoding"):
                return str(super()._decode(ids, **options))

            # Added tokens are strings, which code that joins bytes cannot take. So each run of
            # them is spelled out here, and only the runs between them are decoded.
            added_tokens = self._added_tokens_decoder
            texts = []
            for is_added, run in itertools.groupby(ids, added_tokens.__contains__):
                if is_added:
                    texts.extend([added_tokens[token_id].content for token_id in run])
                else:
                    texts.append(super()._decode(list(run), **options))
            return "".join(texts)

    class AdaptedTokenizer(tokenizer_class, AdaptedBase):  # type: ignore[misc]
        """This class adds the postponed special tokens once the custom constructor has run."""

        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **kwargs)
            self._constructed = True
            if self._postponed_tokens is not None:
                self._add_tokens(self._postponed_tokens, special_tokens=True)

    AdaptedTokenizer.__name__ = tokenizer_class.__name__
    AdaptedTokenizer.__qualname__ = tokenizer_class.__qualname__
    if not _accepts_padding_side(tokenizer_class._pad) and shims.apply("padding_side"):
        AdaptedTokenizer._pad = _ignore_padding_side(tokenizer_class._pad)
    for name, method in _REMOVED_METHODS.items():
        is_missing = f"self.{name}" in source and not hasattr(tokenizer_class, name)
        if is_missing and shims.apply("tokenizer methods"):
            setattr(AdaptedBase, name, method)
    return AdaptedTokenizer


def _has_vocabulary(tokenizer: PreTrainedTokenizer) -> bool:
    try:
        tokenizer.get_vocab()
    except Exception:  # A half-built tokenizer may fail in any way.
        return False
    return True


def _has_byte_tokens(tokenizer: PreTrainedTokenizer) -> bool:
    """Return True if the tokenizer's tokens are `bytes`, as tiktoken's are, and not strings."""
    try:
        return isinstance(tokenizer._convert_id_to_token(0), bytes)
    except (KeyError, IndexError):
        return False


def _register_under_existing_id(tokenizer: PreTrainedTokenizer, token: str, shims: Shims) -> bool:
    """Register a special token under the id that the class has for it, if `get_vocab` omits it.

    transformers would give such a token a new id. Return True if the token was registered here.
    """
    try:
        token_id = tokenizer._convert_token_to_id(token)
        unknown_id = tokenizer._convert_token_to_id("<no such token>")
    except KeyError:
        return False
    is_unknown_token = token == getattr(tokenizer, "unk_token", None) or token == "<unk>"
    has_id = token_id is not None and (token_id != unknown_id or is_unknown_token)
    if not has_id:
        return False
    is_in_vocabulary = tokenizer._convert_id_to_token(token_id) == token
    if is_in_vocabulary or not shims.apply("special token ids"):
        return False
    tokenizer._added_tokens_decoder[token_id] = AddedToken(token, special=True, normalized=False)
    tokenizer._added_tokens_encoder[token] = token_id
    return True


def _accepts_padding_side(pad: Callable[..., object]) -> bool:
    parameters = inspect.signature(pad).parameters
    if "padding_side" in parameters:
        return True
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _ignore_padding_side(pad: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(pad)
    def _pad(
        self: PreTrainedTokenizer, *args: object, padding_side: object = None, **kwargs: object
    ) -> object:
        return pad(self, *args, **kwargs)

    return _pad


def _batch_encode_plus(
    self: PreTrainedTokenizer, batch: list[Any], **options: object
) -> BatchEncoding:
    """Encode a batch of texts, or add the special tokens to a batch of lists of ids."""
    if not all(map(_is_list_of_ids, batch)):
        return self(batch, **options)
    input_ids = [self.build_inputs_with_special_tokens(ids) for ids in batch]
    return BatchEncoding({"input_ids": input_ids}, tensor_type=options.get("return_tensors"))


def _is_list_of_ids(value: object) -> bool:
    return isinstance(value, list) and len(value) > 0 and isinstance(value[0], int)


_REMOVED_METHODS = {
    "batch_encode_plus": _batch_encode_plus,
    "additional_special_tokens": property(lambda self: self.extra_special_tokens),
}
