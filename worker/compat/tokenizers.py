"""Python tokenizers as transformers 4.33 constructed and ran them."""

import functools
import inspect
import itertools
from typing import Any

from transformers import AddedToken, BatchEncoding, PreTrainedTokenizer

from worker.compat.shims import Shims


def adapt_tokenizer_class(cls: Any, source: str, shims: Shims) -> Any:
    """A subclass with one layer over the checkpoint's class and one between it and its base."""

    class Base(PreTrainedTokenizer):  # type: ignore[misc]
        _postponed: list[Any] | None = None

        def _add_tokens(self, new_tokens: Any, special_tokens: bool = False) -> int:
            if "_constructed" not in vars(self) and not _has_vocabulary(self):  # noqa: SIM102
                if shims.apply("late vocabulary"):
                    self._postponed = list(new_tokens)
                    return 0
            rest = [token for token in new_tokens or () if not _keep_id(self, token, shims)]
            return int(super()._add_tokens(rest, special_tokens))

        def _decode(self, token_ids: Any, skip_special_tokens: bool = False, **options: Any) -> str:
            ids = [token_ids] if isinstance(token_ids, int) else token_ids
            if skip_special_tokens:
                special = set(self.all_special_ids)
                ids = [token for token in ids if token not in special]
            added, decode = self._added_tokens_decoder, super()._decode
            if not _has_byte_tokens(self) or not shims.apply("added token decoding"):
                return str(decode(ids, **options))
            return "".join(
                "".join(added[i].content for i in run) if is_added else decode(list(run), **options)
                for is_added, run in itertools.groupby(ids, added.__contains__)
            )

    class Adapted(cls, Base):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self._constructed = True
            if self._postponed is not None:
                self._add_tokens(self._postponed, special_tokens=True)

    Adapted.__name__, Adapted.__qualname__ = cls.__name__, cls.__qualname__
    pad = inspect.signature(cls._pad).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in pad.values())
    if "padding_side" not in pad and not takes_any and shims.apply("padding_side"):
        Adapted._pad = _without_padding_side(cls._pad)
    for name, method in _REMOVED_METHODS.items():
        if f"self.{name}" in source and not hasattr(cls, name) and shims.apply("tokenizer methods"):
            setattr(Base, name, method)
    return Adapted


def _has_vocabulary(tokenizer: Any) -> bool:
    try:
        tokenizer.get_vocab()
    except Exception:  # whatever the half-built object lacks
        return False
    return True


def _has_byte_tokens(tokenizer: Any) -> bool:
    try:
        return isinstance(tokenizer._convert_id_to_token(0), bytes)
    except (KeyError, IndexError):
        return False


def _keep_id(tokenizer: Any, token: Any, shims: Shims) -> bool:
    """Registers a token under the id that the class has for it, if get_vocab would miss that."""
    text = str(token)
    try:
        own = tokenizer._convert_token_to_id(text)
        unknown = tokenizer._convert_token_to_id("<no such token>")
    except KeyError:
        return False
    names_unknown = text == getattr(tokenizer, "unk_token", None) or text == "<unk>"
    if own is None or (own == unknown and not names_unknown):
        return False
    if tokenizer._convert_id_to_token(own) == text or not shims.apply("special token ids"):
        return False
    tokenizer._added_tokens_decoder[own] = AddedToken(text, special=True, normalized=False)
    tokenizer._added_tokens_encoder[text] = own
    return True


def _without_padding_side(pad: Any) -> Any:
    @functools.wraps(pad)
    def _pad(self: Any, *args: Any, padding_side: object = None, **kwargs: Any) -> Any:
        return pad(self, *args, **kwargs)

    return _pad


def _batch_encode_plus(self: Any, batch: list[Any], **options: Any) -> Any:
    if all(isinstance(item, list) and item and isinstance(item[0], int) for item in batch):
        rows = [self.build_inputs_with_special_tokens(ids) for ids in batch]
        return BatchEncoding({"input_ids": rows}, tensor_type=options.get("return_tensors"))
    return self(batch, **options)


_REMOVED_METHODS = {
    "batch_encode_plus": _batch_encode_plus,
    "additional_special_tokens": property(lambda self: self.extra_special_tokens),
}
